//! Conversations: how messages become tokens, and which of them fit the context.

mod conversation;
mod guard;
mod jinja;
mod message;
mod reasoning;
mod stand_ins;
mod template;
mod tool_syntax;

pub use conversation::Conversation;
pub use message::{Message, Role};
pub(crate) use reasoning::CHANNELS;
pub use reasoning::Reasoning;
pub use template::ChatTemplate;
pub use tool_syntax::ToolSyntax;

/// What a template is told beside the messages, such as `tools` and `enable_thinking`.
pub type Variables = std::collections::BTreeMap<String, serde_json::Value>;
