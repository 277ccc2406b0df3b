//! The fields of OpenAI's requests and responses.

use serde_json::json;

use super::harness::*;
use crate::command::{self, generate};
use crate::fixtures::{self, *};

#[test]
fn a_completion_is_what_generate_gives() {
    let expected = command::json(&mut generate(&fixtures::path(DEMO), "--prompt Once --seed 7"));
    let server = Server::of(&fixtures::path(DEMO), "");
    let (status, answer) = server.post(
        TEXT,
        &json!({"prompt": "Once", "seed": 7, "max_tokens": 200, "unheard_of": 1, "n": 1}),
    );
    assert_eq!((status, &answer["choices"][0]["text"]), (200, &expected["text"]));
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["usage"]["completion_tokens"], command::tokens(&expected).len());
    assert_eq!(answer["usage"]["prompt_tokens"], expected["prompt_tokens"]);
    assert_eq!(
        server.metric(r#"weight_bytes{place="mapped"}"#),
        expected["load"]["weight_bytes"].as_f64().unwrap()
    );
}

#[test]
fn bad_requests_get_errors_in_openais_shape() {
    let server = Server::of(&fixtures::path(DEMO), "--max-body-size 8KiB");
    let hello = json!([{"role": "user", "content": "a"}]);
    for (route, body, status, parameter) in [
        (TEXT, json!([]), 400, None),
        (TEXT, json!({}), 400, Some("prompt")),
        (TEXT, json!({"prompt": ["a", "b"]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": [768]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": vec![1; 257], "stream": true}), 400, Some("prompt")),
        (TEXT, json!({"prompt": "a", "max_tokens": -1}), 400, Some("max_tokens")),
        (TEXT, json!({"prompt": "a", "temperature": "hot"}), 400, Some("temperature")),
        (TEXT, json!({"prompt": "a", "top_p": 1.5}), 400, Some("top_p")),
        (TEXT, json!({"prompt": "a", "logit_bias": {"768": 1}}), 400, Some("logit_bias")),
        (TEXT, json!({"prompt": "a", "logprobs": 0}), 400, Some("logprobs")),
        (TEXT, json!({"prompt": "a".repeat(9000)}), 413, None),
        (CHAT, json!({"messages": hello, "n": 2}), 400, Some("n")),
        (CHAT, json!({"messages": hello, "tools": [{}]}), 400, Some("tools")),
        (
            CHAT,
            json!({"messages": hello, "response_format": {"type": "json_object"}}),
            400,
            Some("response_format"),
        ),
        (CHAT, json!({"messages": []}), 400, Some("messages")),
        (CHAT, json!({"messages": [{"role": "</s>", "content": "a"}]}), 400, Some("messages")),
        (
            CHAT,
            json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
            400,
            Some("messages"),
        ),
        ("POST /v1/embeddings", json!({}), 404, None),
        ("POST /health", json!({}), 405, None),
    ] {
        let (found, answer) = server.post(route, &body);
        assert_eq!((found, answer["error"]["param"].as_str()), (status, parameter), "{answer}");
        assert!(answer["error"]["message"].is_string() && answer["error"]["type"].is_string());
    }
    assert_eq!(server.post(CHAT, &json!({"messages": hello})).0, 200);
}

#[test]
fn bad_tokens_have_their_codes_and_name_the_model_without_its_path() {
    let server = Server::of(&fixtures::path(DEMO), "");
    for (prompt, code, message) in [
        (
            vec![1; 257],
            "context_length_exceeded",
            "the prompt has 257 tokens, and the context of stories holds 256",
        ),
        (vec![768], "invalid_value", "token 768 is out of range: stories has a vocabulary of 768"),
    ] {
        let error = &server.post(TEXT, &json!({"prompt": prompt})).1["error"];
        assert_eq!((&error["code"], &error["message"]), (&json!(code), &json!(message)));
    }
}
