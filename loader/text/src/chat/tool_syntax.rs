//! How a model writes a tool call. Its template shows that when it is given a call to render.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::Message;

/// The ways of writing a call that can be read and constrained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolSyntax {
    /// `<tool_call>{"name": "f", "arguments": {…}}</tool_call>`, which Qwen writes too.
    Hermes,
    /// `{"name": "f", "parameters": {…}}`, as the whole message.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {…}}]`, up to Mistral's tokenizer 7.
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{…}`.
    Mistral,
    /// `<tool_call><function=f><parameter=a>…</parameter></function></tool_call>`, from Qwen3-Coder on.
    Xml,
    /// gpt-oss's message `to=functions.f`.
    Harmony,
}

impl fmt::Display for ToolSyntax {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Hermes => "hermes",
            Self::Llama3 => "llama3",
            Self::MistralList => "mistral-list",
            Self::Mistral => "mistral",
            Self::Xml => "xml",
            Self::Harmony => "harmony",
        })
    }
}

const PROBE_ID: &str = "probe0001";
const PROBE_DESCRIPTION: &str = "probe_description";

/// A conversation with one call, and its tools.
pub(super) fn probe() -> (Value, Value) {
    let function = json!({"name": "probe", "arguments": {"key": 1}});
    let call = json!({"id": PROBE_ID, "type": "function", "function": function});
    let messages = json!([
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": PROBE_ID, "name": "probe", "content": "result"},
    ]);
    let key = json!({"type": "integer", "description": "key"});
    let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
    let function =
        json!({"name": "probe", "description": PROBE_DESCRIPTION, "parameters": parameters});
    (messages, json!([{"type": "function", "function": function}]))
}

impl ToolSyntax {
    /// Of the template that has made `prompt` of the [`probe`].
    pub(super) fn shown_by(prompt: &str) -> Option<Self> {
        let prompt = String::from_iter(prompt.split_whitespace());
        let (object, bare) = (r#"{"name":"probe","arguments":{"key":1}"#, r#"[ARGS]{"key":1}"#);
        let signs = [
            (Self::Hermes, format!("<tool_call>{object}}}</tool_call>")),
            (Self::Llama3, r#"<|end_header_id|>{"name":"probe","parameters":{"key":1}}"#.into()),
            (Self::MistralList, format!("[TOOL_CALLS][{object}")),
            (Self::Mistral, format!("[TOOL_CALLS]probe{bare}")),
            (Self::Mistral, format!("[TOOL_CALLS]probe[CALL_ID]{PROBE_ID}{bare}")),
            (
                Self::Xml,
                "<tool_call><function=probe><parameter=key>1</parameter></function>".into(),
            ),
            (Self::Harmony, "to=functions.probe<|channel|>commentary".into()),
            (Self::Harmony, "<|channel|>commentaryto=functions.probe".into()),
        ];
        let found = signs.into_iter().find(|(_, sign)| prompt.contains(sign));
        found.filter(|_| prompt.contains(PROBE_DESCRIPTION)).map(|(syntax, _)| syntax)
    }

    /// Rewrites what OpenAI's API allows in a history and this syntax's templates refuse.
    pub(super) fn adapt(self, mut messages: Vec<Message>) -> Vec<Message> {
        match self {
            Self::Hermes | Self::Xml => {}
            Self::Harmony => {
                let callers = messages.iter_mut().filter(|it| !it.calls().is_empty());
                callers.for_each(Message::move_content_into_reasoning);
                return with_single_calls(messages);
            }
            Self::Llama3 => return with_single_calls(messages),
            Self::MistralList | Self::Mistral => {
                name_results(&mut messages);
                for message in &mut messages {
                    message.0.get_mut("tool_call_id").into_iter().for_each(shorten_id);
                    let calls = message.0.get_mut("tool_calls").and_then(Value::as_array_mut);
                    calls
                        .into_iter()
                        .flatten()
                        .filter_map(|it| it.get_mut("id"))
                        .for_each(shorten_id);
                }
            }
        }
        messages
    }
}

/// Gives each result the name of its function.
fn name_results(messages: &mut [Message]) {
    let mut names = BTreeMap::new();
    for message in messages {
        let calls = message.calls().iter();
        names.extend(calls.map(|it| (it["id"].to_string(), it["function"]["name"].clone())));
        if let Some(name) = message.0.get("tool_call_id").and_then(|it| names.get(&it.to_string()))
        {
            message.0.entry("name").or_insert_with(|| name.clone());
        }
    }
}

/// Mistral's ids have nine letters or digits.
fn shorten_id(id: &mut Value) {
    let is_mistrals = |it: &&str| it.len() == 9 && it.bytes().all(|it| it.is_ascii_alphanumeric());
    if let Some(text) = id.as_str().filter(|it| !is_mistrals(it)) {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        *id = format!("{:09x}", hasher.finish() >> 28).into();
    }
}

/// Gives each call a message of its own, which its result follows.
fn with_single_calls(messages: Vec<Message>) -> Vec<Message> {
    let (mut single, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = rest.next() {
        if message.calls().len() < 2 {
            single.push(message);
            continue;
        }
        let Some(Value::Array(calls)) = message.0.remove("tool_calls") else { continue };
        let places = calls.iter().enumerate().filter_map(|(at, it)| Some((it["id"].as_str()?, at)));
        let places = BTreeMap::from_iter(places);
        let mut results = vec![Vec::new(); calls.len()];
        while let Some(result) = rest.next_if(|it| it.role() == "tool") {
            let place = result.0.get("tool_call_id").and_then(|it| places.get(it.as_str()?));
            results[place.copied().unwrap_or(calls.len() - 1)].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            let mut caller =
                std::mem::replace(&mut message, Message::new(super::Role::Assistant, ""));
            caller.0.insert("tool_calls".into(), json!([call]));
            single.extend([caller].into_iter().chain(results));
        }
    }
    single
}
