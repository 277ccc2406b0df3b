//! What the engine gives back.

use std::time::Duration;

use serde::Serialize;

use crate::{Error, Logprob};

/// Names a request among those of one engine.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct RequestId(pub(crate) u64);

impl From<RequestId> for u64 {
    fn from(RequestId(number): RequestId) -> Self {
        number
    }
}

/// What a step has achieved for one sample of a request.
#[derive(Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the same in both")]
pub enum Event {
    /// A new token.
    Piece { request: RequestId, sample: usize, piece: Piece },
    /// The sample's last event.
    Ended { request: RequestId, sample: usize, outcome: Result<Completion, Error> },
}

impl Event {
    /// Whose it is.
    pub fn request(&self) -> RequestId {
        let (Self::Piece { request, .. } | Self::Ended { request, .. }) = self;
        *request
    }
}

/// A new token, and the text that has become certain with it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Its id.
    pub token: u32,
    /// Whole characters, and never a part of a stop text. It may be empty.
    pub text: String,
    /// If the request asked for it.
    pub logprob: Option<Logprob>,
}

/// Why a text ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StopReason {
    /// It has `max_new_tokens`.
    Length,
    /// The model ended it.
    Eos,
    /// At a stop text or a stop token.
    Stop,
    /// The context is full.
    Context,
    /// By [`Engine::cancel`](crate::Engine::cancel).
    Cancelled,
}

/// A finished text, and what it took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// Without a tokenizer, it is the ids with commas between them.
    pub text: String,
    /// The new tokens, with those that stopped them.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub stop_reason: StopReason,
    /// For each new token, if the request asked for them.
    pub logprobs: Vec<Logprob>,
    /// For each token of the prompt but the first, if the request asked for them.
    pub prompt_logprobs: Vec<Logprob>,
    /// The prompt's tokens.
    pub prompt_len: usize,
    /// How many of them were in the KV cache already.
    pub reused_len: usize,
    /// How many tokens were guessed, to be checked side by side.
    pub drafted_len: usize,
    /// How many of those were right.
    pub accepted_len: usize,
    /// The one that was given or drawn.
    pub seed: u64,
    /// The model's time for the first token. Sequences in one step share its time by their tokens.
    pub prefill: Duration,
    /// The same for the other tokens.
    pub decode: Duration,
}
