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

fn accepts(format: &AnswerFormat, tokenizer: &Tokenizer, text: &str) -> bool {
    let mut constraint = format.constraint(tokenizer).unwrap().unwrap();
    let tokens = [encode(tokenizer, text), vec![END]].concat();
    (0..tokens.len())
        .all(|at| allowed(&mut constraint, tokenizer, &tokens[..at]).contains(&tokens[at]))
}

/// A model that has written `start`, and picks any token that it may.
fn babble(format: &AnswerFormat, tokenizer: &Tokenizer, start: &str, seed: u64) -> Whole {
    let random = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut constraint = format.constraint(tokenizer).unwrap().unwrap();
    let mut tokens = encode(tokenizer, start);
    while tokens.last() != Some(&END) {
        tokens.push(*allowed(&mut constraint, tokenizer, &tokens).choose(random).unwrap());
    }
    sum(format, tokenizer, &pieces_of(tokenizer, &tokens))
}

fn with_tools(syntax: ToolSyntax, change: impl FnOnce(&mut Tools)) -> AnswerFormat {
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
