//! Text generation: the loop, and the model, sampler and tokenizer that it uses.

mod language_model;
mod sampler;
mod text_stream;
mod tokenizer;

use std::time::{Duration, Instant};

use anyhow::Result;
pub use language_model::{LanguageModel, PREFILL_CHUNK, context_of};
pub use sampler::{Sampler, Sampling};
use serde::Serialize;
pub use text_stream::TextStream;
pub use tokenizer::Tokenizer;

/// When to stop, apart from the model's context.
pub struct Limits<'a> {
    pub max_new_tokens: usize,
    pub end_tokens: &'a [u32],
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StopReason {
    Length,
    Eos,
    Context,
}

pub struct Generated {
    pub prompt_len: usize,
    /// The new tokens, with the end token if one stopped them.
    pub tokens: Vec<u32>,
    pub stop_reason: StopReason,
    /// The time to the first token.
    pub prefill: Duration,
    /// The time for the others, without what `on_token` took.
    pub decode: Duration,
}

/// Continues `prompt` from an empty context. `on_token` gets each token but an end token.
pub fn generate(
    model: &mut LanguageModel,
    prompt: &[u32],
    limits: &Limits,
    sampler: &mut Sampler,
    mut on_token: impl FnMut(u32) -> Result<()>,
) -> Result<Generated> {
    let mut tokens: Vec<u32> = Vec::new();
    let (mut prefill, mut decode) = (Duration::ZERO, Duration::ZERO);
    let mut position = 0;
    let stop_reason = loop {
        let unseen = if tokens.is_empty() { prompt } else { &tokens[tokens.len() - 1..] };
        if tokens.len() == limits.max_new_tokens {
            break StopReason::Length;
        }
        if position + unseen.len() > model.context() {
            break StopReason::Context;
        }
        let started = Instant::now();
        let token = sampler.sample(&model.logits_after(unseen, position)?)?;
        *(if tokens.is_empty() { &mut prefill } else { &mut decode }) += started.elapsed();
        position += unseen.len();
        tokens.push(token);
        if limits.end_tokens.contains(&token) {
            break StopReason::Eos;
        }
        on_token(token)?;
    };
    Ok(Generated { prompt_len: prompt.len(), tokens, stop_reason, prefill, decode })
}
