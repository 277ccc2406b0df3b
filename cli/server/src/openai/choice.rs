//! One of a response's choices. It gathers what has not been sent yet, so a whole answer is the sum
//! of the chunks that a stream would have had.

use std::mem::take;
use std::sync::Arc;

use aotload_engine::{Completion, Piece, StopReason};
use aotload_text::{AnswerReader, Part, Tokenizer};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::{Logprobs, Scored, characters_in};
use super::random_id;

/// What a choice knows of its prompt.
#[derive(Clone)]
pub enum Origin {
    Chat(Box<AnswerReader>),
    Text {
        prompt_chars: usize,
        /// What goes before the new text.
        echo: Arc<str>,
        /// The prompt's tokens with their offsets, if their logprobs are echoed.
        scored: Arc<[(u32, usize)]>,
    },
}

#[derive(Default)]
struct Unsent {
    text: String,
    reasoning: String,
    calls: Vec<CallPiece>,
    tokens: Vec<Scored>,
}

struct CallPiece {
    index: usize,
    /// In a call's first piece.
    name: Option<String>,
    arguments: String,
}

pub struct Choice {
    origin: Origin,
    unsent: Unsent,
    has_begun: bool,
    calls: usize,
    new_chars: usize,
    tokens: usize,
    /// The tokens up to the last that had reasoning.
    pub reasoning_tokens: usize,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Sent<'a> {
    index: usize,
    /// `message`, `delta` or `text`.
    #[serde(flatten)]
    content: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

impl Choice {
    pub fn new(origin: Origin) -> Self {
        let unsent = Unsent::default();
        Self {
            origin,
            unsent,
            has_begun: false,
            calls: 0,
            new_chars: 0,
            tokens: 0,
            reasoning_tokens: 0,
            finish_reason: None,
        }
    }

    /// There is a `tokenizer` if logprobs were asked for.
    pub fn push(&mut self, piece: Piece, tokenizer: Option<&Tokenizer>) {
        let Piece { token, text, logprob, .. } = piece;
        let mut offset = self.new_chars;
        self.tokens += 1;
        match &mut self.origin {
            Origin::Chat(reader) => {
                let parts = reader.push(token, &text);
                self.add(parts);
            }
            Origin::Text { prompt_chars, .. } => {
                self.unsent.text += &text;
                offset += *prompt_chars;
            }
        }
        let Some(tokenizer) = tokenizer else { return };
        if !tokenizer.is_special(token) {
            self.new_chars += characters_in(&tokenizer.bytes_of(token));
        }
        // A message lacks the token that ends it. Clients that score a text count on it.
        if !self.is_chat() || !tokenizer.end_tokens().contains(&token) {
            self.unsent.tokens.push(Scored { token, offset, logprob });
        }
    }

    pub fn end(&mut self, completion: Completion) {
        let mut has_whole_calls = false;
        match &mut self.origin {
            Origin::Chat(reader) => {
                let parts = reader.finish();
                has_whole_calls = reader.has_whole_calls();
                self.add(parts);
            }
            Origin::Text { scored, .. } => {
                let logprobs =
                    [None].into_iter().chain(completion.prompt_logprobs.into_iter().map(Some));
                let prompt = scored.iter().zip(logprobs);
                let prompt =
                    prompt.map(|(&(token, offset), logprob)| Scored { token, offset, logprob });
                self.unsent.tokens.splice(..0, prompt);
            }
        }
        self.finish_reason = Some(match completion.stop_reason {
            StopReason::Length | StopReason::Context => "length",
            _ if has_whole_calls => "tool_calls",
            _ => "stop",
        });
    }

    fn is_chat(&self) -> bool {
        matches!(self.origin, Origin::Chat(_))
    }

    fn add(&mut self, parts: Vec<Part>) {
        let Unsent { text, reasoning, calls, .. } = &mut self.unsent;
        for part in parts {
            match (part, calls.last_mut()) {
                (Part::Content(more), _) => *text += &more,
                (Part::Reasoning(more), _) => {
                    *reasoning += &more;
                    self.reasoning_tokens = self.tokens;
                }
                (Part::Call(name), _) => {
                    calls.push(CallPiece {
                        index: self.calls,
                        name: Some(name),
                        arguments: String::new(),
                    });
                    self.calls += 1;
                }
                (Part::Arguments(more), Some(call)) => call.arguments += &more,
                (Part::Arguments(arguments), None) => {
                    calls.push(CallPiece {
                        index: self.calls.saturating_sub(1),
                        name: None,
                        arguments,
                    });
                }
            }
        }
    }

    /// Whether a stream should get a chunk now. The prompt's logprobs come with the end, so a choice
    /// that starts with them waits for that.
    pub fn has_news(&self) -> bool {
        let Unsent { text, reasoning, calls, .. } = &self.unsent;
        let waits = matches!(&self.origin, Origin::Text { scored, .. } if !scored.is_empty());
        !waits && (!text.is_empty() || !reasoning.is_empty() || !calls.is_empty())
    }

    /// A chat's first chunk, which has only the role. OpenAI's SDK counts the logprobs in it twice.
    pub fn open<'a>(&mut self, index: usize) -> Option<Sent<'a>> {
        if self.has_begun || !self.is_chat() {
            return None;
        }
        let content = json!({"delta": self.message(Unsent::default(), true)});
        self.has_begun = true;
        Some(Sent { index, content, logprobs: None, finish_reason: None })
    }

    /// All that has not been sent.
    pub fn send<'a>(
        &mut self,
        index: usize,
        is_chunk: bool,
        tokenizer: Option<&'a Tokenizer>,
    ) -> Sent<'a> {
        let mut unsent = take(&mut self.unsent);
        let (tokens, is_chat) = (take(&mut unsent.tokens), self.is_chat());
        let content = match &mut self.origin {
            Origin::Text { echo, .. } => json!({"text": format!("{}{}", take(echo), unsent.text)}),
            Origin::Chat(_) if is_chunk => json!({"delta": self.message(unsent, true)}),
            Origin::Chat(_) => json!({"message": self.message(unsent, false)}),
        };
        self.has_begun = true;
        let logprobs = tokenizer.map(|tokenizer| Logprobs { tokens, tokenizer, is_chat });
        Sent { index, content, logprobs, finish_reason: self.finish_reason }
    }

    fn message(&self, Unsent { text, reasoning, calls, .. }: Unsent, is_chunk: bool) -> Value {
        let mut message = json!({});
        if !self.has_begun {
            message["role"] = "assistant".into();
            message["content"] = if self.calls > 0 { Value::Null } else { "".into() };
        }
        for (name, text) in [("content", text), ("reasoning_content", reasoning)] {
            if !text.is_empty() {
                message[name] = text.into();
            }
        }
        if !is_chunk {
            message["refusal"] = Value::Null;
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|it| it.into_json(is_chunk)).collect();
        }
        message
    }
}

impl CallPiece {
    fn into_json(self, is_chunk: bool) -> Value {
        let mut call = if is_chunk { json!({"index": self.index}) } else { json!({}) };
        if let Some(name) = self.name {
            (call["id"], call["type"]) = (random_id("call_").into(), "function".into());
            call["function"]["name"] = name.into();
        }
        call["function"]["arguments"] = self.arguments.into();
        call
    }
}
