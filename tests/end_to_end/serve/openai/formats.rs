//! `response_format`, and other servers' names for it.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpListener;

use super::*;

pub fn schema_format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}})
}

#[test]
fn each_sample_fits_the_schema_under_each_of_its_names() {
    let number = json!({"type": "integer", "minimum": 3, "maximum": 900});
    let schema = json!({"type": "object", "properties": {"n": number, "unit": {"enum": ["°C", "K"]}},
        "required": ["n", "unit"], "additionalProperties": false});
    for artifact in [PAGED, DEMO] {
        let server = Server::of(&fixtures::path(artifact), "");
        for format in [
            schema_format(schema.clone()),
            json!({"response_format": {"type": "json_object", "schema": schema}}),
            json!({"json_schema": schema}),
            json!({"guided_json": schema.to_string()}),
            json!({"structured_outputs": {"json": schema, "regex": null}}),
        ] {
            let body = with(ask(format), json!({"n": 4, "temperature": 2, "top_k": 0}));
            let mut numbers = BTreeSet::new();
            for choice in both_ways(&server, CHAT, &body)["choices"].as_array().unwrap() {
                let content = choice["message"]["content"].as_str().unwrap();
                let found: Value = serde_json::from_str(content).expect(content);
                numbers.insert(found["n"].as_u64().filter(|it| (3..=900).contains(it)).unwrap());
                assert!(found["unit"] == "°C" || found["unit"] == "K", "{found}");
                assert_eq!(choice["finish_reason"], "stop");
            }
            assert!(numbers.len() > 1);
        }
    }
}

#[test]
fn a_completion_keeps_to_an_object_a_choice_or_a_pattern() {
    let server = Server::of(&fixtures::path(PAGED), "");
    let complete = |format| {
        let body = with(json!({"prompt": "a", "seed": 1, "max_tokens": 60}), format);
        answer(&server, TEXT, &body)["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let closes = json!({"response_format": {"type": "json_object"}, "logit_bias": {"94": 100}});
    assert_eq!(complete(closes), "{}");
    assert!([" yes", "no way"].contains(&&*complete(json!({"guided_choice": [" yes", "no way"]}))));
    let code = complete(json!({"guided_regex": "[0-9]{4}"}));
    assert!(code.len() == 4 && code.parse::<u32>().is_ok(), "{code}");
}

#[test]
fn a_format_that_cannot_be_kept_is_refused_with_its_cause() {
    let server = Server::of(&fixtures::path(PAGED), "");
    let own = TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = json!({"$ref": format!("http://{}/schema.json", own.local_addr().unwrap())});
    for (fields, parameter, cause) in [
        (
            schema_format(json!({"type": "array", "uniqueItems": true})),
            "response_format",
            "uniqueItems",
        ),
        (schema_format(remote), "response_format", "schema.json"),
        (schema_format(Value::Null), "response_format", "json_schema.schema"),
        (json!({"guided_json": "{"}), "guided_json", "EOF"),
        (json!({"guided_regex": "("}), "guided_regex", "unclosed"),
        (json!({"guided_choice": []}), "guided_choice", "list of strings"),
        (json!({"guided_choice": ["a"], "json_schema": {}}), "guided_choice", "json_schema"),
        (json!({"guided_choice": ["a"], "min_tokens": 3}), "min_tokens", "constrained"),
    ] {
        let error = refusal(&server, CHAT, &ask(fields));
        assert!(
            error["param"] == parameter && error["message"].to_string().contains(cause),
            "{error}"
        );
    }
    own.set_nonblocking(true).unwrap();
    assert_eq!(own.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
