//! Why a model cannot be given some tokens.

use std::fmt::Display;

use anyhow::anyhow;

use crate::failure::with_help;

pub enum BadTokens {
    Empty,
    TooMany { len: usize, context: usize },
    OutOfRange { token: i64, vocabulary: usize },
}

impl BadTokens {
    /// `model` is what the reader knows it by: a user its path, and a server's client its name.
    pub fn explain(&self, model: impl Display) -> anyhow::Error {
        match self {
            Self::Empty => {
                anyhow!("the prompt is empty, and the model needs at least one token to continue")
            }
            Self::TooMany { len, context } => with_help(
                format!("the prompt has {len} tokens, and the context of {model} holds {context}"),
                "shorten the prompt, or export the model with a larger --max-seq-length",
            ),
            Self::OutOfRange { token, vocabulary } => {
                anyhow!("token {token} is out of range: {model} has a vocabulary of {vocabulary}")
            }
        }
    }
}
