//! Text to tokens and back: tokenizers, chat templates, tool calls, grammars, and text files as
//! people save them.
//!
//! The interface is not stable yet.

#![forbid(unsafe_code)]

mod answer;
mod chat;
#[cfg(feature = "constraints")]
mod constraint;
mod encoder;
mod error;
pub mod text_file;
mod text_stream;
mod tokenizer;

pub use answer::{AnswerFormat, AnswerReader, Content, Function, Part, ReasoningSplitter, Tools};
pub use chat::{ChatTemplate, Conversation, Message, Reasoning, Role, ToolSyntax, Variables};
#[cfg(feature = "constraints")]
pub use constraint::Constraint;
pub use encoder::{Encoded, EncoderTokenizer};
pub use error::Error;
pub use text_stream::TextStream;
pub use tokenizer::{Tokenizer, TokenizerFiles};

type Result<T, E = Error> = std::result::Result<T, E>;
