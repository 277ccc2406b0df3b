//! Turns prompts into tokens, on any thread.

use std::sync::Arc;

use aotload_text::{ChatTemplate, Tokenizer};

use crate::language_model::check_token;
use crate::{Error, Prompt, Result};

/// What an engine needs to encode a prompt, without its model. A clone is cheap.
#[doc(hidden)]
#[derive(Clone)]
pub struct Encoder {
    /// For messages.
    pub(crate) model: String,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    pub(crate) template: Result<ChatTemplate>,
    pub(crate) model_context: usize,
    /// Less than the model's, if the KV cache is small.
    pub(crate) context: usize,
    pub(crate) vocabulary: Option<usize>,
}

impl Encoder {
    /// The prompt's tokens, if the model can take them.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let context = self.model_context;
        let tokens = match prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(text) => {
                let tokenizer = self.tokenizer()?;
                tokenizer.check_length(text, context)?;
                let tokens = tokenizer.encode(text)?;
                tokenizer.doubled_beginning(&tokens).inspect(|note| log::warn!("{note}"));
                tokens
            }
            Prompt::Chat(messages, variables) => {
                self.template()?.encode(self.tokenizer()?, messages, variables, context)?
            }
        };
        let (len, model) = (tokens.len(), self.model.clone());
        if len == 0 {
            return Err(Error::EmptyPrompt);
        } else if len > context {
            return Err(Error::PromptTooLong { model, len, context });
        } else if len > self.context {
            return Err(Error::PromptExceedsCache { model, len, capacity: self.context });
        }
        tokens.into_iter().map(|token| self.check_token(token.into())).collect()
    }

    pub fn check_token(&self, token: i64) -> Result<u32> {
        check_token(token, self.vocabulary, || self.model.clone())
    }

    pub fn tokenizer(&self) -> Result<&Arc<Tokenizer>> {
        self.tokenizer.as_ref().ok_or(Error::NoTokenizer)
    }

    /// An error says why the model cannot chat.
    pub fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(Error::clone)
    }

    /// As [`Engine::context`](crate::Engine::context).
    pub fn context(&self) -> usize {
        self.context
    }
}

const _: () = {
    const fn is_shared_by_threads<T: Send + Sync>() {}
    is_shared_by_threads::<Encoder>();
};
