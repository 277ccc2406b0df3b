//! Conversations: how messages become tokens, and which of them fit the context.

mod conversation;
mod guard;
mod jinja;
mod message;
mod stand_ins;
mod template;

pub use conversation::Conversation;
pub use message::{Message, Role};
pub use template::ChatTemplate;

/// What a template is told beside the messages, such as `tools` and `enable_thinking`.
pub type Variables = std::collections::BTreeMap<String, serde_json::Value>;
