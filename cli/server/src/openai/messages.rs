//! Turns OpenAI's messages into those that a chat template takes.

use aotload_text::{Message, Role};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::fields::{is_nothing, unsupported};
use crate::error::ApiError;

fn invalid(problem: &str) -> ApiError {
    ApiError::invalid("messages", problem)
}

pub fn parse(given: Value) -> Result<Vec<Message>, ApiError> {
    match given {
        Value::Array(given) if !given.is_empty() => given.into_iter().map(message).collect(),
        _ => Err(invalid("messages must be a list that is not empty")),
    }
}

fn message(given: Value) -> Result<Message, ApiError> {
    let role = Role::deserialize(&given["role"])
        .map_err(|_| invalid("a role must be system, developer, user, assistant or tool"))?;
    if !is_nothing(&given["function_call"]) {
        return Err(unsupported("messages", "function_call, which tool_calls has replaced,"));
    }
    let content = match &given["content"] {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n"),
        Value::Null if role == Role::Assistant => String::new(),
        _ => return Err(invalid("a message's content must be a string or a list of parts")),
    };
    // A refusal is what the assistant said, and no template reads that field.
    let refusal = given["refusal"].as_str().filter(|_| content.is_empty()).map(String::from);
    let Value::Object(mut fields) = given else { return Err(invalid("a message is an object")) };
    fields.insert("content".into(), refusal.unwrap_or(content).into());
    match fields.get_mut("tool_calls") {
        None => {}
        // Llama's template takes even an empty list for a call.
        Some(calls) if is_nothing(calls) => drop(fields.shift_remove("tool_calls")),
        Some(Value::Array(calls)) if role == Role::Assistant => {
            calls.iter_mut().try_for_each(parse_arguments)?;
        }
        Some(_) => return Err(invalid("tool_calls must be a list in an assistant's message")),
    }
    Message::try_from(fields).map_err(invalid)
}

fn text_of(part: &Value) -> Result<&str, ApiError> {
    let kind = part["type"].as_str().filter(|kind| ["text", "refusal"].contains(kind));
    let text = kind.and_then(|kind| part[kind].as_str());
    text.ok_or_else(|| unsupported("messages", "content that is not text"))
}

/// The API has a call's arguments as a string, and templates want an object. Arguments that a
/// model got wrong stay a string, since a client sends them back with its complaint.
fn parse_arguments(call: &mut Value) -> Result<(), ApiError> {
    let function = call.get_mut("function").filter(|function| function["name"].is_string());
    let function = function.ok_or_else(|| invalid("a tool call needs a function with a name"))?;
    let parsed: Option<Map<String, Value>> = match &function["arguments"] {
        Value::Object(_) => None,
        Value::String(json) if !json.trim().is_empty() => serde_json::from_str(json).ok(),
        Value::String(_) | Value::Null => Some(Map::new()),
        _ => return Err(invalid("a tool call's arguments must be a string of JSON")),
    };
    if let Some(parsed) = parsed {
        function["arguments"] = parsed.into();
    }
    Ok(())
}
