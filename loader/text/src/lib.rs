//! Text to tokens and back: tokenizers, chat templates, and text files as people save them.
//!
//! The interface is not stable yet.

#![forbid(unsafe_code)]

mod chat;
mod error;
pub mod text_file;
mod text_stream;
mod tokenizer;

pub use chat::{ChatTemplate, Conversation, Message, Role, Variables};
pub use error::Error;
pub use text_stream::TextStream;
pub use tokenizer::{Tokenizer, TokenizerFiles};

type Result<T, E = Error> = std::result::Result<T, E>;
