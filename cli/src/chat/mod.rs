//! Conversations: how messages become tokens, and which of them fit the context.

mod conversation;
mod jinja;
mod reader;
mod template;

pub use conversation::Conversation;
pub use reader::Reader;
use serde::{Deserialize, Serialize};
pub use template::{ChatTemplate, TemplateArguments, Variables};

#[derive(Clone, Deserialize, Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}
