//! The engine's events, as plain values for Python.

use aotload_engine::{Completion, Event, Logprob, Piece};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;

use crate::errors::engine_exception;

type PlainLogprob = (u32, f32, Vec<(u32, f32)>);

fn plain(Logprob { token, logprob, top, .. }: Logprob) -> PlainLogprob {
    (token, logprob, top)
}

/// The index of the prompt in its batch, the sample, and what has happened to it.
#[derive(IntoPyObject)]
pub struct Delivery(usize, usize, Content);

#[derive(IntoPyObject)]
enum Content {
    Piece(u32, String, Option<PlainLogprob>),
    Completion {
        text: String,
        tokens: Vec<u32>,
        stop_reason: String,
        logprobs: Vec<PlainLogprob>,
        prompt_logprobs: Vec<PlainLogprob>,
        prompt_tokens: usize,
        cached_tokens: usize,
        seed: u64,
    },
    Failure(Py<PyBaseException>),
}

impl Delivery {
    pub fn of(py: Python, index: usize, event: Event) -> Option<Self> {
        let (sample, content) = match event {
            Event::Piece { sample, piece: Piece { token, text, logprob, .. }, .. } => {
                (sample, Content::Piece(token, text, logprob.map(plain)))
            }
            Event::Ended { sample, outcome: Ok(completion), .. } => (sample, completion.into()),
            Event::Ended { sample, outcome: Err(error), .. } => {
                (sample, Content::Failure(engine_exception(py, &error).into_value(py)))
            }
            _ => return None,
        };
        Some(Self(index, sample, content))
    }
}

impl From<Completion> for Content {
    fn from(done: Completion) -> Self {
        Self::Completion {
            text: done.text,
            tokens: done.tokens,
            stop_reason: format!("{:?}", done.stop_reason).to_lowercase(),
            logprobs: done.logprobs.into_iter().map(plain).collect(),
            prompt_logprobs: done.prompt_logprobs.into_iter().map(plain).collect(),
            prompt_tokens: done.prompt_len,
            cached_tokens: done.reused_len,
            seed: done.seed,
        }
    }
}
