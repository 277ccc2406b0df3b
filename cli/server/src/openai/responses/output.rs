//! Makes a response's items, and the events that tell of them, from the chunks of a chat.

use std::mem::take;
use std::sync::Arc;

use axum::body::Body;
use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::claim::Claim;
use crate::error::ApiError;
use crate::now;
use crate::openai::random_id;

/// An item as a tree of values, without its text.
const ITEM_BYTES: usize = 2 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call,
}

impl Kind {
    /// What its events are called, and their field for the whole text.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Reasoning => ["reasoning_text", "text"],
            Self::Message => ["output_text", "text"],
            Self::Call => ["function_call_arguments", "arguments"],
        }
    }

    /// The only part of an item's content.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(
                json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
            ),
            Self::Call => None,
        }
    }
}

/// The item that is being written.
struct Open {
    kind: Kind,
    item: Value,
    text: String,
}

pub struct Output {
    response: Value,
    items: Vec<Value>,
    open: Option<Open>,
    streams: bool,
    /// Those that have not been sent, with what they have claimed.
    events: (Vec<Event>, usize),
    event_count: usize,
    claim: Arc<Claim>,
}

impl Output {
    /// `echo` is what it repeats of the request.
    pub fn new(echo: Value, streams: bool, claim: Arc<Claim>) -> Self {
        let own = json!({"id": random_id("resp_"), "object": "response", "created_at": now(), "status": "in_progress",
            "error": null, "incomplete_details": null, "output": [], "store": false});
        let (response, events) = (merged(own, echo), Default::default());
        Self { response, items: Vec::new(), open: None, streams, events, event_count: 0, claim }
    }

    /// The events of the last call are sent by now.
    pub fn take(&mut self, chunks: &[String]) -> Result<Vec<Event>, ApiError> {
        self.claim.shrink(take(&mut self.events.1));
        for chunk in chunks {
            self.add(&serde_json::from_str(chunk).map_err(|_| ApiError::panicked())?)?;
        }
        Ok(take(&mut self.events.0))
    }

