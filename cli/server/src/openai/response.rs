//! Answers in OpenAI's shapes: whole, or as chunks.

use std::sync::Arc;

use aotload_engine::Error;
use aotload_text::Tokenizer;
use axum::body::Body;
use serde::Serialize;
use serde_json::{Value, json};

use super::choice::{Choice, Sent};
use super::{Endpoint, random_id};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::now;
use crate::worker::events::Event;

/// The fields that every chunk has.
#[derive(Serialize)]
pub struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

impl Envelope {
    pub fn new(model: &str, endpoint: Endpoint, streams: bool) -> Self {
        let (prefix, object) = match endpoint {
            Endpoint::Chat if streams => ("chatcmpl-", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl-", "chat.completion"),
            Endpoint::Text => ("cmpl-", "text_completion"),
        };
        Self { id: random_id(prefix), object, created: now(), model: model.into() }
    }

    fn around(
        &self,
        choices: Vec<Sent>,
        usage: Option<&Usage>,
        claim: &Claim,
    ) -> Result<Vec<u8>, ApiError> {
        #[derive(Serialize)]
        struct Body<'a> {
            #[serde(flatten)]
            envelope: &'a Envelope,
            choices: Vec<Sent<'a>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            usage: Option<Value>,
        }
        let body = Body { envelope: self, choices, usage: usage.map(Usage::to_json) };
        claim.write_json(&body)
    }
}

/// A prompt counts once, however many choices it has.
#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
}

impl Usage {
    fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        })
    }
}

pub struct Answer {
    envelope: Envelope,
    /// Those of one prompt after another's.
    choices: Vec<Choice>,
    /// For each prompt.
    samples: usize,
    /// If logprobs were asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    unfinished: usize,
    usage: Usage,
    claim: Arc<Claim>,
    /// What the last chunks have claimed. They are sent by the time that the next are asked for.
    chunk_bytes: usize,
}

impl Answer {
    pub fn new(
        envelope: Envelope,
        choices: Vec<Choice>,
        samples: usize,
        tokenizer: Option<Arc<Tokenizer>>,
        claim: Arc<Claim>,
    ) -> Self {
        let (unfinished, usage) = (choices.len(), Usage::default());
        Self { envelope, choices, samples, tokenizer, unfinished, usage, claim, chunk_bytes: 0 }
    }

    pub fn has_ended(&self) -> bool {
        self.unfinished == 0
    }

    /// Gives the index of the choice, if a stream should get a chunk of it now.
    pub fn take(&mut self, event: Event) -> Result<Option<usize>, ApiError> {
        match event {
            Event::Piece { request, sample, piece } => {
                let index = request * self.samples + sample;
                self.choices[index].push(piece, self.tokenizer.as_deref());
                Ok(self.choices[index].has_news().then_some(index))
            }
            Event::Ended { request, sample, outcome } => {
                let (index, completion) = (request * self.samples + sample, outcome?);
                if sample == 0 {
                    self.usage.prompt += completion.prompt_len;
                    self.usage.cached += completion.reused_len;
                }
                self.usage.completion += completion.tokens.len();
                self.choices[index].end(completion);
                self.usage.reasoning += self.choices[index].reasoning_tokens;
                self.unfinished -= 1;
                Ok(Some(index))
            }
            Event::Refused { error: error @ Error::UnsupportedGenerationConfig { .. }, .. } => {
                Err(ApiError::invalid("temperature", error.to_string()))
            }
            Event::Refused { request, error } => {
                Err(ApiError::invalid("prompt", format!("prompt {request} is refused: {error}")))
            }
        }
    }

    pub fn whole(mut self) -> Result<Body, ApiError> {
        let (choices, tokenizer) = (self.choices.iter_mut().enumerate(), self.tokenizer.as_deref());
        let choices = choices.map(|(index, choice)| choice.send(index, false, tokenizer));
        let text = self.envelope.around(choices.collect(), Some(&self.usage), &self.claim)?;
        Ok(self.claim.send(text))
    }

    /// What the choice with this index has to send, and then the usage.
    pub fn chunks(
        &mut self,
        index: Option<usize>,
        has_usage: bool,
    ) -> Result<Vec<String>, ApiError> {
        self.claim.shrink(std::mem::take(&mut self.chunk_bytes));
        let sent = index.into_iter().flat_map(|index| {
            let choice = &mut self.choices[index];
            [choice.open(index), Some(choice.send(index, true, self.tokenizer.as_deref()))]
        });
        let bodies = sent.flatten().map(|it| (vec![it], None));
        let bodies = bodies.chain(has_usage.then_some((Vec::new(), Some(&self.usage))));
        let chunk = |(choices, usage)| {
            let text = self.envelope.around(choices, usage, &self.claim)?;
            // Its event is a copy.
            self.claim.grow(text.len())?;
            self.chunk_bytes += 2 * text.len();
            String::from_utf8(text).map_err(|it| ApiError::internal(it.to_string()))
        };
        bodies.map(chunk).collect()
    }
}
