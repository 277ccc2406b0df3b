//! Reads what the content must be: `response_format`, and other servers' names for the same.

use aotload_text::Content;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::{Fields, is_nothing, unsupported};
use crate::error::ApiError;

/// With the field that asked for it.
pub struct AskedFormat {
    pub parameter: &'static str,
    pub content: Content,
}

/// Each field, and the key of vLLM's `structured_outputs` that means the same.
const GUIDED: [(&str, &str); 4] = [
    ("json_schema", "json"),
    ("guided_json", "json"),
    ("guided_choice", "choice"),
    ("guided_regex", "regex"),
];

pub fn parse(fields: &mut Fields) -> Result<Option<AskedFormat>, ApiError> {
    let mut asked = Vec::new();
    let mut add = |parameter, content: Option<_>| {
        asked.extend(content.map(|content| AskedFormat { parameter, content }));
    };
    add("response_format", response_format(fields.take("response_format"))?);
    for (parameter, kind) in GUIDED {
        add(parameter, guided(parameter, kind, fields.take(parameter))?);
    }
    let parameter = "structured_outputs";
    match fields.take(parameter) {
        Value::Null => {}
        Value::Object(options) => {
            for (kind, value) in options {
                add(parameter, guided(parameter, &kind, value)?);
            }
        }
        _ => return Err(ApiError::invalid(parameter, format!("{parameter} must be an object"))),
    }
    if let [first, second, ..] = &asked[..] {
        let message = format!("{} already gives the answer a format", first.parameter);
        return Err(ApiError::invalid(second.parameter, message));
    }
    Ok(asked.pop())
}

fn any_object() -> Content {
    Content::Json(json!({"type": "object"}))
}

fn response_format(mut given: Value) -> Result<Option<Content>, ApiError> {
    let invalid = |problem| Err(ApiError::invalid("response_format", problem));
    match given["type"].as_str() {
        None if is_nothing(&given) => Ok(None),
        Some("text") => Ok(None),
        // llama.cpp takes a schema here.
        Some("json_object") => Ok(Some(match given["schema"].take() {
            Value::Null => any_object(),
            schema => Content::Json(schema),
        })),
        Some("json_schema") if given["json_schema"]["schema"].is_null() => {
            invalid("response_format needs json_schema.schema")
        }
        Some("json_schema") => Ok(Some(Content::Json(given["json_schema"]["schema"].take()))),
        _ => invalid("the type of response_format must be text, json_object or json_schema"),
    }
}

fn guided(parameter: &str, kind: &str, value: Value) -> Result<Option<Content>, ApiError> {
    let invalid = |problem: &str| ApiError::invalid(parameter, format!("{parameter}: {problem}"));
    let content = match (kind, value) {
        (_, Value::Null) => return Ok(None),
        ("json", Value::String(json)) => {
            Content::Json(serde_json::from_str(&json).map_err(|it| invalid(&it.to_string()))?)
        }
        ("json", schema) => Content::Json(schema),
        ("choice", texts) => {
            let texts = Vec::<String>::deserialize(texts).ok().filter(|it| !it.is_empty());
            Content::Choice(texts.ok_or_else(|| invalid("a choice needs a list of strings"))?)
        }
        ("regex", Value::String(pattern)) => Content::Regex(pattern),
        ("regex", _) => return Err(invalid("a regular expression must be a string")),
        ("json_object", Value::Bool(true)) => any_object(),
        (_, Value::Bool(false)) => return Ok(None),
        _ => return Err(unsupported(parameter, format_args!("{parameter}.{kind}"))),
    };
    Ok(Some(content))
}
