//! One turn of a conversation, in the form that transformers takes.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A JSON object with a `role`. Its other fields, such as `content`, `name` and `tool_calls`, are
/// the template's business, and keep their order.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Message(pub(super) Map<String, Value>);

/// The usual senders of a message.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[expect(missing_docs)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub(super) fn is_known(name: &str) -> bool {
        ["system", "developer", "user", "assistant", "tool"].contains(&name)
    }
}

impl Message {
    /// One with no other field.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self(Map::from_iter([
            ("role".into(), json!(role)),
            ("content".into(), content.into().into()),
        ]))
    }

    /// As it was given, such as `user`.
    pub fn role(&self) -> &str {
        self.0.get("role").and_then(Value::as_str).unwrap_or_default()
    }

    /// If it is a string.
    pub fn content(&self) -> Option<&str> {
        self.0.get("content")?.as_str()
    }

    pub(super) fn calls(&self) -> &[Value] {
        self.0.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn reasoning(&self) -> Option<&Value> {
        REASONING_KEYS
            .into_iter()
            .find_map(|name| self.0.get(name).filter(|value| !value.is_null()))
    }

    /// For a template that takes only one of the two beside a call.
    pub(super) fn move_content_into_reasoning(&mut self) {
        if let Some((reasoning, content)) =
            self.reasoning().and_then(Value::as_str).zip(self.content())
        {
            let both = format!("{reasoning}\n\n{content}");
            self.0.retain(|key, _| key != "content" && !REASONING_KEYS.contains(&&**key));
            self.0.insert(REASONING_KEYS[0].into(), both.trim().into());
        }
    }

    /// What transformers hands to a template: no field that is null, and the reasoning under the
    /// names that templates read.
    pub(super) fn fields(&self) -> Map<String, Value> {
        let given = self.0.iter().filter(|(_, value)| !value.is_null());
        let reasoning = self.reasoning();
        let named = |name: &str| reasoning.map(|value| (name.to_owned(), value.clone()));
        let given = given.map(|(name, value)| (name.clone(), value.clone()));
        named("thinking").into_iter().chain(given).chain(named("reasoning_content")).collect()
    }
}

impl TryFrom<Map<String, Value>> for Message {
    type Error = &'static str;

    fn try_from(fields: Map<String, Value>) -> Result<Self, Self::Error> {
        if !fields.get("role").is_some_and(Value::is_string) {
            return Err("a message needs a role, which is a string");
        }
        match fields.get("content") {
            Some(Value::Bool(_) | Value::Number(_)) => {
                Err("a message's content must be a string or a list of parts")
            }
            // Most likely a mistyped "content", which a template would take for an empty message.
            None if fields["role"] != "assistant" && fields["role"] != "system" => {
                Err("a message needs a content")
            }
            _ => Ok(Self(fields)),
        }
    }
}
