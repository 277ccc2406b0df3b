//! Schemas and tool lists far above the usual size, and past the limits, under a memory cap.

use super::formats::schema_format;
use super::*;

/// Of writable memory that the server may add to what it has at its start.
const CAP: u64 = 512 << 20;

/// Its template shows only the first tool, so that any number fits the context.
fn capped_model() -> Served {
    let template = "<s>{{ tools[0].function.description if tools else '' }}{% for m in messages %}\
        {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>\
        {% endfor %}{% endfor %}";
    let model = Model::new().template(template).serve();
    answer(&model, CHAT, &ask(json!({"max_tokens": 1})));
    model.cap_memory(CAP);
    model
}

fn object(properties: usize) -> Value {
    let names = Vec::from_iter((0..properties).map(|at| format!("field_{at}")));
    let fields = Value::from_iter(names.iter().map(|name| (name, json!({"type": "boolean"}))));
    json!({"type": "object", "properties": fields, "required": names, "additionalProperties": false})
}

fn required(tools: usize, properties: usize) -> Value {
    let tools = Value::from_iter((0..tools).map(|at| tool(&format!("f{at}"), object(properties))));
    json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false})
}

/// Each definition names the next one `width` times.
fn chain(depth: usize, width: usize, keyword: &str) -> Value {
    let next = |at| json!({"$ref": format!("#/$defs/{at}")});
    let links = (0..depth).map(|at| (at.to_string(), json!({keyword: vec![next(at + 1); width]})));
    let all = links.chain([(depth.to_string(), json!({"type": "boolean"}))]);
    with(next(0), json!({"$defs": Value::from_iter(all)}))
}

/// The most nesting that the limit on references allows.
fn deep_chain(definitions: usize, depth: usize) -> Value {
    let next = |at| json!({"$ref": format!("#/$defs/{at}")});
    let nested = |at| (0..depth).fold(next(at), |it, _| json!({"type": "array", "items": it}));
    let links = (0..definitions).map(|at| (at.to_string(), nested((at + 1) % definitions)));
    with(next(0), json!({"$defs": Value::from_iter(links)}))
}

fn optional(properties: usize) -> Value {
    with(object(properties), json!({"required": []}))
}

#[test]
fn large_schemas_and_tool_lists_are_kept_to() {
    let model = capped_model();
    for (tools, properties) in [(200, 5), (1024, 5)] {
        let choice = &answer(&model, CHAT, &ask(required(tools, properties)))["choices"][0];
        let arguments = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str();
        let arguments: Value = serde_json::from_str(arguments.unwrap()).unwrap();
        assert_eq!(arguments.as_object().unwrap().len(), properties);
    }
    let words = Value::from_iter((0..5000).map(|at| format!("word {at}")));
    for (schema, start) in
        [(optional(1024), "{"), (object(5000), "{\"field_0\":"), (json!({"enum": words}), "\"word")]
    {
        let body = with(ask(schema_format(schema)), json!({"max_tokens": 80}));
        let content = answer(&model, CHAT, &body)["choices"][0]["message"]["content"].take();
        assert!(String::from_iter(content.as_str().unwrap().split_whitespace()).starts_with(start));
    }
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let model = capped_model();
    let lists = (0..5000).map(|at| (at.to_string(), json!({"type": "array", "maxItems": at})));
    let lists = with(object(0), json!({"properties": Value::from_iter(lists)}));
    let names = Value::from_iter((0..5000).map(|at| at.to_string()));
    let lists = with(lists, json!({"required": names}));
    let scored = json!({"prompt": vec![2; 1000], "echo": true, "logprobs": 20, "n": 128});
    for (route, body, parameter, cause) in [
        (CHAT, ask(required(1025, 1)), "tools", "1024"),
        (CHAT, ask(required(1024, 20)), "tools", "524288"),
        (CHAT, ask(schema_format(object(20_000))), "response_format", "524288"),
        (CHAT, ask(json!({"guided_choice": vec!["word"; 100_000]})), "guided_choice", "524288"),
        (CHAT, ask(schema_format(optional(1025))), "response_format", "1025 optional"),
        (CHAT, ask(schema_format(chain(10_000, 1, "anyOf"))), "response_format", "8192"),
        (CHAT, ask(json!({"json_schema": {"multipleOf": 999_999_937}})), "json_schema", "8 digits"),
        (CHAT, ask(schema_format(lists)), "response_format", "256 MiB"),
        (CHAT, ask(json!({"guided_regex": r"\w".repeat(170_000)})), "guided_regex", "256 MiB"),
        (
            CHAT,
            ask(json!({"json_schema": {"pattern": r"\pL".repeat(9000)}})),
            "json_schema",
            "256 MiB",
        ),
        (CHAT, ask(json!({"n": 129})), "n", "128"),
        (TEXT, json!({"prompt": vec!["a"; 129], "n": 2}), "prompt", "256"),
        (TEXT, scored, "logprobs", "2097152"),
    ] {
        let error = refusal(&model, route, &body);
        assert!(
            error["param"] == parameter && error["message"].to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_small_schema_that_stands_for_a_huge_grammar_harms_nobody() {
    let model = capped_model();
    for schema in [
        json!({"type": "string", "pattern": "^a{1000000000}$"}),
        json!({"type": "string", "pattern": "^((a{1,1000}){1,1000}){1,1000}$"}),
        json!({"type": "string", "pattern": "[ab]*a[ab]{400}"}),
        json!({"type": "string", "pattern": "a?".repeat(100_000)}),
        json!({"type": "string", "minLength": 1_000_000_000}),
        json!({"type": "array", "minItems": 1_000_000_000}),
        json!({"type": "array", "maxItems": 1_000_000_000}),
        json!({"type": "object", "minProperties": 1_000_000_000}),
        json!({"type": "object", "maxProperties": 1_000_000_000}),
        json!({"type": "number", "minimum": -1e300, "maximum": 1e300}),
        json!({"allOf": vec![json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}); 60]}),
        json!({"$ref": "#"}),
        chain(1600, 1, "anyOf"),
        deep_chain(80, 97),
        chain(60, 2, "anyOf"),
        chain(60, 2, "allOf"),
    ] {
        let start = String::from_iter(schema.to_string().chars().take(100));
        let (status, answer) =
            model.post(CHAT, &with(ask(schema_format(schema)), json!({"max_tokens": 20})));
        assert!(status == 200 || answer["error"]["code"] == "invalid_schema", "{start}: {answer}");
    }
    assert_eq!(chat(&model, ask(json!({"guided_choice": ["well"]})))["message"]["content"], "well");
}