    fn add(&mut self, chunk: &Value) -> Result<(), ApiError> {
        if self.response["model"].is_null() {
            self.response["model"] = chunk["model"].clone();
            self.emit_response("created")?;
            self.emit_response("in_progress")?;
        }
        let choice = &chunk["choices"][0];
        for (kind, field) in [(Kind::Reasoning, "reasoning_content"), (Kind::Message, "content")] {
            if let Some(text) = choice["delta"][field].as_str().filter(|it| !it.is_empty()) {
                if self.open.as_ref().is_none_or(|it| it.kind != kind) {
                    self.begin(kind, &Value::Null)?;
                }
                self.write(text)?;
            }
        }
        for call in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
            if !call["id"].is_null() {
                self.begin(Kind::Call, call)?;
            }
            self.write(call["function"]["arguments"].as_str().unwrap_or_default())?;
        }
        if let Some(reason) = choice["finish_reason"].as_str() {
            if self.open.is_none() {
                self.begin(Kind::Message, &Value::Null)?;
            }
            let status = if reason == "length" { "incomplete" } else { "completed" };
            let is_cut_call =
                reason == "stop" && self.open.as_ref().is_some_and(|it| it.kind == Kind::Call);
            self.end(if is_cut_call { "incomplete" } else { status })?;
            self.response["status"] = status.into();
            if reason == "length" {
                self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
            }
        }
        if let Some(usage) = chunk.get("usage") {
            let cached = &usage["prompt_tokens_details"]["cached_tokens"];
            self.response["usage"] = json!({
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            });
            self.response["output"] = take(&mut self.items).into();
            self.emit_response(if self.response["status"] == "completed" {
                "completed"
            } else {
                "incomplete"
            })?;
        }
        Ok(())
    }

    fn begin(&mut self, kind: Kind, call: &Value) -> Result<(), ApiError> {
        self.end("completed")?;
        self.claim.grow(ITEM_BYTES)?;
        let mut item = match kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": random_id("rs_"), "summary": [], "content": []})
            }
            Kind::Message => {
                json!({"type": "message", "id": random_id("msg_"), "role": "assistant", "content": []})
            }
            Kind::Call => {
                json!({"type": "function_call", "id": random_id("fc_"), "call_id": call["id"],
                "name": call["function"]["name"], "arguments": ""})
            }
        };
        item["status"] = "in_progress".into();
        self.emit("output_item.added", json!({"output_index": self.items.len(), "item": item}))?;
        let open = Open { kind, item, text: String::new() };
        if let Some(part) = kind.part("") {
            self.emit_within(&open, "content_part.added", json!({"part": part}))?;
        }
        self.open = Some(open);
        Ok(())
    }

    fn write(&mut self, text: &str) -> Result<(), ApiError> {
        let Some(mut open) = self.open.take_if(|_| !text.is_empty()) else { return Ok(()) };
        open.text += text;
        self.emit_within(
            &open,
            &format!("{}.delta", open.kind.names()[0]),
            json!({"delta": text}),
        )?;
        self.open = Some(open);
        Ok(())
    }

    fn end(&mut self, status: &str) -> Result<(), ApiError> {
        let Some(mut open) = self.open.take() else { return Ok(()) };
        let [events, field] = open.kind.names();
        let mut whole = json!({field: open.text});
        open.item.get("name").inspect(|&name| whole["name"] = name.clone());
        self.emit_within(&open, &format!("{events}.done"), whole)?;
        match open.kind.part(&open.text) {
            Some(part) => {
                self.emit_within(&open, "content_part.done", json!({"part": part}))?;
                open.item["content"] = json!([part]);
            }
            None => open.item[field] = open.text.into(),
        }
        open.item["status"] = status.into();
        self.emit(
            "output_item.done",
            json!({"output_index": self.items.len(), "item": open.item}),
        )?;
        self.items.push(open.item);
        Ok(())
    }

    fn emit_within(&mut self, open: &Open, name: &str, fields: Value) -> Result<(), ApiError> {
        let mut place = json!({"item_id": open.item["id"], "output_index": self.items.len()});
        if open.kind != Kind::Call {
            place["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            place["logprobs"] = json!([]);
        }
        self.emit(name, merged(place, fields))
    }

    fn emit_response(&mut self, name: &str) -> Result<(), ApiError> {
        if self.streams { self.emit(name, json!({"response": self.response})) } else { Ok(()) }
    }

    fn emit(&mut self, name: &str, fields: Value) -> Result<(), ApiError> {
        if self.streams {
            let name = format!("response.{name}");
            let text = self.claim.write_json(&merged(
                json!({"type": name, "sequence_number": self.event_count}),
                fields,
            ))?;
            self.events.0.push(Event::default().event(name).data(String::from_utf8_lossy(&text)));
            self.events.1 += text.len();
            self.event_count += 1;
        }
        Ok(())
    }

    /// The last events, or the error itself if nothing has been sent.
    pub fn fail(mut self, error: ApiError) -> Result<Vec<Event>, ApiError> {
        if self.event_count == self.events.0.len() {
            return Err(error);
        }
        self.events.0.push(error_event(&error, self.event_count));
        self.event_count += 1;
        (self.response["status"], self.response["output"]) =
            ("failed".into(), take(&mut self.items).into());
        self.response["error"] = json!({"code": "server_error", "message": error.to_string()});
        // If there is no memory for that, the error alone must do.
        drop(self.emit_response("failed"));
        Ok(self.events.0)
    }

    pub fn whole(self) -> Result<Body, ApiError> {
        let text = self.claim.write_json(&self.response)?;
        Ok(self.claim.send(text))
    }
}

/// OpenAI's SDK raises only for an event that has an `error` too.
pub fn error_event(error: &ApiError, number: usize) -> Event {
    let body = error.body();
    let fields = merged(body["error"].clone(), json!({"type": "error", "sequence_number": number}));
    Event::default().event("error").data(merged(fields, body).to_string())
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}
