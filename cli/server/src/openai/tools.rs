//! Reads `tools`, `tool_choice` and `parallel_tool_calls`.

use std::collections::BTreeSet;

use aotload_text::{ChatTemplate, Function, Tools};
use serde_json::{Value, json};

use super::fields::{Fields, refused, unsupported};
use crate::error::ApiError;

/// OpenAI takes 128.
const MOST_TOOLS: usize = 1024;
const MOST_NAME_BYTES: usize = 128;

/// Tools that the model may call, before its template is known.
pub struct OfferedTools {
    /// All of them, as the client wrote them.
    described: Vec<Value>,
    /// Those that `tool_choice` allows.
    functions: Vec<Function>,
    is_required: bool,
    is_parallel: bool,
}

impl OfferedTools {
    /// `None` if none may be called. The model is then not told of any.
    pub fn parse(fields: &mut Fields) -> Result<Option<Self>, ApiError> {
        let described = match fields.take("tools") {
            Value::Null => Vec::new(),
            Value::Array(tools) if tools.len() <= MOST_TOOLS => tools,
            _ => return Err(invalid(format!("tools must be a list of up to {MOST_TOOLS}"))),
        };
        let mut functions = described.iter().map(function).collect::<Result<Vec<_>, _>>()?;
        let mut names = BTreeSet::new();
        if let Some(second) = functions.iter().find(|it| !names.insert(&*it.name)) {
            return Err(invalid(format!("two tools have the name {}", second.name)));
        }

        let bad_choice = |problem: String| ApiError::invalid("tool_choice", problem);
        let choice = fields.value("tool_choice");
        let (mode, chosen) = match (choice, choice["type"].as_str()) {
            (Value::Null, _) => (Some("auto"), None),
            (Value::String(mode), _) => (Some(&**mode), None),
            (_, Some("function")) => (Some("required"), Some(std::slice::from_ref(choice))),
            (_, Some("allowed_tools")) => {
                let allowed = &choice["allowed_tools"];
                let tools = allowed["tools"].as_array().map(Vec::as_slice);
                (tools.and(allowed["mode"].as_str()), tools)
            }
            _ => (None, None),
        };
        let Some(mode @ ("none" | "auto" | "required")) = mode else {
            let choices =
                "none, auto, required, a function, or allowed_tools with a mode and tools";
            return Err(bad_choice(format!("tool_choice must be {choices}")));
        };
        if let Some(chosen) = chosen {
            let known = |tool: &'_ Value| {
                let name = &tool["function"]["name"];
                let known = name.as_str().filter(|it| names.contains(it)).map(String::from);
                known.ok_or_else(|| {
                    bad_choice(format!("tools has no function with the name {name}"))
                })
            };
            let chosen = chosen.iter().map(known).collect::<Result<BTreeSet<_>, _>>()?;
            functions.retain(|function| chosen.contains(&function.name));
        }

        let is_required = mode == "required";
        if is_required && functions.is_empty() {
            return Err(bad_choice("a call is required, and there is no tool to call".into()));
        }
        let is_parallel = fields.get("parallel_tool_calls")?.unwrap_or(true);
        // A function that is named is called exactly once.
        let is_parallel = is_parallel && choice["type"] != "function";
        let may_call = mode != "none" && !functions.is_empty();
        Ok(may_call.then_some(Self { described, functions, is_required, is_parallel }))
    }

    /// The calls that may be made, and the template's argument `tools`.
    pub fn for_template(mut self, template: &ChatTemplate) -> Result<(Tools, Value), ApiError> {
        let syntax = template.tool_syntax().ok_or_else(|| {
            let problem = match template.takes_tools() {
                true => "writes tool calls in none of the Hermes, Llama 3, Mistral, Qwen XML and gpt-oss syntaxes",
                false => "has no place for tools",
            };
            let help = "the server's --chat-template can give another, such as chatml";
            refused("tools", format!("the model's chat template {problem}; {help}"))
        })?;
        // Both are optional, but a template that reads them itself fails without them.
        let defaults = [("description", json!("")), ("parameters", no_parameters())];
        for (name, default) in defaults.into_iter().filter(|(name, _)| template.mentions(name)) {
            let fields = self.described.iter_mut().map(|tool| &mut tool["function"][name]);
            fields.filter(|it| it.is_null()).for_each(|it| *it = default.clone());
        }
        let Self { described, functions, is_required, is_parallel } = self;
        let is_subset = functions.len() < described.len();
        Ok((Tools { syntax, functions, is_required, is_parallel, is_subset }, described.into()))
    }
}

fn invalid(problem: String) -> ApiError {
    ApiError::invalid("tools", problem)
}

fn no_parameters() -> Value {
    json!({"type": "object", "properties": {}})
}

fn function(tool: &Value) -> Result<Function, ApiError> {
    if tool["type"].as_str().is_some_and(|kind| kind != "function") {
        return Err(unsupported("tools", "a tool that is not a function"));
    }
    let function = &tool["function"];
    let is_valid = |name: &&str| {
        (1..=MOST_NAME_BYTES).contains(&name.len())
            && name.chars().all(|it| it.is_alphanumeric() || "_-.:/".contains(it))
    };
    let name = function["name"].as_str().filter(is_valid).ok_or_else(|| {
        let letters = "letters, digits and _-.:/";
        invalid(format!("a tool needs a function with a name of up to {MOST_NAME_BYTES} {letters}"))
    })?;
    let parameters = match &function["parameters"] {
        Value::Null => no_parameters(),
        Value::Object(schema) if schema.is_empty() => no_parameters(),
        schema @ Value::Object(_) => schema.clone(),
        _ => return Err(invalid(format!("the parameters of {name} must be a JSON Schema object"))),
    };
    let is_strict = match function["strict"] {
        Value::Null => false,
        Value::Bool(is_strict) => is_strict,
        _ => return Err(invalid(format!("strict must be true or false in {name}"))),
    };
    Ok(Function { name: name.into(), parameters, is_strict })
}
