//! The fields of OpenAI's requests and responses.

use std::collections::BTreeSet;

use super::*;
use crate::command::{self, generate};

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
        (TEXT, json!({"prompt": ["a", 1]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": [768]}), 400, Some("prompt")),
        (TEXT, json!({"prompt": vec![1; 257], "stream": true}), 400, Some("prompt")),
        (TEXT, json!({"prompt": "a", "max_tokens": -2}), 400, Some("max_tokens")),
        (TEXT, json!({"prompt": "a", "temperature": "hot"}), 400, Some("temperature")),
        (TEXT, json!({"prompt": "a", "top_p": 1.5}), 400, Some("top_p")),
        (TEXT, json!({"prompt": "a", "logit_bias": {"768": 1}}), 400, Some("logit_bias")),
        (TEXT, json!({"prompt": "a", "logprobs": 21}), 400, Some("logprobs")),
        (TEXT, json!({"prompt": "a".repeat(9000)}), 413, None),
        (CHAT, json!({"messages": hello, "n": 0}), 400, Some("n")),
        (CHAT, json!({"messages": hello, "tools": [{}]}), 400, Some("tools")),
        (
            CHAT,
            json!({"messages": hello, "response_format": {"type": "xml"}}),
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
        ("POST /v1/images/generations", json!({}), 404, None),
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

#[test]
fn what_would_change_the_answer_and_cannot_be_honoured_is_refused_by_name() {
    let server = Server::of(&fixtures::path(PAGED), "");
    for (name, value) in [
        ("grammar", json!("root ::= \"a\"")),
        ("guided_grammar", json!("start: \"a\"")),
        ("structured_outputs", json!({"grammar": "start: \"a\""})),
        ("functions", json!([{"name": "f"}])),
        ("best_of", json!(3)),
        ("echo", json!(true)),
        ("bad_words", json!(["a"])),
        ("documents", json!([{"text": "a"}])),
        ("typical_p", json!(0.5)),
        ("mirostat", json!(2)),
        ("dry_multiplier", json!(0.8)),
        ("lora", json!([{"id": 0, "scale": 1}])),
        ("skip_special_tokens", json!(false)),
        ("reasoning_effort", json!("high")),
        ("tools", json!([tool("f", json!({}))])),
    ] {
        let error = refusal(&server, CHAT, &ask(json!({name: value})));
        assert_eq!(
            (&error["param"], &error["code"]),
            (&json!(name), &json!("unsupported_parameter"))
        );
    }
}

#[test]
fn what_asks_for_nothing_new_changes_nothing() {
    let server = Server::of(&fixtures::path(PAGED), "--max-new-tokens 5");
    let usual = chat(&server, ask(json!({"logprobs": true})));
    assert_eq!(usual["finish_reason"], "length");
    for neutral in [
        json!({"tools": [tool("f", json!({}))], "tool_choice": "none"}),
        json!({"tools": [], "tool_choice": "auto", "parallel_tool_calls": false}),
        json!({"reasoning_effort": "none"}),
        json!({"max_tokens": -1}),
        json!({"typical_p": 1.0, "mirostat": 0, "documents": [], "repeat_last_n": 64}),
        json!({"response_format": {"type": "text"}, "grammar": "", "stop_token_ids": null}),
        json!({"chat_template_kwargs": {"effort": "low", "budget": 3, "more": {"a": [null]}}}),
    ] {
        assert_eq!(chat(&server, with(ask(neutral), json!({"logprobs": true}))), usual);
    }
}

#[test]
fn llama_cpps_names_mean_the_same_and_an_unknown_field_is_logged_once() {
    let server = Server::of(&fixtures::path(PAGED), "");
    let text =
        |fields| chat(&server, with(ask(json!({"temperature": 0, "unheard\nof": 1})), fields));
    let penalized = text(json!({"max_tokens": 60, "repetition_penalty": 0.5}));
    assert_eq!(text(json!({"n_predict": 60, "repeat_penalty": 0.5})), penalized);
    assert_ne!(text(json!({"n_predict": 60})), penalized);
    let windowed = ask(json!({"repeat_penalty": 1.1, "repeat_last_n": 64}));
    assert_eq!(refusal(&server, CHAT, &windowed)["param"], "repeat_last_n");
    assert_eq!(server.log(), "note: a request has the field \"unheard\\nof\", which is ignored\n");
}

#[test]
fn only_requests_with_the_same_salt_share_cached_tokens() {
    for artifact in [PAGED, DEMO] {
        let server = Server::of(&fixtures::path(artifact), "--prefill-chunk 16");
        let is_cached = |fields| {
            let answer = answer(
                &server,
                TEXT,
                &with(json!({"prompt": vec![5; 40], "max_tokens": 1}), fields),
            );
            answer["usage"]["prompt_tokens_details"]["cached_tokens"] != 0
        };
        let salts = [json!(null), json!(null), json!("a"), json!("a"), json!("b")];
        assert_eq!(
            salts.map(|it| is_cached(json!({"cache_salt": it}))),
            [false, true, false, true, false]
        );
        assert!(!is_cached(json!({"cache_salt": "b", "cache_prompt": false})));
    }
}

#[test]
fn the_template_gets_refusals_arguments_and_the_message_to_continue() {
    let source = "<s>{{ documents[0].text if documents else '' }}{{ note }}{{ enable_thinking }}{% for m in messages %}[{{ m.content }}]{% endfor %}\
        {{ '>' if add_generation_prompt else '' }}";
    let model = Model::new().template(source).serve();
    let begun = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let refused = json!([{"role": "assistant", "content": null, "refusal": "No."}]);
    for (fields, prompt) in [
        (json!({"messages": refused}), "[No.]>"),
        (json!({"messages": begun, "add_generation_prompt": false}), "[a][b]"),
        (json!({"messages": begun, "continue_final_message": true}), "[a][b"),
        (json!({"chat_template_kwargs": {"note": [1, "x"]}}), "[1, 'x'][Hi]>"),
        (json!({"documents": [{"text": "Doc"}]}), "Doc[Hi]>"),
        (json!({"reasoning_effort": "none"}), "False[Hi]>"),
        (json!({"reasoning_effort": "low"}), "True[Hi]>"),
    ] {
        assert_prompt(&model, ask(fields), prompt);
    }
    let both = ask(json!({"continue_final_message": true, "add_generation_prompt": true}));
    assert_eq!(refusal(&model, CHAT, &both)["param"], "continue_final_message");
}

#[test]
fn stop_token_ids_end_an_answer_and_min_tokens_delays_that() {
    let server = Server::of(&fixtures::path(PAGED), "");
    let ending = |fields| {
        let body = json!({"prompt": "a", "max_tokens": 9, "seed": 1, "logit_bias": {"66": 100}});
        let answer = answer(&server, TEXT, &with(body, fields));
        (
            answer["choices"][0]["finish_reason"].clone(),
            answer["usage"]["completion_tokens"].clone(),
        )
    };
    assert_eq!(ending(json!({})), (json!("length"), json!(9)));
    assert_eq!(ending(json!({"stop_token_ids": [66]})), (json!("stop"), json!(1)));
    assert_eq!(ending(json!({"stop_token_ids": [66], "min_tokens": 4})), (json!("stop"), json!(5)));
}

#[test]
fn each_choice_is_what_its_prompt_and_seed_give_alone() {
    for artifact in [PAGED, DEMO] {
        let server = Server::of(&fixtures::path(artifact), "");
        let body = json!({"temperature": 2, "top_k": 0, "max_tokens": 6, "ignore_eos": true, "logprobs": 1});
        let all = with(body.clone(), json!({"prompt": ["Once", [0, 70, 80]], "n": 2, "seed": 5}));
        let all = both_ways(&server, TEXT, &all);
        let (mut prompt_tokens, mut texts) = (0, BTreeSet::new());
        for index in 0..4 {
            let prompt = &json!(["Once", [0, 70, 80]])[index / 2];
            let alone = with(body.clone(), json!({"prompt": prompt, "seed": 5 + index % 2}));
            let alone = answer(&server, TEXT, &alone);
            assert_eq!(
                all["choices"][index],
                with(alone["choices"][0].clone(), json!({"index": index}))
            );
            prompt_tokens += alone["usage"]["prompt_tokens"].as_u64().unwrap();
            texts.insert(alone["choices"][0]["text"].to_string());
        }
        assert_eq!(texts.len(), 4);
        assert_eq!(all["usage"]["prompt_tokens"], prompt_tokens / 2);
        assert_eq!(all["usage"]["completion_tokens"], 24);
    }
}

#[test]
fn an_echoed_prompt_has_the_logprobs_that_it_was_written_with() {
    for artifact in [PAGED, DEMO] {
        let server = Server::of(&fixtures::path(artifact), "");
        let complete = |body| both_ways(&server, TEXT, &body)["choices"][0].clone();
        let forced =
            json!({"prompt": "é a", "max_tokens": 1, "logit_bias": {"2": 100}, "logprobs": 2});
        let written = complete(forced)["logprobs"].take();
        let echoed =
            complete(json!({"prompt": "é a!", "max_tokens": 0, "echo": true, "logprobs": 2}));
        let found = &echoed["logprobs"];
        assert_eq!(echoed["text"], "é a!");
        assert_eq!(found["tokens"], json!(["<s>", "bytes:\\xc3", "bytes:\\xa9", " a", "!"]));
        assert_eq!(
            (&found["text_offset"], &written["text_offset"]),
            (&json!([0, 0, 1, 1, 3]), &json!([3]))
        );
        assert!(found["token_logprobs"][0].is_null() && found["top_logprobs"][0].is_null());
        let logprobs = [&found["token_logprobs"][4], &written["token_logprobs"][0]];
        let [read, forced] = logprobs.map(|it| it.as_f64().unwrap());
        // The bias does not count.
        assert!((read - forced).abs() < 0.05 && forced < -1.0, "{read} {forced}");
        assert_eq!(found["top_logprobs"][4].as_object().unwrap().len(), 3);
    }
}

#[test]
fn a_chats_logprobs_spell_its_content() {
    let server = Server::of(&fixtures::path(PAGED), "");
    let choice =
        chat(&server, ask(json!({"guided_choice": ["é 😀"], "logprobs": true, "top_logprobs": 3})));
    let tokens = choice["logprobs"]["content"].as_array().unwrap();
    let bytes = tokens.iter().flat_map(|it| it["bytes"].as_array().unwrap());
    assert_eq!(Value::from_iter(bytes.cloned()), json!("é 😀".as_bytes()));
    for token in tokens {
        let top = token["top_logprobs"].as_array().unwrap();
        let top = Vec::from_iter(top.iter().map(|it| it["logprob"].as_f64().unwrap()));
        assert!(top.len() == 3 && top.is_sorted_by(|a, b| a >= b), "{token}");
        assert!(token["logprob"].as_f64().unwrap() <= top[0]);
    }
}

#[test]
fn reasoning_is_kept_apart_from_the_content() {
    let template = "{{ messages[0].content }}{{ '<think>\n' if opens else '' }}";
    let model = Model::new().template(template).script("<think>\nHm.\n</think>\n\nYes.").serve();
    let message = &chat(&model, scripted(json!({})))["message"];
    assert_eq!(
        (&message["reasoning_content"], &message["content"]),
        (&json!("Hm."), &json!("Yes."))
    );

    let opened = json!({"chat_template_kwargs": {"opens": true}, "max_tokens": 2});
    let model = Model::new().template(template).script("Hm. ").serve();
    let message = &chat(&model, scripted(opened.clone()))["message"];
    assert_eq!((&message["reasoning_content"], &message["content"]), (&json!("Hm."), &json!("")));
    let off = with(ask(opened), json!({"reasoning_effort": "none"}));
    assert_eq!(refusal(&model, CHAT, &off)["param"], "reasoning_effort");
}
