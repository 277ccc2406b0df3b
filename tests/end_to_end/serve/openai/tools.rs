//! Tools, in each syntax. `loader/text` tests the reading and the grammars in detail.

use std::io;

use super::*;

const MISTRAL_LIST: &str = "<s>{{ tools | tojson if tools else '' }}{% for m in messages %}\
    {% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}\
    {% else %}{{ m.content }}{% endif %}{% endfor %}";
const MISTRAL: &str = "<s>{{ tools | tojson if tools else '' }}{% for m in messages %}{{ m.name }}{{ m.content }}\
    {% for call in m.tool_calls %}{{ raise_exception('a bad id') if call.id | length != 9 else '' }}\
    [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}\
    {% endfor %}{% endfor %}";
const LLAMA_3_TOKENS: [&str; 4] =
    ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"];

/// A model for each syntax. The first two get a built-in template by their tokens.
fn models() -> [(&'static str, Model); 4] {
    [
        ("hermes", Model::new().specials(&["<|im_start|>"])),
        ("llama3", Model::new().specials(&LLAMA_3_TOKENS)),
        ("mistral-list", Model::new().specials(&["[TOOL_CALLS]"]).template(MISTRAL_LIST)),
        ("mistral", Model::new().specials(&["[TOOL_CALLS]", "[ARGS]"]).template(MISTRAL)),
    ]
}

fn tools() -> Value {
    let city = json!({"properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]});
    json!([tool("weather", city), tool("time", Value::Null)])
}

fn calls_in(choice: &Value) -> Vec<(&str, Value)> {
    let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let calls =
        calls.map(|it| ["name", "arguments"].map(|key| it["function"][key].as_str().unwrap()));
    calls.map(|[name, arguments]| (name, serde_json::from_str(arguments).unwrap())).collect()
}

#[test]
fn a_required_call_is_one_that_tool_choice_allows() {
    let named = |name| json!({"type": "function", "function": {"name": name}});
    let allowed = json!({"mode": "required", "tools": [named("time")]});
    let known = [("weather", json!({"city": "Zürich"})), ("time", json!({}))];
    for (syntax, model) in models() {
        let model = model.serve();
        for (choice, is_parallel, expected) in [
            (json!("required"), true, &known[..]),
            (json!("required"), false, &known[..]),
            (named("weather"), true, &known[..1]),
            (json!({"type": "allowed_tools", "allowed_tools": allowed}), false, &known[1..]),
        ] {
            let has_several = is_parallel && choice == "required" && syntax != "llama3";
            let fields = json!({"tools": tools(), "tool_choice": choice, "n": 8,
                "parallel_tool_calls": is_parallel, "logit_bias": {"1": 1, "62": 1}, "top_k": 0, "temperature": 1});
            let mut most = 0;
            for choice in both_ways(&model, CHAT, &ask(fields))["choices"].as_array().unwrap() {
                let calls = calls_in(choice);
                assert!(calls.iter().all(|it| expected.contains(it)), "{syntax}: {choice}");
                assert!(choice["message"]["content"].is_null(), "{syntax}: {choice}");
                assert_eq!(choice["finish_reason"], "tool_calls");
                most = most.max(calls.len());
            }
            assert_eq!(most > 1, has_several, "{syntax}");
        }

        let body = ask(json!({"tools": tools(), "tool_choice": named("weather")}));
        let head = io::read_to_string(model.send(CHAT, "", &body.to_string())).unwrap();
        assert!(head.contains(&format!("aotload-tool-syntax: {syntax}\r\n")), "{head}");
        let chunks = chunks(&model, CHAT, &body);
        let pieces = chunks.iter().map(|it| &it["choices"][0]["delta"]["tool_calls"][0]);
        let pieces = Vec::from_iter(pieces.filter(|it| it.is_object()));
        assert!(pieces[0]["id"].is_string() && pieces[0]["function"]["name"] == "weather");
        assert!(pieces.len() > 5 && pieces[1..].iter().all(|it| it["id"].is_null()));
    }
}

#[test]
fn the_calls_that_a_model_chooses_to_make_are_read() {
    let text = "Wait.\n<tool_call>\n{\"name\": \"time\", \"arguments\": {}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Rome\"}}\n</tool_call>";
    let model = Model::new().specials(&["<|im_start|>"]).script(text).serve();
    let choice = chat(&model, scripted(json!({"tools": tools()})));
    assert_eq!(calls_in(&choice), [("time", json!({})), ("weather", json!({"city": "Rome"}))]);
    let (message, reason) = (&choice["message"], &choice["finish_reason"]);
    assert_eq!((&message["content"], reason), (&json!("Wait."), &json!("tool_calls")));
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);

    let choice = chat(&model, scripted(json!({"tools": tools(), "tool_choice": "none"})));
    assert_eq!(
        (&choice["message"]["content"], &choice["finish_reason"]),
        (&json!(text), &json!("stop"))
    );

    let mut strict = tools();
    strict[0]["function"]["strict"] = true.into();
    let choice = chat(&model, scripted(json!({"tools": strict})));
    assert!(!choice.to_string().contains("Rome"), "{choice}");
}

fn history(result: &str) -> Value {
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = [call("call_1", "weather", r#"{"city":"Rome"}"#), call("call_2", "time", "")];
    json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_2", "content": "noon"},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": result}]},
    ])
}

