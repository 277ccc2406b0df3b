//! What to continue, how, and when to stop.

use std::sync::Arc;

use aotload_text::{Message, Reasoning, Variables};

use crate::{Error, Result, Sampling};

/// Each sample is a sequence of its own.
const MOST_SAMPLES: usize = 1024;
const MOST_ALTERNATIVES: usize = 1024;

/// What a text starts with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// It gets the special tokens that the tokenizer adds itself.
    Text(String),
    /// Token ids, which are used as they are.
    Tokens(Vec<u32>),
    /// A conversation for the chat template, with the template's arguments.
    Chat(Vec<Message>, Variables),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl From<Vec<Message>> for Prompt {
    fn from(messages: Vec<Message>) -> Self {
        Self::Chat(messages, Variables::new())
    }
}

/// Changes the logits before each token is picked: `-∞` forbids a token. It gets the sample's
/// number and its new tokens so far. An error ends that sample alone.
pub type LogitsMask = Arc<
    dyn Fn(usize, &[u32], &mut [f32]) -> Result<(), Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync,
>;

/// How much of the KV cache may serve for a prompt that starts like an earlier text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reuse {
    /// The prompt is read from its start.
    Nothing,
    /// Only what leaves the answer the same, bit for bit. In format 2 that is every whole page.
    Exact,
    /// All of the common start. Outside format 2 it can change the last bits of the logits.
    Everything,
}

/// Make one with [`Request::new`], and then set its fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// It must have at least one token.
    pub prompt: Prompt,
    /// By default, a text goes on until the model ends it or the context is full.
    pub max_new_tokens: usize,
    /// Before so many, no stop token is picked and no stop text counts.
    pub min_new_tokens: usize,
    /// How many texts to make, each with the next seed. They share the prompt's pages.
    pub samples: usize,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// The text ends before the first of these. They may hold special tokens.
    pub stop_texts: Vec<String>,
    /// The text ends at these, as at the model's own end-of-sequence tokens.
    pub stop_tokens: Vec<u32>,
    /// Whether to go on past the model's own end-of-sequence tokens.
    pub ignores_eos: bool,
    /// Asks for each new token's [`Logprob`](crate::Logprob), with so many alternatives.
    pub logprobs: Option<usize>,
    /// The same for each token of the prompt but the first. No cached token is then reused.
    pub prompt_logprobs: Option<usize>,
    /// For constraining the text.
    pub mask: Option<LogitsMask>,
    /// [`Reuse::Exact`] by default.
    pub reuse: Reuse,
    /// Cached tokens are shared only among requests with the same salt, so that nobody can tell
    /// from the time to an answer what another has asked.
    pub cache_salt: String,
    /// Who asks. The sequences that run side by side are shared evenly among clients.
    pub client: u64,
    /// If the text may start with reasoning, in which no stop text counts.
    #[doc(hidden)]
    pub reasoning: Option<Reasoning>,
}

impl Request {
    /// For one text, sampled in the model's usual way.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            max_new_tokens: usize::MAX,
            min_new_tokens: 0,
            samples: 1,
            sampling: Sampling::default(),
            stop_texts: Vec::new(),
            stop_tokens: Vec::new(),
            ignores_eos: false,
            logprobs: None,
            prompt_logprobs: None,
            mask: None,
            reuse: Reuse::Exact,
            cache_salt: String::new(),
            client: 0,
            reasoning: None,
        }
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        let alternatives = self.logprobs.max(self.prompt_logprobs).unwrap_or(0);
        let problem = if !(1..=MOST_SAMPLES).contains(&self.samples) {
            format!("the number of samples must be from 1 to {MOST_SAMPLES}")
        } else if alternatives > MOST_ALTERNATIVES {
            format!("logprobs can have at most {MOST_ALTERNATIVES} alternatives")
        } else if self.min_new_tokens > self.max_new_tokens {
            "min_new_tokens is above max_new_tokens".into()
        } else if self.stop_texts.iter().any(String::is_empty) {
            "a stop text is empty".into()
        } else {
            return self.sampling.check();
        };
        Err(Error::InvalidRequest(problem))
    }
}
