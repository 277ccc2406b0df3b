//! Rewrites a request for a response as one for a chat.

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::openai::fields::{Fields, refused, unsupported};
use crate::openai::lacking;

/// A chat's fields, and where a response has them.
pub const RENAMED: [(&str, &str); 4] = [
    ("messages", "input"),
    ("max_completion_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];

/// Gives what a response repeats of its request.
pub fn into_chat(fields: &mut Fields) -> Result<Value, ApiError> {
    check(fields)?;
    let mut echo = json!({"tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "metadata": {},
        "instructions": null, "temperature": null, "top_p": null, "max_output_tokens": null,
        "reasoning": null, "text": {"format": {"type": "text"}}});
    let names = ["tools", "tool_choice", "parallel_tool_calls", "metadata", "instructions"];
    for name in
        names.into_iter().chain(["temperature", "top_p", "max_output_tokens", "reasoning", "text"])
    {
        if !fields.value(name).is_null() {
            echo[name] = fields.value(name).clone();
        }
    }
    let instructions = fields.get::<String>("instructions")?;
    let mut messages =
        Vec::from_iter(instructions.map(|it| json!({"role": "system", "content": it})));
    match fields.take("input") {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) => items.into_iter().try_for_each(|item| add(item, &mut messages))?,
        Value::Null if !messages.is_empty() => {}
        _ => return Err(ApiError::invalid("input", "input must be a string or a list of items")),
    }
    fields.set("messages", messages.into());
    if let Some(tools) = echo["tools"].as_array_mut() {
        fields.set("tools", tools.iter_mut().map(tool).collect::<Result<_, _>>()?);
    }
    fields.set("tool_choice", tool_choice(&echo["tool_choice"])?);
    let format = &echo["text"]["format"];
    let has_schema = format["type"] == "json_schema";
    fields.set(
        "response_format",
        if has_schema {
            json!({"type": "json_schema", "json_schema": format})
        } else {
            format.clone()
        },
    );
    // openai-agents sends this hint unasked. It is logged as ignored, and the response leaves it out.
    let verbosity = echo["text"].as_object_mut().and_then(|it| it.shift_remove("verbosity"));
    fields.set("text.verbosity", verbosity.unwrap_or_default());
    fields.set("reasoning_effort", echo["reasoning"]["effort"].clone());
    fields.set("max_completion_tokens", echo["max_output_tokens"].clone());
    // Clients ask for that out of habit, and the response says that it is not stored.
    fields.take("store");
    Ok(echo)
}

fn check(fields: &Fields) -> Result<(), ApiError> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if !fields.value(name).is_null() {
            return Err(refused(
                name,
                format!(
                    "{name} is not supported, since nothing is stored; send all items as input"
                ),
            ));
        }
    }
    for name in ["text", "reasoning"] {
        fields.get::<serde_json::Map<_, _>>(name)?;
    }
    let lacking = [
        ("background", json!([false])),
        ("truncation", json!(["disabled"])),
        ("context_management", json!([])),
        // Reasoning comes as plain text, which can be sent back just as well.
        ("include", json!([["reasoning.encrypted_content"]])),
        ("top_logprobs", json!([0])),
        ("logprobs", json!([false])),
        ("n", json!([1])),
        ("n_cmpl", json!([1])),
        ("messages", json!([])),
    ];
    lacking::refuse(fields, lacking)
}

/// The reasoning, the text and the calls of one turn are items in a row, and one message in a chat.
fn add(mut item: Value, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    if !item.is_object() {
        return Err(ApiError::invalid("input", "an item of input must be an object"));
    }
    let kind = item["type"].as_str().unwrap_or(if item["role"].is_null() {
        "item_reference"
    } else {
        "message"
    });
    let (field, value) = match kind {
        "message" if item["role"] == "assistant" => ("content", content(item["content"].take())?),
        "message" => {
            messages
                .push(json!({"role": item["role"], "content": content(item["content"].take())?}));
            return Ok(());
        }
        "function_call_output" => {
            messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content(item["output"].take())?}));
            return Ok(());
        }
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            ("tool_calls", json!({"id": item["call_id"], "type": "function", "function": function}))
        }
        "reasoning" => {
            let parts = item["content"].as_array().into_iter().flatten();
            (
                "reasoning_content",
                String::from_iter(parts.filter_map(|it| it["text"].as_str())).into(),
            )
        }
        other => return Err(unsupported("input", format_args!("an item of the type {other:.64}"))),
    };
    let goes_on = messages.last().is_some_and(|last| {
        last["role"] == "assistant"
            && (field == "tool_calls" || field == "content" && last["content"].is_null())
    });
    messages.extend((!goes_on).then(|| json!({"role": "assistant"})));
    if let Some(last) = messages.last_mut() {
        match (field, last[field].as_array_mut()) {
            ("tool_calls", Some(calls)) => calls.push(value),
            ("tool_calls", None) => last[field] = json!([value]),
            _ => last[field] = value,
        }
    }
    Ok(())
}

fn content(mut given: Value) -> Result<Value, ApiError> {
    for part in given.as_array_mut().into_iter().flatten() {
        match part["type"].as_str().unwrap_or_default() {
            "input_text" | "output_text" | "text" => part["type"] = "text".into(),
            "refusal" => {}
            other => {
                return Err(unsupported("input", format_args!("content of the type {other:.64}")));
            }
        }
    }
    Ok(given)
}

/// Also gives `given` the fields that a response must repeat.
fn tool(given: &mut Value) -> Result<Value, ApiError> {
    if given["type"] != "function" {
        return Err(unsupported(
            "tools",
            format_args!("a tool of the type {:.64}", given["type"].to_string()),
        ));
    }
    let mut function = json!({});
    for name in ["name", "description", "parameters", "strict"] {
        let value = &mut given[name];
        if !value.is_null() {
            function[name] = value.clone();
        }
    }
    Ok(json!({"type": "function", "function": function}))
}

fn tool_choice(given: &Value) -> Result<Value, ApiError> {
    let named = |it: &Value| json!({"type": it["type"], "function": {"name": it["name"]}});
    match given["type"].as_str() {
        None => Ok(given.clone()),
        Some("function") => Ok(named(given)),
        Some("allowed_tools") => {
            let tools =
                given["tools"].as_array().map(|all| Value::from_iter(all.iter().map(named)));
            Ok(
                json!({"type": "allowed_tools", "allowed_tools": {"mode": given["mode"], "tools": tools}}),
            )
        }
        Some(other) => {
            Err(unsupported("tool_choice", format_args!("a tool of the type {other:.64}")))
        }
    }
}
