//! Answers in OpenAI's shapes: whole, or as chunks.

use std::hash::{BuildHasher, RandomState};

use aotload_engine::{Completion as Generated, StopReason};
use serde_json::{Value, json};

use super::request::{Completion, Endpoint};
use crate::language::Event;
use crate::now;

pub struct Answer {
    endpoint: Endpoint,
    /// The fields that every chunk has.
    envelope: Value,
    streams_usage: bool,
    has_begun: bool,
}

impl Answer {
    pub fn new(model: &str, endpoint: Endpoint, completion: &Completion) -> Self {
        let (prefix, object) = match endpoint {
            Endpoint::Chat if completion.streams => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(()));
        let envelope = json!({"id": id, "object": object, "created": now(), "model": model});
        Self { endpoint, envelope, streams_usage: completion.streams_usage, has_begun: false }
    }

    pub fn whole(&self, generated: &Generated) -> Value {
        let text = self.trimmed(&generated.text);
        let content = match self.endpoint {
            Endpoint::Chat => {
                ("message", json!({"role": "assistant", "content": text, "refusal": null}))
            }
            Endpoint::Text => ("text", json!(text)),
        };
        let mut answer = self.choice(content, Some(generated));
        answer["usage"] = usage(generated);
        answer
    }

    /// The data of the server-sent events that `event` makes.
    pub fn chunks(&mut self, event: Event) -> Vec<String> {
        let chunks = match event {
            Event::Piece { piece, .. } => {
                let text = self.trimmed(&piece.text);
                if text.is_empty() {
                    return Vec::new();
                }
                let chunk = self.chunk(text, None);
                self.has_begun = true;
                return vec![chunk.to_string()];
            }
            Event::Ended { outcome: Ok(generated), .. } if self.streams_usage => {
                vec![self.chunk("", Some(&generated)), self.usage_chunk(&generated)]
            }
            Event::Ended { outcome: Ok(generated), .. } => vec![self.chunk("", Some(&generated))],
            Event::Ended { outcome: Err(error), .. } => vec![error.body()],
            Event::Refused { .. } => Vec::new(),
        };
        chunks.iter().map(Value::to_string).chain(["[DONE]".into()]).collect()
    }

    fn usage_chunk(&self, generated: &Generated) -> Value {
        let mut chunk = self.envelope.clone();
        chunk["choices"] = json!([]);
        chunk["usage"] = usage(generated);
        chunk
    }

    /// SentencePiece starts a message with a space.
    fn trimmed<'a>(&self, text: &'a str) -> &'a str {
        if self.endpoint == Endpoint::Chat && !self.has_begun { text.trim_start() } else { text }
    }

    fn chunk(&self, text: &str, end: Option<&Generated>) -> Value {
        let content = match self.endpoint {
            Endpoint::Chat if !self.has_begun => {
                ("delta", json!({"role": "assistant", "content": text}))
            }
            Endpoint::Chat if text.is_empty() => ("delta", json!({})),
            Endpoint::Chat => ("delta", json!({"content": text})),
            Endpoint::Text => ("text", json!(text)),
        };
        self.choice(content, end)
    }

    fn choice(&self, (key, content): (&str, Value), end: Option<&Generated>) -> Value {
        let reason = end.map(|generated| match generated.stop_reason {
            StopReason::Length | StopReason::Context => "length",
            _ => "stop",
        });
        let mut answer = self.envelope.clone();
        answer["choices"] =
            json!([{"index": 0, key: content, "logprobs": null, "finish_reason": reason}]);
        answer
    }
}

fn usage(Generated { prompt_len, reused_len, tokens, .. }: &Generated) -> Value {
    json!({
        "prompt_tokens": prompt_len,
        "completion_tokens": tokens.len(),
        "total_tokens": prompt_len + tokens.len(),
        "prompt_tokens_details": {"cached_tokens": reused_len},
    })
}
