//! The loop that generates one text.

use std::time::{Duration, Instant};

use aotload_text::{TextStream, Tokenizer};
use serde::Serialize;

use crate::language_model::Step;
use crate::stop_filter::StopFilter;
use crate::{Error, LanguageModel, Reuse, Sampler};

/// What to continue, and when to stop, apart from the model's context.
#[expect(missing_docs)]
pub struct Request<'a> {
    /// It is not empty.
    pub prompt: &'a [u32],
    pub max_new_tokens: usize,
    /// Without one, the text is the ids, with commas between them.
    pub tokenizer: Option<&'a Tokenizer>,
    pub ignores_eos: bool,
    pub stop_texts: &'a [String],
    pub reuse: Reuse,
    /// Asked before each call of the model.
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Request<'a> {
    /// For that many ids, from an empty context.
    pub fn new(prompt: &'a [u32], max_new_tokens: usize) -> Self {
        Self {
            prompt,
            max_new_tokens,
            tokenizer: None,
            ignores_eos: false,
            stop_texts: &[],
            reuse: Reuse::Nothing,
            is_cancelled: &|| false,
        }
    }
}

/// Why a text ended.
#[expect(missing_docs)]
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StopReason {
    Length,
    Eos,
    Stop,
    Context,
    Cancelled,
}

/// A finished text, and what it took.
#[expect(missing_docs)]
pub struct Generated {
    pub prompt_len: usize,
    /// How many of the prompt's tokens were in the KV cache already.
    pub reused_len: usize,
    /// The new tokens, with those that stopped them.
    pub tokens: Vec<u32>,
    pub text: String,
    pub stop_reason: StopReason,
    /// The time to the first token.
    pub prefill: Duration,
    /// The time for the others, without that for their text.
    pub decode: Duration,
}

/// `on_text` gets the text as it comes, in whole characters. An error of its own ends the text.
pub fn generate<E: From<Error>>(
    model: &mut LanguageModel,
    request: &Request,
    sampler: &mut Sampler,
    mut on_text: impl FnMut(&str) -> Result<(), E>,
) -> Result<Generated, E> {
    let &Request { prompt, max_new_tokens, tokenizer, .. } = request;
    let end_tokens =
        tokenizer.filter(|_| !request.ignores_eos).map_or(&[][..], Tokenizer::end_tokens);
    let mut stream =
        tokenizer.map(|it| TextStream::after(it, prompt)).transpose().map_err(Error::Text)?;
    let mut filter = StopFilter::new(request.stop_texts);
    let mut text = String::new();
    let mut emit = |piece: String| {
        text += &piece;
        if piece.is_empty() { Ok(()) } else { on_text(&piece) }
    };
    let reused_len = model.rewind_for(prompt, request.reuse);
    let mut all = prompt.to_vec();
    let (mut prefill, mut decode) = (Duration::ZERO, Duration::ZERO);
    let mut stop_reason = loop {
        let count = all.len() - prompt.len();
        if count == max_new_tokens {
            break StopReason::Length;
        } else if all.len() > model.context() {
            break StopReason::Context;
        } else if (request.is_cancelled)() {
            break StopReason::Cancelled;
        }
        let started = Instant::now();
        let token = match model.advance(&all)? {
            Step::Logits(mut logits) => Some(sampler.sample(&mut logits, &all, prompt.len())?),
            Step::Unfinished => None,
        };
        let phase = if count == 0 { &mut prefill } else { &mut decode };
        *phase += started.elapsed();
        let Some(token) = token else { continue };
        all.push(token);
        if end_tokens.contains(&token) {
            break StopReason::Eos;
        }
        let piece = match &mut stream {
            Some(stream) => stream.push(token).map_err(Error::Text)?,
            None if count == 0 => token.to_string(),
            None => format!(",{token}"),
        };
        emit(filter.push(&piece))?;
        if filter.has_stopped() {
            break StopReason::Stop;
        }
    };
    if let Some(stream) = stream {
        emit(filter.push(&stream.finish().map_err(Error::Text)?))?;
    }
    if filter.has_stopped() {
        stop_reason = StopReason::Stop;
    }
    emit(filter.finish())?;
    let (prompt_len, tokens) = (prompt.len(), all.split_off(prompt.len()));
    Ok(Generated { prompt_len, reused_len, tokens, text, stop_reason, prefill, decode })
}
