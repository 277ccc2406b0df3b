//! Embeddings from a stored package. `tests/openai_clients` has real models.

use std::thread;

use super::*;
use crate::command::{aotload, assert_refused};

const EMBEDDINGS: &str = "POST /v1/embeddings";

#[track_caller]
fn assert_close(found: &Value, expected: &Value) {
    let [found, expected] =
        [found, expected].map(|it| serde_json::from_value::<Vec<f32>>(it.clone()).unwrap());
    assert!(
        found.len() == expected.len()
            && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{found:?}"
    );
}

#[test]
fn each_text_gets_the_librarys_values_whatever_shares_its_batch() {
    let (artifact, answers) = fixtures::stored("format-2-embed");
    let server = Server::of(&artifact, "");
    let ask = |client: usize| {
        let places = Vec::from_iter((0..1 + 20 * client).map(|at| (at * at + client) % 4));
        let input = Value::from_iter(places.iter().map(|&at| answers["input"][at].clone()));
        let found = answer(&server, EMBEDDINGS, &json!({"input": input, "truncate": true}));
        for (index, &at) in places.iter().enumerate() {
            assert_close(&found["data"][index]["embedding"], &answers["embeddings"][at]);
        }
    };
    thread::scope(|scope| (0..6).for_each(|client| drop(scope.spawn(move || ask(client)))));
    let error = refusal(&server, EMBEDDINGS, &json!({"input": answers["input"]}));
    assert!(error["code"] == "context_length_exceeded" && error.to_string().contains("input[3]"));
    assert!(server.get("/v1/models").1.contains(r#""max_model_len":32"#));
    assert_refused(&mut aotload("generate", &artifact, "--prompt-ids 1"), &["embeds texts"]);
}
