//! Why text cannot be generated.

use std::sync::Arc;

use aotload::{ByteSize, ErrorKind};

/// `model` is what the reader knows the model by: its path, unless [`Error::with_name`] says otherwise.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant is")]
pub enum Error {
    #[error(transparent)]
    Model(Arc<aotload::Error>),
    #[error(transparent)]
    Text(Arc<aotload_text::Error>),
    #[error("{model} is not a language model that generate can drive: it {incompatibility}")]
    NotALanguageModel { model: String, incompatibility: String },
    #[error("{model} has no tokenizer, and none lies beside it{other_places}")]
    TokenizerNotFound { model: String, other_places: String },
    #[error("the generation_config.json in {model} cannot be used: {problem}")]
    BadGenerationConfig { model: String, problem: String },
    #[error(
        "the model's generation_config.json sets {setting}, which is not supported; give a temperature to generate without it"
    )]
    UnsupportedGenerationConfig { setting: &'static str },
    #[error("the KV cache of {model} needs at least {}", ByteSize(*page_bytes))]
    CacheTooSmall { model: String, page_bytes: u64 },
    #[error(
        "a KV cache of {} does not fit the GPU, where the weights and the reserve of {model} leave {}",
        ByteSize(*cache_bytes),
        ByteSize(*spare_bytes)
    )]
    CacheTooLarge { model: String, cache_bytes: u64, spare_bytes: u64 },
    #[error("the model has no tokenizer, so it takes only token ids and no stop texts")]
    NoTokenizer,
    #[error("{0}")]
    InvalidRequest(String),
    #[error("the prompt is empty, and the model needs at least one token to continue")]
    EmptyPrompt,
    #[error("the prompt has {len} tokens, and the context of {model} holds {context}")]
    PromptTooLong { model: String, len: usize, context: usize },
    #[error("token {token} is out of range: {model} has a vocabulary of {vocabulary}")]
    TokenOutOfRange { model: String, token: i64, vocabulary: usize },
    #[error("the prompt has {len} tokens, and the KV cache of {model} has room for {capacity}")]
    PromptExceedsCache { model: String, len: usize, capacity: usize },
    #[error("{model} gave {outputs}, not logits of shape [{rows}, vocabulary]")]
    NoLogits { model: String, outputs: String, rows: String },
    #[error(
        "the model's logits are not finite numbers; its weights may be damaged, or overflow their type"
    )]
    LogitsNotFinite,
    #[error("the mask of the logits has failed: {0}")]
    Mask(Arc<dyn std::error::Error + Send + Sync>),
    #[error("the mask of the logits allows no token")]
    NoTokenAllowed,
}

impl From<aotload::Error> for Error {
    fn from(error: aotload::Error) -> Self {
        Self::Model(error.into())
    }
}

impl From<aotload_text::Error> for Error {
    fn from(error: aotload_text::Error) -> Self {
        Self::Text(error.into())
    }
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
            Self::TokenizerNotFound { .. } => {
                "give the model's tokenizer.json or tokenizer.model with --tokenizer-path; generate also takes token ids, with --prompt-ids"
            }
            Self::PromptTooLong { .. } => {
                "shorten the prompt, or export the model with a larger --max-seq-length"
            }
            Self::CacheTooLarge { .. } => "give a smaller --kv-memory, or leave it out",
            Self::PromptExceedsCache { .. } => {
                "shorten the prompt, or give a larger --kv-memory or --memory"
            }
            _ => return None,
        };
        Some(help.into())
    }

    /// What went wrong, if it was in a call of the model.
    pub fn model_failure(&self) -> Option<&ErrorKind> {
        if let Self::Model(error) = self { Some(error.kind()) } else { None }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        use ErrorKind::{BudgetTooSmall, OutOfMemory};
        matches!(self.model_failure(), Some(OutOfMemory { .. } | BudgetTooSmall { .. }))
    }

    /// A refusal of a prompt for a reader who knows the model by this name, and not by its path.
    pub fn with_name(mut self, name: String) -> Self {
        if let Self::PromptTooLong { model, .. }
        | Self::PromptExceedsCache { model, .. }
        | Self::TokenOutOfRange { model, .. } = &mut self
        {
            *model = name;
        }
        self
    }
}