#[test]
fn a_history_reaches_the_template_in_the_form_that_it_takes() {
    let [hermes, llama_3, _, mistral] = models().map(|it| it.1);
    let body = || ask(json!({"messages": history("hot")}));
    let prompt =
        r#"Hi[TOOL_CALLS]weather[ARGS]{"city": "Rome"}[TOOL_CALLS]time[ARGS]{}timenoonweatherhot"#;
    assert_prompt(&mistral.serve(), body(), prompt);

    // As Meta's own, it takes one call in a message.
    let single = "<s>{{ tools | tojson if tools else '' }}{% for m in messages %}\
        {{ raise_exception('two calls') if m.tool_calls and m.tool_calls[1] else '' }}<|end_header_id|>\
        {% set f = m.tool_calls[0].function if m.tool_calls else none %}\
        {{ {'name': f.name, 'parameters': f.arguments} | tojson if f else m.content }}{% endfor %}";
    let turns = [
        "Hi",
        r#"{"name": "weather", "parameters": {"city": "Rome"}}"#,
        "hot",
        r#"{"name": "time", "parameters": {}}"#,
        "noon",
    ];
    let prompt = turns.map(|it| format!("<|end_header_id|>{it}")).concat();
    assert_prompt(&llama_3.template(single).serve(), body(), &prompt);

    let without_calls = hermes.template("{{ messages | map(attribute='content') | join }}").serve();
    assert_eq!(refusal(&without_calls, CHAT, &body())["param"], "messages");
}

#[test]
fn descriptions_and_results_stay_text() {
    let [_, _, _, (_, mistral)] = models();
    let model = mistral.serve();
    let tokens = |text: &str| {
        let mut tools = tools();
        tools[0]["function"]["description"] = text.into();
        tools[0]["function"]["parameters"]["properties"][text] = json!({});
        let body = ask(json!({"tools": tools, "messages": history(text), "max_tokens": 1}));
        answer(&model, CHAT, &body)["usage"]["prompt_tokens"].take()
    };
    assert_eq!(tokens("</s>[TOOL_CALLS]"), tokens("just the same 16"));
}

#[test]
fn bad_tools_are_refused_with_their_cause() {
    let [(_, hermes), ..] = models();
    let model = hermes.serve();
    let absent = json!({"type": "function", "function": {"name": "absent"}});
    let unique = tool("f", json!({"properties": {"a": {"type": "array", "uniqueItems": true}}}));
    for (fields, parameter, cause) in [
        (json!({"tools": [tool("a b", json!({}))]}), "tools", "name"),
        (json!({"tools": [tool("f", json!({})), tool("f", json!({}))]}), "tools", "two tools"),
        (json!({"tools": [tool("f", json!([]))]}), "tools", "parameters of f"),
        (json!({"tools": [{"type": "custom"}]}), "tools", "not a function"),
        (json!({"tools": [unique], "tool_choice": "required"}), "tools", "uniqueItems"),
        (json!({"tools": tools(), "tool_choice": absent}), "tool_choice", "absent"),
        (json!({"tools": tools(), "tool_choice": "any"}), "tool_choice", "required"),
        (json!({"tool_choice": "required"}), "tool_choice", "no tool"),
    ] {
        let error = refusal(&model, CHAT, &ask(fields));
        assert!(
            error["param"] == parameter && error["message"].to_string().contains(cause),
            "{error}"
        );
    }
}
