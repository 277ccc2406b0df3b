//! Reads a request. Unknown fields are ignored, and an option that cannot be honoured is refused.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;

use aotload_engine::{Prompt, Request, Sampling};
use aotload_text::{Message, Role, Variables};
use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::Settings;
use crate::error::ApiError;

/// OpenAI's default for a completion. A chat has none.
const COMPLETION_TOKENS: usize = 16;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Chat,
    Text,
}

pub struct Completion {
    pub model: Option<String>,
    pub request: Request,
    pub streams: bool,
    pub streams_usage: bool,
}

/// Each option that we lack, with the values that ask for nothing. So do null and an empty list.
fn lacking() -> [(&'static str, Value); 19] {
    [
        ("n", json!([1])),
        ("best_of", json!([1])),
        ("echo", json!([false])),
        ("suffix", json!([""])),
        ("logprobs", json!([false])),
        ("top_logprobs", json!([0])),
        ("tools", json!([])),
        ("functions", json!([])),
        ("tool_choice", json!(["none", "auto"])),
        ("function_call", json!(["none", "auto"])),
        ("response_format", json!([{"type": "text"}])),
        ("modalities", json!([["text"]])),
        ("audio", json!([])),
        ("prediction", json!([])),
        ("reasoning_effort", json!([])),
        ("verbosity", json!(["medium"])),
        ("web_search_options", json!([])),
        ("moderation", json!([])),
        ("store", json!([false])),
    ]
}

fn unsupported(parameter: &str, what: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(parameter, format!("{what} is not supported"))
        .with_code("unsupported_parameter")
}

struct Fields(Map<String, Value>);

impl Fields {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        Option::deserialize(value)
            .map_err(|error| ApiError::invalid(name, format!("{name}: {error}")))
    }

    fn within<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Debug,
    {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                let (least, most) = range.into_inner();
                Err(ApiError::invalid(name, format!("{name} must be from {least:?} to {most:?}")))
            }
            value => Ok(value),
        }
    }

    fn messages(&self) -> Result<Prompt, ApiError> {
        let invalid = |problem: &str| ApiError::invalid("messages", problem);
        let message = |given: &Value| {
            if ["tool_calls", "function_call"].iter().any(|it| !is_nothing(&given[it])) {
                return Err(unsupported("messages", "calling tools"));
            }
            Role::deserialize(&given["role"]).map_err(|_| {
                invalid("a role must be system, developer, user, assistant or tool")
            })?;
            let text_of = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
                (Some("text"), Some(text)) => Ok(text.to_owned()),
                _ => Err(unsupported("messages", "content that is not text")),
            };
            let content = match &given["content"] {
                Value::String(text) => text.clone(),
                Value::Array(parts) => {
                    parts.iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n")
                }
                _ => {
                    return Err(invalid("a message's content must be a string or a list of parts"));
                }
            };
            let mut fields = given.as_object().cloned().unwrap_or_default();
            fields.insert("content".into(), content.into());
            Message::try_from(fields).map_err(invalid)
        };
        let given = self.0.get("messages").and_then(Value::as_array).filter(|it| !it.is_empty());
        let given = given.ok_or_else(|| invalid("messages must be a list that is not empty"))?;
        let variables: Variables = self.get("chat_template_kwargs")?.unwrap_or_default();
        if variables.get("tools").is_some_and(|it| !is_nothing(it)) {
            return Err(unsupported("chat_template_kwargs", "calling tools"));
        }
        Ok(Prompt::Chat(given.iter().map(message).collect::<Result<_, _>>()?, variables))
    }

    fn prompt(&self) -> Result<Prompt, ApiError> {
        let given = self.0.get("prompt").unwrap_or(&Value::Null);
        let only = match given.as_array().map(Vec::as_slice) {
            Some([only]) if !only.is_number() => only,
            Some([first, ..]) if !first.is_number() => {
                return Err(unsupported("prompt", "more than one prompt"));
            }
            _ => given,
        };
        let tokens = || Vec::deserialize(only).ok().map(Prompt::Tokens);
        let prompt = only.as_str().map(|text| Prompt::Text(text.into())).or_else(tokens);
        prompt.ok_or_else(|| {
            ApiError::invalid("prompt", "prompt must be a string or a list of token ids")
        })
    }

    fn sampling(&self, usual: &Sampling) -> Result<Sampling, ApiError> {
        let biases: BTreeMap<u32, f32> = self.get("logit_bias")?.unwrap_or_default();
        if biases.values().any(|bias| bias.abs() > 100.0) {
            return Err(ApiError::invalid("logit_bias", "a bias must be from -100 to 100"));
        }
        let seed =
            self.get("seed").or_else(|_| self.get("seed").map(|it| it.map(i64::cast_unsigned)))?;
        let mut sampling = Sampling::default();
        sampling.temperature = self.within("temperature", 0.0..=2.0)?;
        // Other servers take -1 for all.
        sampling.top_k = self.within("top_k", -1..=i32::MAX)?.map(|it| it.max(0) as usize);
        sampling.top_p = self.within("top_p", 0.0..=1.0)?;
        sampling.min_p = self.within("min_p", 0.0..=1.0)?;
        sampling.repetition_penalty = self.within("repetition_penalty", 0.01..=100.0)?;
        sampling.presence_penalty = self.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        sampling.frequency_penalty = self.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
        (sampling.seed, sampling.biases) = (seed, biases);
        Ok(sampling.or(usual))
    }

    fn stop_texts(&self) -> Result<Option<Vec<String>>, ApiError> {
        let one = self.0.get("stop").and_then(Value::as_str).map(|text| vec![text.to_owned()]);
        let Some(mut texts) = one.map_or_else(|| self.get("stop"), |it| Ok(Some(it)))? else {
            return Ok(None);
        };
        texts.retain(|text| !text.is_empty());
        if texts.len() > MOST_STOPS || texts.iter().any(|text| text.len() > MOST_STOP_BYTES) {
            let message =
                format!("stop takes up to {MOST_STOPS} texts of up to {MOST_STOP_BYTES} bytes");
            return Err(ApiError::invalid("stop", message));
        }
        Ok(Some(texts))
    }
}

