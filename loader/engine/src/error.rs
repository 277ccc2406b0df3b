//! Why text cannot be generated.

use aotload::ErrorKind;

/// `model` is what the reader knows the model by: its path, unless [`Error::with_name`] says otherwise.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant is")]
pub enum Error {
    #[error(transparent)]
    Model(#[from] aotload::Error),
    #[error(transparent)]
    Text(#[from] aotload_text::Error),
    #[error("{model} is not a language model that generate can drive: it {incompatibility}")]
    NotALanguageModel { model: String, incompatibility: String },
    #[error("{model} has format {found}, and this aotload reads format {known}")]
    UnknownFormat { model: String, found: String, known: &'static str },
    #[error("the prompt is empty, and the model needs at least one token to continue")]
    EmptyPrompt,
    #[error("the prompt has {len} tokens, and the context of {model} holds {context}")]
    PromptTooLong { model: String, len: usize, context: usize },
    #[error("token {token} is out of range: {model} has a vocabulary of {vocabulary}")]
    TokenOutOfRange { model: String, token: i64, vocabulary: usize },
    #[error("position {position} is out of range: {model} has a context of {context}")]
    PositionOutOfRange { model: String, position: usize, context: usize },
    #[error("{model} gave {outputs}, not logits of shape [1, {len}, vocabulary]")]
    NoLogits { model: String, outputs: String, len: usize },
    #[error(
        "the model's logits are not finite numbers; its weights may be damaged, or overflow their type"
    )]
    LogitsNotFinite,
}

impl Error {
    /// What the user of the command can do about it, if anything.
    pub fn help(&self) -> Option<String> {
        let help = match self {
            Self::Model(error) => return error.help(),
            Self::Text(error) => error.help()?,
            Self::NotALanguageModel { .. } => {
                "the model must take tokens [1, S] and positions [S], and keep its own KV cache; `aotload run` calls any other"
            }
            Self::UnknownFormat { .. } => "install a later aotload",
            Self::PromptTooLong { .. } => {
                "shorten the prompt, or export the model with a larger --max-seq-length"
            }
            _ => return None,
        };
        Some(help.into())
    }

    /// What went wrong, if it was in a call of the model.
    pub fn model_failure(&self) -> Option<&ErrorKind> {
        if let Self::Model(error) = self { Some(error.kind()) } else { None }
    }

    /// A refusal of a prompt for a reader who knows the model by this name, and not by its path.
    pub fn with_name(mut self, name: String) -> Self {
        if let Self::PromptTooLong { model, .. } | Self::TokenOutOfRange { model, .. } = &mut self {
            *model = name;
        }
        self
    }
}
