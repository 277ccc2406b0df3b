//! The options that would change an answer and that we cannot honour. They are refused by name.

use serde_json::{Value, json};

use super::Endpoint;
use super::fields::{Fields, is_nothing, unsupported};
use crate::error::ApiError;

/// Each with the values that ask for nothing. So do null and an empty list.
fn lacking(endpoint: Endpoint) -> impl Iterator<Item = (&'static str, Value)> {
    let everywhere = [
        ("suffix", json!([""])),
        ("functions", json!([])),
        ("function_call", json!(["none", "auto"])),
        ("modalities", json!([["text"]])),
        ("audio", json!([])),
        ("prediction", json!([])),
        ("verbosity", json!(["medium"])),
        ("web_search_options", json!([])),
        ("moderation", json!([])),
        ("store", json!([false])),
        // Those of vLLM and llama.cpp.
        ("grammar", json!([""])),
        ("guided_grammar", json!([""])),
        ("structural_tag", json!([])),
        ("allowed_token_ids", json!([])),
        ("bad_words", json!([])),
        ("use_beam_search", json!([false])),
        ("include_stop_str_in_output", json!([false])),
        ("truncate_prompt_tokens", json!([])),
        ("prompt_logprobs", json!([])),
        ("chat_template", json!([])),
    ];
    let here = match endpoint {
        Endpoint::Chat => vec![("echo", json!([false]))],
        Endpoint::Text => vec![
            ("top_logprobs", json!([0])),
            ("tools", json!([])),
            ("tool_choice", json!(["none", "auto"])),
            ("reasoning_effort", json!(["none"])),
        ],
    };
    everywhere.into_iter().chain(here)
}

pub fn check(fields: &Fields, endpoint: Endpoint) -> Result<(), ApiError> {
    for (name, neutral) in lacking(endpoint) {
        let value = fields.value(name);
        if !is_nothing(value) && !neutral.as_array().is_some_and(|all| all.contains(value)) {
            return Err(unsupported(name, format_args!("this value of {name}")));
        }
    }
    Ok(())
}