fn is_nothing(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

pub fn parse(endpoint: Endpoint, body: &[u8], settings: &Settings) -> Result<Completion, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let fields = Fields(serde_json::from_slice(body).map_err(|error| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            "invalid_json",
            format!("the body is not a JSON object: {error}"),
        )
    })?);
    for (name, harmless) in lacking() {
        let is_harmless =
            |it: &&Value| is_nothing(it) || harmless.as_array().is_some_and(|all| all.contains(it));
        if fields.0.get(name).is_some_and(|value| !is_harmless(&value)) {
            return Err(unsupported(name, format_args!("this value of {name}")));
        }
    }
    let (prompt, usual_tokens) = match endpoint {
        Endpoint::Chat => (fields.messages()?, usize::MAX),
        Endpoint::Text => (fields.prompt()?, COMPLETION_TOKENS),
    };
    let limit = |name| fields.within(name, 0..=u32::MAX as usize);
    let asked = limit("max_completion_tokens")?.or(limit("max_tokens")?);
    let stream_options: Map<String, Value> = fields.get("stream_options")?.unwrap_or_default();
    let mut request = Request::new(prompt);
    request.max_new_tokens = asked.unwrap_or(usual_tokens).min(settings.max_new_tokens);
    request.sampling = fields.sampling(&settings.sampling)?;
    request.stop_texts = fields.stop_texts()?.unwrap_or_else(|| settings.stop_texts.clone());
    request.ignores_eos = fields.get("ignore_eos")?.unwrap_or(false);
    Ok(Completion {
        model: fields.0.get("model").and_then(Value::as_str).map(String::from),
        request,
        streams: fields.get("stream")?.unwrap_or(false),
        streams_usage: Fields(stream_options).get("include_usage")?.unwrap_or(false),
    })
}
