//! Conversations: how messages become tokens, and which of them fit the context.

mod conversation;
mod jinja;
mod template;

pub use conversation::Conversation;
use serde::{Deserialize, Serialize};
pub use template::{ChatTemplate, Variables};

/// One turn of a conversation.
#[derive(Clone, Deserialize, Serialize)]
#[expect(missing_docs)]
pub struct Message {
    pub role: Role,
    pub content: String,
}

impl Message {
    /// One with no other field.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

/// Who a message is from.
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
