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
        // vLLM's.
        ("guided_grammar", json!([""])),
        ("guided_whitespace_pattern", json!([])),
        ("structural_tag", json!([])),
        ("allowed_token_ids", json!([])),
        ("bad_words", json!([])),
        ("logits_processors", json!([])),
        ("use_beam_search", json!([false])),
        ("repetition_detection", json!([])),
        ("watermarking", json!([false])),
        ("vllm_xargs", json!([{}])),
        ("thinking_token_budget", json!([-1])),
        ("include_reasoning", json!([true])),
        ("include_stop_str_in_output", json!([false])),
        ("skip_special_tokens", json!([true])),
        ("add_special_tokens", json!([endpoint == Endpoint::Text])),
        ("truncate_prompt_tokens", json!([])),
        ("prompt_embeds", json!([])),
        ("prompt_logprobs", json!([])),
        ("logprob_token_ids", json!([])),
        ("return_token_ids", json!([false])),
        ("return_tokens_as_token_ids", json!([false])),
        ("return_prompt_text", json!([false])),
        ("chat_template", json!([])),
        // llama.cpp's.
        ("grammar", json!([""])),
        ("lora", json!([])),
        ("samplers", json!([])),
        ("typical_p", json!([1])),
        ("tfs_z", json!([1])),
        ("top_n_sigma", json!([-1, 0])),
        ("mirostat", json!([0])),
        ("dry_multiplier", json!([0])),
        ("xtc_probability", json!([0])),
        ("dynatemp_range", json!([0])),
        ("adaptive_target", json!([-1])),
        ("min_keep", json!([0, 1])),
        ("n_indent", json!([0])),
        ("n_probs", json!([0])),
        ("post_sampling_probs", json!([false])),
        ("t_max_predict_ms", json!([-1, 0])),
        ("reasoning_format", json!(["auto", "deepseek"])),
        ("thinking_budget_tokens", json!([-1])),
        // transformers'.
        ("generation_config", json!([{}])),
        ("num_beams", json!([1])),
        ("no_repeat_ngram_size", json!([0])),
    ];
    let here = match endpoint {
        Endpoint::Chat => vec![("echo", json!([false]))],
        Endpoint::Text => vec![
            ("top_logprobs", json!([0])),
            ("tools", json!([])),
            ("documents", json!([])),
            ("tool_choice", json!(["none", "auto"])),
            ("reasoning_effort", json!(["none"])),
        ],
    };
    everywhere.into_iter().chain(here)
}

pub fn check(fields: &Fields, endpoint: Endpoint) -> Result<(), ApiError> {
    refuse(fields, lacking(endpoint))
}

/// Each field comes with a list of the values that are accepted.
pub fn refuse(
    fields: &Fields,
    lacking: impl IntoIterator<Item = (&'static str, Value)>,
) -> Result<(), ApiError> {
    for (name, neutral) in lacking {
        let value = fields.value(name);
        let is_same = |it: &Value| it == value || it.is_number() && it.as_f64() == value.as_f64();
        if !is_nothing(value) && !neutral.as_array().is_some_and(|all| all.iter().any(is_same)) {
            return Err(unsupported(name, format_args!("this value of {name}")));
        }
    }
    Ok(())
}
