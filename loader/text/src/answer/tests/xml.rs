//! Calls in XML, whose values get their types from the schema.

use serde_json::Value;

use super::constrained::{accepts, babble, with_tools};
use super::*;

fn taking(parameters: Value, is_strict: bool) -> AnswerFormat {
    with_tools(Xml, |tools| {
        tools.functions[0] = Function { name: "f".into(), parameters, is_strict }
    })
}

fn call(arguments: &[(&str, &str)]) -> String {
    let tags =
        arguments.iter().map(|(name, text)| format!("<parameter={name}>\n{text}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", String::from_iter(tags))
}

#[test]
fn a_value_has_the_type_that_its_schema_gives_it() {
    let optional = json!({"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]});
    let code = "\n  if a <b: print(\"é\\n\")</param\n<think>\n";
    for (schema, text, expected) in [
        (json!({"type": "string"}), code, json!(code)),
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "string"}), "12", json!("12")),
        (json!({"type": "string", "minLength": 1}), "\"a\"", json!("\"a\"")),
        (json!({"type": "integer"}), " 12", json!(12)),
        (json!({"type": "integer"}), "twelve", json!("twelve")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "array"}), "[1, {\"b\": null}]", json!([1, {"b": null}])),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"enum": ["1", 2]}), "2", json!(2)),
        (optional.clone(), "None", json!(null)),
        (optional, "007 \"", json!("007 \"")),
        (json!({"$ref": "#/properties/a"}), "1.5", json!(1.5)),
    ] {
        let format = taking(
            json!({"properties": {"a": schema}, "$defs": {"Text": {"type": "string"}}}),
            false,
        );
        for tokenizer in &tokenizers() {
            let whole = read(
                &format,
                tokenizer,
                &format!(
                    "<think>hm</think>Well.\n\n{}\n{}",
                    call(&[("a", text), ("b", "x")]),
                    call(&[])
                ),
            );
            let arguments = Vec::from_iter(
                whole.calls.iter().map(|it| serde_json::from_str::<Value>(&it.1).unwrap()),
            );
            assert_eq!(arguments, [json!({"a": expected, "b": "x"}), json!({})]);
            assert_eq!((&*whole.reasoning, &*whole.content), ("hm", "Well."));
        }
    }
}

#[test]
fn a_string_is_passed_on_as_it_comes_and_what_is_no_call_stays_content() {
    let (format, [tokenizer, _]) =
        (taking(json!({"properties": {"a": {"type": "string"}}}), false), tokenizers());
    let mut reader = AnswerReader::new(&format, &tokenizer);
    let parts = reader.push(9, "<tool_call><function=f><parameter=a>one\ntwo\n</par");
    assert_eq!(parts, [Part::Call("f".into()), Part::Arguments(r#"{"a": "one\ntwo"#.into())]);
    assert!(reader.finish().is_empty() && !reader.has_whole_calls());
    for text in
        ["<tool_call>\n<function=a b>", "<tool_call>{\"name\": \"f\"}", "<tool_call>\n<funct"]
    {
        assert_eq!(
            read(&format, &tokenizer, text),
            Whole { content: text.into(), ..Whole::default() }
        );
    }
}

#[test]
fn a_required_call_fits_its_schema() {
    let listed = json!(["</parameter>", "1", 1, "\"", "a", "a\nb", "True", ""]);
    let properties = json!({"a": {"enum": listed}, "b": {"$ref": "#/$defs/B"}, "c": {"type": "string", "pattern": "^(</parameter>|7)$"}});
    let parameters = json!({"properties": properties, "required": ["a", "c"], "$defs": {"B": {"type": "integer", "minimum": 3, "maximum": 4}}});
    let mut format = AnswerFormat { reasoning: None, ..taking(parameters, false) };
    let tools = format.tools.as_mut().unwrap();
    (tools.is_required, tools.functions) = (true, tools.functions[..1].into());
    for tokenizer in &tokenizers() {
        let mut seen = std::collections::BTreeSet::new();
        for (_, arguments) in (0..40).flat_map(|seed| babble(&format, tokenizer, "", seed).calls) {
            let found: Value = serde_json::from_str(&arguments).unwrap();
            assert!([json!(null), json!(3), json!(4)].contains(&found["b"]), "{found}");
            assert!(found["c"] == "7" || found["c"] == "</parameter>", "{found}");
            assert!(listed.as_array().unwrap().contains(&found["a"]), "{found}");
            seen.insert(found["a"].to_string());
        }
        assert!(seen.len() > 5, "{seen:?}");
    }
}

#[test]
fn a_strict_tool_takes_its_values_as_the_model_writes_them() {
    let properties = json!({"text": {"type": "string"}, "unit": {"enum": ["°C", "K"]}, "days": {"type": "array"}});
    let format = &taking(json!({"properties": properties, "required": ["text"]}), true);
    for tokenizer in &tokenizers() {
        let accepts =
            |arguments| accepts(format, tokenizer, &format!("Well.\n{}", call(arguments)));
        assert!(accepts(&[("text", "C:\\users \"a\n<b>"), ("unit", "°C"), ("days", "[1, 2]")]));
        assert!(!accepts(&[("unit", "K")]) && !accepts(&[("text", ""), ("unit", "F")]));
        assert!(
            !accepts(&[("text", ""), ("days", "1")]) && !accepts(&[("text", ""), ("other", "1")])
        );
    }
    for parameters in
        [json!({"minProperties": 1}), json!({"properties": {"a": {"items": {"$ref": "#"}}}})]
    {
        let refusal = taking(parameters, true).constraint(&tokenizers()[0]).err().unwrap();
        assert!(refusal.to_string().contains("this model"), "{refusal}");
    }
}
