//! Answers in OpenAI's shapes: whole, or as chunks.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use super::queue::Event;
use super::request::{Completion, Endpoint};
use super::{Server, now};
use crate::generation::{Generated, StopReason};

pub struct Answer {
    endpoint: Endpoint,
    /// The fields that every chunk has.
    envelope: Value,
    streams_usage: bool,
    has_begun: bool,
}

impl Answer {
    pub fn new(server: &Server, endpoint: Endpoint, completion: &Completion) -> Self {
        let (prefix, object) = match endpoint {
            Endpoint::Chat if completion.streams => ("chatcmpl", "chat.completion.chunk"),
            Endpoint::Chat => ("chatcmpl", "chat.completion"),
            Endpoint::Text => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(()));
        let envelope =
            json!({"id": id, "object": object, "created": now(), "model": server.model_name});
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
        let is_empty = |text: &String| self.trimmed(text).is_empty();
        let mut chunks = match &event {
            Event::Text(text) if is_empty(text) => return Vec::new(),
            Event::Text(text) => vec![self.chunk(self.trimmed(text), None)],
            Event::Ended(Ok(generated)) => vec![self.chunk("", Some(generated))],
            Event::Ended(Err(error)) => vec![error.body()],
        };
        self.has_begun = true;
        let Event::Ended(outcome) = event else {
            return chunks.iter().map(Value::to_string).collect();
        };
        if let Some(generated) = outcome.ok().filter(|_| self.streams_usage) {
            let mut last = self.envelope.clone();
            (last["choices"], last["usage"]) = (json!([]), usage(&generated));
            chunks.push(last);
        }
        chunks.iter().map(Value::to_string).chain(["[DONE]".into()]).collect()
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
