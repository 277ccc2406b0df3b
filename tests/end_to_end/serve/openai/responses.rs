//! The Responses API.

use super::*;

const RESPONSES: &str = "POST /v1/responses";
const TEMPLATE: &str = "<s>{{ tools | tojson if tools else '' }}{% for m in messages %}[{{ m.role }}]\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{{ m.tool_call_id }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}";

fn request(fields: Value) -> Value {
    with(scripted(json!({"messages": null, "input": "Hi"})), fields)
}

fn without_ids(items: &Value) -> Vec<Value> {
    let items = items.as_array().unwrap().iter();
    items.map(|it| with(it.clone(), json!({"id": null, "call_id": null}))).collect()
}

/// The whole response, which must be what the events of a stream build.
#[track_caller]
fn respond(server: &Server, body: Value) -> Value {
    let whole = answer(server, RESPONSES, &body);
    let (_, stream) =
        response(server.send(RESPONSES, "", &with(body, json!({"stream": true})).to_string()));
    let (mut items, mut text, mut last) = (Vec::new(), String::new(), Value::Null);
    for (number, event) in
        stream.split_terminator("\n\n").filter(|it| !it.starts_with(':')).enumerate()
    {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        last = serde_json::from_str(data).unwrap();
        assert_eq!((&last["type"], &last["sequence_number"]), (&json!(name), &json!(number)));
        assert!(number > 0 || name == "response.created");
        assert!(last.get("output_index").is_none_or(|it| *it == items.len()), "{last}");
        text += last["delta"].as_str().unwrap_or_default();
        if name == "response.output_item.done" {
            let item = last["item"].take();
            let own = item.get("arguments").unwrap_or(&item["content"][0]["text"]);
            assert_eq!(own, &std::mem::take(&mut text));
            items.push(item);
        }
    }
    assert_eq!(last["type"], format!("response.{}", whole["status"].as_str().unwrap()));
    assert_eq!(last["response"]["output"], json!(items));
    assert_eq!(without_ids(&whole["output"]), without_ids(&json!(items)));
    whole
}

#[test]
fn reasoning_text_and_calls_are_items_in_their_order() {
    let call = r#"<tool_call>{"name": "time", "arguments": {"zone": 1}}</tool_call>"#;
    let model = Model::new()
        .template(TEMPLATE)
        .script(&format!("<think>Hm</think>Wait.{call}{call}"))
        .serve();
    let found = respond(
        &model,
        request(json!({"tools": [{"type": "function", "name": "time"}], "store": true})),
    );
    let items = found["output"].as_array().unwrap();
    let kinds = Vec::from_iter(items.iter().map(|it| it["type"].as_str().unwrap()));
    assert_eq!(kinds, ["reasoning", "message", "function_call", "function_call"]);
    assert_eq!([0, 1].map(|at| &items[at]["content"][0]["text"]), ["Hm", "Wait."]);
    assert_eq!([&items[2]["name"], &items[2]["arguments"]], ["time", r#"{"zone": 1}"#]);
    assert_ne!(items[2]["call_id"], items[3]["call_id"]);
    assert_eq!((&found["status"], &found["store"]), (&json!("completed"), &json!(false)));
    assert_eq!(found["usage"]["output_tokens_details"]["reasoning_tokens"], 1);

    let cut = respond(
        &model,
        json!({"input": "Hi", "max_output_tokens": 3, "ignore_eos": true, "seed": 1}),
    );
    assert_eq!(
        [&cut["status"], &cut["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );
    assert_eq!(cut["usage"]["output_tokens"], 3);
}

#[test]
fn items_give_the_prompt_of_the_same_chat() {
    let model = Model::new().template(TEMPLATE).serve();
    let input = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "time", "arguments": "{}"},
        {"type": "function_call", "call_id": "b", "name": "time", "arguments": "{\"zone\": 1}"},
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
    ]);
    let call =
        |id, arguments| json!({"id": id, "function": {"name": "time", "arguments": arguments}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait.", "tool_calls": [call("a", "{}"), call("b", "{\"zone\": 1}")]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]);
    let schema = json!({"enum": ["left", "right", "up", "down"]});
    for seed in 0..4 {
        let text = json!({"format": {"type": "json_schema", "name": "way", "schema": schema}});
        let own = respond(
            &model,
            json!({"instructions": "Be brief.", "input": input, "text": text, "seed": seed, "reasoning": {"effort": "none"}}),
        );
        let chat = answer(
            &model,
            CHAT,
            &json!({"messages": messages, "json_schema": schema, "seed": seed, "reasoning_effort": "none"}),
        );
        assert_eq!(own["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
        assert_eq!(
            own["output"][0]["content"][0]["text"],
            chat["choices"][0]["message"]["content"]
        );
    }
}

#[test]
fn what_needs_storage_or_a_host_is_refused_by_name() {
    let model = Model::new().template(TEMPLATE).serve();
    let image = json!([{"role": "user", "content": [{"type": "input_image"}]}]);
    for (name, value, parameter, phrase) in [
        ("previous_response_id", json!("resp_1"), "previous_response_id", "nothing is stored"),
        ("tools", json!([{"type": "web_search"}]), "tools", "web_search"),
        ("tools", json!([7]), "tools", "not supported"),
        ("tool_choice", json!({"type": "file_search"}), "tool_choice", "file_search"),
        ("input", json!([{"id": "msg_1"}]), "input", "item_reference"),
        ("input", image, "input", "input_image"),
        ("input", json!([]), "input", "input must be"),
        ("input", json!("a".repeat(9999)), "input", "context"),
        ("background", json!(true), "background", "not supported"),
        ("text", json!("plain"), "text", "text:"),
        ("text", json!({"format": {"type": "json_schema"}}), "text.format", "schema"),
        ("max_output_tokens", json!(-5), "max_output_tokens", "max_output_tokens must be"),
    ] {
        for streams in [false, true] {
            let error = refusal(
                &model,
                RESPONSES,
                &with(request(json!({"stream": streams})), json!({name: value})),
            );
            assert!(
                error["param"] == parameter && error["message"].as_str().unwrap().contains(phrase),
                "{error}"
            );
        }
    }
}
