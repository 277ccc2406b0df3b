//! gpt-oss's channels.

use serde_json::Value;

use super::constrained::{accepts, babble, with_tools};
use super::*;
use crate::answer::channels;

const THOUGHT: &str = "<|channel|>analysis<|message|>Think.<|end|><|start|>assistant";
const CALLS: [&str; 2] = [
    r#"<|channel|>commentary to=functions.fg <|constrain|>json<|message|>{"b": true}"#,
    r#" to=functions.fg<|channel|>commentary json<|message|>{"b": true}"#,
];

fn format_with(change: impl FnOnce(&mut Tools)) -> AnswerFormat {
    let reasoning = Reasoning { tags: crate::chat::CHANNELS, has_begun: true };
    AnswerFormat { reasoning: Some(reasoning), ..with_tools(Harmony, change) }
}

#[test]
fn each_message_goes_where_its_header_says() {
    let (format, tokenizer) = (&format_with(|_| ()), &tokenizer_with(&channels::MARKERS));
    let whole = |reasoning: &str, content: &str| Whole {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: Vec::new(),
    };
    for (text, expected) in [
        (
            format!("{THOUGHT}<|channel|>final<|message|>An analysis to=x."),
            whole("Think.", "An analysis to=x."),
        ),
        (format!("{THOUGHT}{THOUGHT}<|channel|>fin"), whole("Think.\n\nThink.", "")),
        ("<|channel|>analysis to=python<|message|>1 + 1".into(), whole("1 + 1", "")),
        ("No header.".into(), whole("", "No header.")),
        ("word ".repeat(99) + ".", whole("", &("word ".repeat(99) + "."))),
    ] {
        assert_eq!(read(format, tokenizer, &text), expected);
    }
    for call in CALLS {
        let text = format!(
            "{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}"
        );
        let calls = vec![("fg".into(), r#"{"b": true}"#.into())];
        assert_eq!(read(format, tokenizer, &text), Whole { calls, ..whole("Think.", "Wait.") });
        assert!(accepts(&format_with(|it| it.functions[1].is_strict = true), tokenizer, &text));
    }
}

#[test]
fn grammars_hold_for_the_call_or_the_final_message() {
    let tokenizer = &tokenizer_with(&channels::MARKERS);
    let required = &format_with(|it| it.is_required = true);
    for (start, seed) in
        [" ", "<|channel|>c"].into_iter().flat_map(|it| (0..8).map(move |seed| (it, seed)))
    {
        let whole = babble(required, tokenizer, &format!("{THOUGHT}{start}"), seed);
        let [(name, arguments)] = &whole.calls[..] else { panic!("{whole:?}") };
        let arguments: Value = serde_json::from_str(arguments).unwrap();
        assert_eq!(name == "f", arguments["a"].is_string(), "{whole:?}");
    }
    let answer = |text: &str| format!("{THOUGHT}<|channel|>final<|message|>{text}");
    assert!(!accepts(required, tokenizer, &answer("No.")));
    assert!(!accepts(required, tokenizer, &CALLS[0].replace("true", "1")));
    let number = &AnswerFormat {
        content: Some(Content::Json(json!({"type": "integer"}))),
        ..format_with(|_| ())
    };
    assert!(accepts(number, tokenizer, &answer("12")) && accepts(number, tokenizer, CALLS[1]));
    assert!(!accepts(number, tokenizer, &answer("No.")) && !accepts(number, tokenizer, "12"));
}

#[test]
fn stop_texts_apply_from_the_final_message_on() {
    let tokenizer = &tokenizer_with(&channels::MARKERS);
    let mut splitter = ReasoningSplitter::new(format_with(|_| ()).reasoning.unwrap(), tokenizer);
    let pieces =
        pieces_of(tokenizer, &encode(tokenizer, &format!("{THOUGHT}<|channel|>final<|message|>Z")));
    let rests = pieces
        .iter()
        .map(|(token, text)| splitter.push(*token, text, tokenizer.is_special(*token)).1);
    assert_eq!(Vec::from_iter(rests.flatten()), ["Z"]);
}

#[test]
fn a_template_shows_its_syntax_and_gets_one_call_a_message() {
    let template_of = |call: &str, tokenizer| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let source = "{{ tools | tojson }}{% for m in messages if m.tool_calls %}\
            {{ raise_exception('both') if m.content and m.thinking else m.thinking }}\
            {% set f = m.tool_calls[0].function %}";
        std::fs::write(&file, [source, call, "{% endfor %}"].concat()).unwrap();
        crate::ChatTemplate::require(Some(file.path()), None, tokenizer).unwrap()
    };
    let [tokenizer, plain] = [&channels::MARKERS[..], &[]].map(tokenizer_with);
    let xml = "<tool_call>\n<function={{ f.name }}>\n<parameter=key>\n{{ f.arguments.key }}\n</parameter>\n</function>";
    assert_eq!(template_of(xml, &plain).tool_syntax(), Some(Xml));
    let harmony = " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{}";
    assert_eq!(template_of(harmony, &plain).tool_syntax(), None);

    let template = template_of(harmony, &tokenizer);
    let calls = ["a", "b"].map(|it| json!({"id": it, "function": {"name": it, "arguments": {}}}));
    let message =
        json!([{"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": calls}]);
    let extra = &mut crate::Variables::new();
    let messages = template.adapt_calls(serde_json::from_value(message).unwrap(), extra).unwrap();
    let prompt = template.encode(&tokenizer, &messages, extra, 999).unwrap();
    let text = String::from_iter(pieces_of(&tokenizer, &prompt).into_iter().map(|it| it.1));
    assert!(
        text.contains("Hm.\n\nSo. to=functions.a") && text.contains("to=functions.b"),
        "{text}"
    );
    assert!(template.reasoning(&tokenizer, &prompt, "").unwrap().has_channels());
}
