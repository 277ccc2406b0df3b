//! What can go wrong with text.

use std::io;

/// A file that cannot be used, or text that cannot become tokens. `name` is a file's, for messages.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant is")]
pub enum Error {
    #[error("{name} cannot be read: {cause}")]
    Unreadable { name: String, cause: io::Error },
    #[error("{name} is neither UTF-8 nor UTF-16 with a byte-order mark; save it as UTF-8")]
    NotText { name: String },
    #[error("{name} is not a valid JSON object: {cause}")]
    BadJson { name: String, cause: serde_json::Error },
    #[error("{name} has a wrong entry for the added token {entry}")]
    BadAddedToken { name: String, entry: String },
    #[error("the prompt has more than the {context} tokens that the context holds")]
    FarTooLong { context: usize },
    #[error("the tokenizer {name} {problem}")]
    BadTokenizer { name: String, problem: String },
    #[error(
        "the tokenizer {name} does not fit the model: it has {size} tokens, and the model {vocabulary}"
    )]
    WrongTokenizer { name: String, size: usize, vocabulary: usize },
    #[error("{name} cannot {task}: {reason}")]
    TokenizerFailed { name: String, task: &'static str, reason: String },
    #[error("the model has no chat template")]
    NoTemplate,
    #[error("the chat template is not valid: {0}")]
    BadTemplate(String),
    #[error("the chat template failed: {0}")]
    TemplateFailed(String),
    #[error("the template argument {name} {problem}")]
    BadTemplateArgument { name: String, problem: &'static str },
    #[error("the chat template refuses these messages: {0}")]
    MessagesRefused(String),
    #[error("that message takes {len} tokens, and the context holds {context}")]
    MessageTooLong { len: usize, context: usize },
    #[error("the answer cannot be constrained to this format: {0}")]
    BadFormat(String),
    #[error("calls cannot be constrained to this list of tools: {0}")]
    BadTools(String),
    #[error("there is no memory for a thread to compile the grammar: {0}")]
    NoCompilerThread(io::Error),
    #[error("the answer cannot be kept to its format any further: {0}")]
    ConstraintFailed(String),
}

impl Error {
    /// What the user of the command can do about it, if anything.
    pub fn help(&self) -> Option<&'static str> {
        Some(match self {
            Self::BadTokenizer { .. } => {
                "give the model's tokenizer.json or tokenizer.model with --tokenizer-path, or token ids with --prompt-ids"
            }
            Self::WrongTokenizer { .. } => {
                "give the tokenizer of the model that was exported with --tokenizer-path"
            }
            Self::FarTooLong { .. } => {
                "shorten the prompt, or export the model with a larger --max-seq-length"
            }
            Self::BadTemplate(_) | Self::TemplateFailed(_) => "give another with --chat-template",
            Self::NoTemplate => "give one with --chat-template",
            _ => return None,
        })
    }
}
