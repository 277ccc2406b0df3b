//! Whatever a grammar lets a model write, the reader finds what was asked for.

use serde_json::Value;

use super::*;

const END: u32 = 1;

fn allowed(constraint: &mut crate::Constraint, tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<u32> {
    // As in a model whose vocabulary is padded.
    let mut logits = vec![0.0; tokenizer.size() + 40];
    constraint.apply(tokens, &mut logits).unwrap();
    (0..).zip(logits).filter(|it| it.1 == 0.0).map(|it| it.0).collect()
}

pub(super) fn accepts(format: &AnswerFormat, tokenizer: &Tokenizer, text: &str) -> bool {
    let mut constraint = format.constraint(tokenizer).unwrap().unwrap();
    let tokens = [encode(tokenizer, text), vec![END]].concat();
    (0..tokens.len())
        .all(|at| allowed(&mut constraint, tokenizer, &tokens[..at]).contains(&tokens[at]))
}

/// A model that has written `start`, and picks any token that it may.
pub(super) fn babble(
    format: &AnswerFormat,
    tokenizer: &Tokenizer,
    start: &str,
    seed: u64,
) -> Whole {
    let random = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut constraint = format.constraint(tokenizer).unwrap().unwrap();
    let mut tokens = encode(tokenizer, start);
    while tokens.last() != Some(&END) {
        tokens.push(*allowed(&mut constraint, tokenizer, &tokens).choose(random).unwrap());
    }
    sum(format, tokenizer, &pieces_of(tokenizer, &tokens))
}

pub(super) fn with_tools(syntax: ToolSyntax, change: impl FnOnce(&mut Tools)) -> AnswerFormat {
    let mut format = format_of(syntax);
    change(format.tools.as_mut().unwrap());
    format
}

/// As the syntax's templates write it.
fn call(syntax: ToolSyntax, name: &str, arguments: &str) -> String {
    match syntax {
        Hermes => format!(
            "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"
        ),
        Llama3 => format!(r#"{{"name": "{name}", "parameters": {arguments}}}"#),
        MistralList => format!(r#"[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}}}]"#),
        Mistral => format!("[TOOL_CALLS]{name}[ARGS]{arguments}"),
        Xml | Harmony => unreachable!("they have tests of their own"),
    }
}

#[test]
fn a_required_call_fits_its_schema() {
    for (tokenizer, syntax) in
        tokenizers().iter().flat_map(|it| SYNTAXES.map(|syntax| (it, syntax)))
    {
        let mut most_calls = [0, 0];
        for seed in 0..16 {
            let is_parallel = seed % 2 == 1;
            let mut format =
                with_tools(syntax, |it| (it.is_required, it.is_parallel) = (true, is_parallel));
            let start = if seed < 4 { "<think>hm</think>" } else { "" };
            format.reasoning.take_if(|_| start.is_empty());
            let whole = babble(&format, tokenizer, start, seed);
            assert!(whole.content.is_empty() && !whole.calls.is_empty(), "{whole:?}");
            for (name, arguments) in &whole.calls {
                let fitting = match &**name {
                    "f" => vec![json!({"a": "</tool_call>"}), json!({"a": "é\"}"})],
                    "fg" => vec![json!({}), json!({"b": true}), json!({"b": false})],
                    _ => Vec::new(),
                };
                assert!(fitting.contains(&serde_json::from_str(arguments).unwrap()), "{whole:?}");
            }
            most_calls[usize::from(is_parallel)] =
                whole.calls.len().max(most_calls[usize::from(is_parallel)]);
        }
        assert_eq!(most_calls.map(|it| it > 1), [false, syntax != Llama3], "{syntax}");
    }
}

#[test]
fn a_strict_tool_leaves_the_model_free_until_it_calls() {
    for (tokenizer, syntax) in
        tokenizers().iter().flat_map(|it| SYNTAXES.map(|syntax| (it, syntax)))
    {
        assert!(format_of(syntax).constraint(tokenizer).unwrap().is_none());
        let format = &with_tools(syntax, |tools| tools.functions[1].is_strict = true);
        let thought = format!("<think>\n{}\n</think>\n\n", "<tool or [TOOL");
        for start in ["", &thought] {
            let accepts = |text: &str| accepts(format, tokenizer, &format!("{start}{text}"));
            assert!(accepts("") && accepts("It is <b>é</b> {1} [2].\n"), "{syntax} {start}");
            assert!(accepts(&call(syntax, "fg", r#"{"b": true}"#)), "{syntax} {start}");
            assert!(accepts(&call(syntax, "f", r#"{"any": [1]}"#)), "{syntax} {start}");
            assert!(!accepts(&call(syntax, "fg", r#"{"b": 1}"#)), "{syntax} {start}");
            assert!(!accepts(&call(syntax, "other", "{}")), "{syntax} {start}");
            if syntax != Llama3 {
                assert!(accepts(&format!("Well.\n{}", call(syntax, "fg", "{}"))));
                assert!(!accepts(&format!("Well.\n{}", call(syntax, "fg", r#"{"c": 1}"#))));
            }
        }
    }
}

#[test]
fn with_tools_and_a_format_the_answer_is_calls_or_fits_the_format() {
    let json = r#"{"name": "<tool_call>[TOOL_CALLS]f{}"}"#;
    let [tokenizer, _] = &tokenizers();
    for syntax in SYNTAXES {
        let content = Some(Content::Json(
            json!({"properties": {"name": {"type": "string"}}, "type": "object", "additionalProperties": false}),
        ));
        let format = &AnswerFormat { content, ..format_of(syntax) };
        assert!(accepts(format, tokenizer, &call(syntax, "f", "{}")), "{syntax}");
        assert!(accepts(format, tokenizer, &format!("<think>a</think>\n\n{json}")), "{syntax}");
        assert!(
            !accepts(format, tokenizer, "Hello") && !accepts(format, tokenizer, r#"{"name": 1}"#)
        );
        assert_eq!(
            read(format, tokenizer, json),
            Whole { content: json.into(), ..Whole::default() }
        );
    }
}

#[test]
fn choices_and_patterns_are_kept_to_the_letter() {
    let [tokenizer, _] = &tokenizers();
    let format =
        |content| AnswerFormat { content: Some(content), keeps_indent: true, ..Default::default() };
    let texts = ["", " a", " ab", "\"\\\n\u{7f}\0 | /😀/", "</s>"].map(String::from);
    let choice = format(Content::Choice(texts.to_vec()));
    let found = (0..60).map(|seed| babble(&choice, tokenizer, "", seed).content);
    assert_eq!(std::collections::BTreeSet::from_iter(found), texts.into());
    let pattern = format(Content::Regex("[0-9]{2}/(é|\\n)".into()));
    let verdicts = ["12/é", "12/\n", "12/", "12/éé"].map(|it| accepts(&pattern, tokenizer, it));
    assert_eq!(verdicts, [true, true, false, false]);
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_cause() {
    let [tokenizer, _] = &tokenizers();
    let refusal = |format: AnswerFormat| format.constraint(tokenizer).err().unwrap().to_string();
    let unique = json!({"type": "array", "uniqueItems": true});
    for (schema, cause) in [
        (unique.clone(), "uniqueItems"),
        (
            json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}),
            "uniqueItems",
        ),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (json!({"type": "strnig"}), "strnig"),
        (json!({"const": "a".repeat(600_000)}), "the limit is 524288"),
        (Value::Bool(false), "must be an object"),
    ] {
        let message =
            refusal(AnswerFormat { content: Some(Content::Json(schema)), ..Default::default() });
        assert!(message.contains(cause) && message.len() < 600, "{message}");
    }
    let message = refusal(with_tools(Hermes, |tools| {
        tools.is_required = true;
        tools.functions[1].parameters = json!({"properties": {"list": unique}});
    }));
    assert!(message.contains("parameters of fg") && message.contains("uniqueItems"), "{message}");
}

/// One of the ways in which JSON can write a string, with no escape for an ASCII letter.
fn spelled(text: &str, random: &mut Xoshiro256PlusPlus) -> String {
    let spell = |letter: char| {
        let units = letter.encode_utf16(&mut [0; 2]).to_vec();
        let plain = json!(letter).to_string();
        match random.random_range(0..4) {
            _ if letter.is_ascii_alphanumeric() => letter.into(),
            0 => String::from_iter(units.iter().map(|it| format!("\\u{it:04x}"))),
            1 => String::from_iter(units.iter().map(|it| format!("\\u{it:04X}"))),
            2 if letter == '/' => "\\/".into(),
            _ => plain[1..plain.len() - 1].into(),
        }
    };
    format!("\"{}\"", String::from_iter(text.chars().map(spell)))
}

fn json_format(schema: Value) -> AnswerFormat {
    AnswerFormat { content: Some(Content::Json(schema)), ..Default::default() }
}

#[test]
fn every_spelling_of_a_valid_string_is_allowed_and_none_of_an_invalid_one() {
    let (random, [tokenizer, _]) = (&mut Xoshiro256PlusPlus::seed_from_u64(0), &tokenizers());
    let text = "Bogotá/北京😀\"\\\n\u{1}\u{7f}";
    let cases = [
        (json!({"type": "string"}), None),
        (
            json!({"minLength": 15, "maxLength": 15, "type": "string"}),
            Some("Bogotá/北京😀\"\\\n\u{1}"),
        ),
        (json!({"enum": [text, "Bogota"]}), Some("Bogotà")),
        (json!({"type": "string", "pattern": "^Bogot[^0-9]+$"}), Some("Bogotá7")),
    ];
    for (schema, invalid) in cases {
        let parameters =
            json!({"properties": {text: schema}, "required": [text], "type": "object"});
        let content = json_format(parameters.clone());
        for syntax in SYNTAXES {
            let tools = with_tools(syntax, |tools| {
                (tools.functions[0].parameters, tools.functions[0].is_strict) =
                    (parameters.clone(), true);
            });
            for (value, is_valid) in
                [(text, true); 3].into_iter().chain(invalid.map(|it| (it, false)))
            {
                let json = format!("{{{}: {}}}", spelled(text, random), spelled(value, random));
                assert_eq!(accepts(&content, tokenizer, &json), is_valid, "{json}");
                // Quotes and backslashes in the reasoning are no JSON.
                let answer =
                    format!("<think>\"\\u003c/think>\\x</think>{}", call(syntax, "f", &json));
                assert_eq!(accepts(&tools, tokenizer, &answer), is_valid, "{answer}");
            }
        }
    }
    let any = json_format(json!(true));
    for broken in
        [r#""\ud83d""#, r#""\ude00""#, r#""\ud83d\u0041""#, r#""\x41""#, r"\u0031", r#""\u00e""#]
    {
        assert!(!accepts(&any, tokenizer, broken), "{broken}");
    }
    assert!(accepts(&any, tokenizer, "{ \"\\u0061\" : [\r\n\t1e-5 ,\n-0.50E+2 ] }"));
    assert!(!accepts(&json_format(json!({"const": "a"})), tokenizer, r#""\u0061""#));
}

#[test]
fn an_escape_that_has_begun_can_always_be_finished() {
    let [tokenizer, _] = &tokenizers();
    let values = ["é", "😀", "\u{d7ff}", "\u{e000}", "\u{10ffff}", "\0", "/"];
    let format = json_format(json!({"enum": values}));
    let found = (0..100).map(|seed| babble(&format, tokenizer, "\"\\", seed).content);
    let found = found.map(|json| serde_json::from_str::<String>(&json).unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(found), values.map(String::from).into());
}

#[test]
fn keywords_that_forbid_nothing_are_taken() {
    let [tokenizer, _] = &tokenizers();
    let path = json!({"type": "string", "format": "file-path"});
    let list = json!({"type": "array", "items": path, "uniqueItems": false, "maxContains": 0});
    let record = json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": list});
    let properties = json!({"format": record, "propertyNames": {"const": {"format": "x"}}, "day": {"format": "date"}});
    let format =
        json_format(json!({"properties": properties, "unevaluatedProperties": true, "if": false}));
    assert!(accepts(
        &format,
        tokenizer,
        r#"{"format": {"a": ["b", "b"]}, "propertyNames": {"format": "x"}}"#
    ));
    assert!(!accepts(&format, tokenizer, r#"{"format": {"a": [1]}}"#));
    assert!(!accepts(&format, tokenizer, r#"{"day": "today"}"#));
    assert!(json_format(json!({"propertyNames": {"maxLength": 1}})).constraint(tokenizer).is_err());
}
