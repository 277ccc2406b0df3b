//! OpenAI's API over plain HTTP. `tests/openai_clients` has the real clients.

mod embeddings;
mod endings;
mod fields;
mod formats;
mod limits;
mod neighbours;
mod responses;
mod tools;

use std::fs;
use std::ops::Deref;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::harness::{CHAT, Server, TEXT, chunks_in, response};
use crate::fixtures::{self, DEMO, DEMO_TOKENIZER, PAGED};

/// The tokenizer's last id.
const SCRIPT: u32 = 767;

/// Random weights, with a tokenizer that reads a byte at a time.
struct Model {
    tokenizer: Value,
    folder: TempDir,
}

/// With the folder that it reads.
struct Served(Server, #[expect(dead_code)] TempDir);

impl Deref for Served {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl Model {
    fn new() -> Self {
        let mut tokenizer: Value = serde_json::from_slice(&fixtures::read(DEMO_TOKENIZER)).unwrap();
        tokenizer["model"]["merges"] = json!([]);
        Self { tokenizer, folder: tempfile::tempdir().unwrap() }
    }

    fn spell(&mut self, token: u32, text: &str) {
        let vocabulary = self.tokenizer["model"]["vocab"].as_object_mut().unwrap();
        vocabulary.retain(|_, id| *id != token);
        vocabulary.insert(text.replace(' ', "Ġ").replace('\n', "Ċ"), token.into());
    }

    /// What it answers to a request that is [`scripted`].
    fn script(mut self, text: &str) -> Self {
        self.spell(SCRIPT, text);
        self
    }

    fn specials(mut self, specials: &[&str]) -> Self {
        (700..).zip(specials).for_each(|(token, text)| self.spell(token, text));
        let config = json!({"additional_special_tokens": specials}).to_string();
        fs::write(self.folder.path().join("tokenizer_config.json"), config).unwrap();
        self
    }

    fn template(self, source: &str) -> Self {
        fs::write(self.folder.path().join("chat_template.jinja"), source).unwrap();
        self
    }

    fn serve(self) -> Served {
        let file = self.folder.path().join("tokenizer.json");
        fs::write(&file, self.tokenizer.to_string()).unwrap();
        let flags = format!("--tokenizer-path {}", file.display());
        Served(Server::of(&fixtures::path(PAGED), &flags), self.folder)
    }
}

fn with(mut body: Value, fields: Value) -> Value {
    let Value::Object(fields) = fields else { panic!("{fields}") };
    body.as_object_mut().unwrap().extend(fields);
    body
}

fn ask(fields: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Hi"}], "seed": 1}), fields)
}

/// The script's token comes first, and the penalties then put the end before it.
fn scripted(fields: Value) -> Value {
    let biases = json!({SCRIPT.to_string(): 100, "1": 98});
    let steering = json!({"logit_bias": biases, "temperature": 0, "presence_penalty": 2, "frequency_penalty": 2});
    with(ask(steering), fields)
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

#[track_caller]
fn answer(server: &Server, route: &str, body: &Value) -> Value {
    let (status, answer) = server.post(route, body);
    assert_eq!(status, 200, "{answer}");
    answer
}

#[track_caller]
fn refusal(server: &Server, route: &str, body: &Value) -> Value {
    let (status, mut answer) = server.post(route, body);
    assert_eq!(status, 400, "{answer}");
    answer["error"].take()
}

fn chunks(server: &Server, route: &str, body: &Value) -> Vec<Value> {
    let streams = json!({"stream": true, "stream_options": {"include_usage": true}});
    let (_, events) = response(server.send(route, "", &with(body.clone(), streams).to_string()));
    chunks_in(&events)
}

/// As a client adds up deltas: strings and lists grow, and an `index` says where an item belongs.
fn add(sum: &mut Value, more: Value) {
    match (sum, more) {
        (sum @ Value::Null, Value::Array(more)) => {
            *sum = json!([]);
            add(sum, more.into());
        }
        (Value::String(sum), Value::String(more)) => *sum += &more,
        (sum, Value::Object(more)) => more.into_iter().for_each(|(key, it)| add(&mut sum[key], it)),
        (Value::Array(sum), Value::Array(more)) => {
            for item in more {
                let Some(index) = item["index"].as_u64().map(|it| it as usize) else {
                    sum.push(item);
                    continue;
                };
                sum.resize(sum.len().max(index + 1), Value::Null);
                add(&mut sum[index], item);
            }
        }
        (_, Value::Null) => {}
        (sum, more) => *sum = more,
    }
}

/// Without what differs between a whole answer and the sum of its chunks.
fn comparable(mut choice: Value) -> Value {
    let fields = choice.as_object_mut().unwrap();
    let Some(mut message) = fields.remove("message").or_else(|| fields.remove("delta")) else {
        return choice;
    };
    message.as_object_mut().unwrap().retain(|_, it| !it.is_null() && it != "");
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        call.as_object_mut().unwrap().retain(|key, _| key != "id" && key != "index");
    }
    with(choice, json!({"message": message}))
}

/// The whole answer, which must be what a stream adds up to.
#[track_caller]
fn both_ways(server: &Server, route: &str, body: &Value) -> Value {
    let (whole, mut sum) = (answer(server, route, body), Value::Null);
    chunks(server, route, body).into_iter().for_each(|chunk| add(&mut sum, chunk));
    let [sent, streamed] = [&whole, &sum].map(|it| {
        let choices = it["choices"].as_array().unwrap().iter().cloned().map(comparable);
        (Vec::from_iter(choices), &it["usage"]["total_tokens"])
    });
    assert_eq!(sent, streamed);
    whole
}

#[track_caller]
fn chat(server: &Server, body: Value) -> Value {
    both_ways(server, CHAT, &body)["choices"][0].take()
}

/// The template must start with `<s>`, as a completion's prompt does. Two prompts are the same if
/// the model makes the same of them to the last digit.
#[track_caller]
fn assert_prompt(server: &Server, body: Value, prompt: &str) {
    let next = json!({"max_tokens": 1, "logit_bias": {"2": 100}, "logprobs": true});
    let chat = answer(server, CHAT, &with(body, next.clone()));
    let text = answer(server, TEXT, &with(json!({"prompt": prompt}), next));
    assert_eq!(chat["usage"]["prompt_tokens"], text["usage"]["prompt_tokens"], "{prompt}");
    let [chat, text] = [&chat, &text].map(|it| &it["choices"][0]["logprobs"]);
    assert_eq!(chat["content"][0]["logprob"], text["token_logprobs"][0], "{prompt}");
}
