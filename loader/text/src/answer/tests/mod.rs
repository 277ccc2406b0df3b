//! The reader and the grammars, on each syntax, with markers as special tokens and as text.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;
use crate::ToolSyntax::*;
use crate::{Tokenizer, TokenizerFiles};

const MARKERS: [&str; 8] = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<think>",
    "</think>",
];
const SYNTAXES: [ToolSyntax; 4] = [Hermes, Llama3, MistralList, Mistral];

/// The demo's: one where the markers are text, and one where they are special tokens.
fn tokenizers() -> [Tokenizer; 2] {
    [&[][..], &MARKERS].map(tokenizer_with)
}

fn tokenizer_with(specials: &[&str]) -> Tokenizer {
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/demo/tokenizer.json");
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(demo, folder.path().join("tokenizer.json")).unwrap();
    let config = json!({"additional_special_tokens": specials}).to_string();
    std::fs::write(folder.path().join("tokenizer_config.json"), config).unwrap();
    Tokenizer::new(TokenizerFiles::read(folder.path()).unwrap()).unwrap()
}

fn format_of(syntax: ToolSyntax) -> AnswerFormat {
    let function =
        |name: &str, parameters| Function { name: name.into(), parameters, is_strict: false };
    let unit = json!({"enum": ["</tool_call>", "é\"}"]});
    let functions = vec![
        function("f", json!({"properties": {"a": unit}, "required": ["a"]})),
        function(
            "fg",
            json!({"properties": {"b": {"$ref": "#/$defs/B"}}, "$defs": {"B": {"type": "boolean"}}}),
        ),
    ];
    let tools =
        Tools { syntax, functions, is_required: false, is_parallel: true, is_subset: false };
    let reasoning = Reasoning { tags: ["<think>", "</think>"], has_begun: false };
    AnswerFormat { reasoning: Some(reasoning), tools: Some(tools), ..AnswerFormat::default() }
}

#[derive(Debug, Default, PartialEq)]
struct Whole {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
}

fn sum(format: &AnswerFormat, tokenizer: &Tokenizer, pieces: &[(u32, String)]) -> Whole {
    let (mut reader, mut whole) = (AnswerReader::new(format, tokenizer), Whole::default());
    let mut parts =
        Vec::from_iter(pieces.iter().flat_map(|(token, text)| reader.push(*token, text)));
    parts.extend(reader.finish());
    for part in parts {
        match part {
            Part::Reasoning(text) => whole.reasoning += &text,
            Part::Content(text) => whole.content += &text,
            Part::Call(name) => whole.calls.push((name, String::new())),
            Part::Arguments(text) => whole.calls.last_mut().unwrap().1 += &text,
        }
    }
    whole
}

fn pieces_of(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<(u32, String)> {
    let mut stream = crate::TextStream::after(tokenizer, &[]).unwrap();
    tokens.iter().map(|&token| (token, stream.push(tokenizer, token).unwrap())).collect()
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode_marked(text, &|it| it).unwrap()
}

fn read(format: &AnswerFormat, tokenizer: &Tokenizer, text: &str) -> Whole {
    sum(format, tokenizer, &pieces_of(tokenizer, &encode(tokenizer, text)))
}

type Case = (ToolSyntax, &'static str, &'static str, &'static [(&'static str, &'static str)]);

/// What a model writes, and the content and the calls in it.
#[rustfmt::skip]
const CASES: [Case; 21] = [
    (Hermes, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"}\\\"{\"}}\n</tool_call>", "", &[("f", r#"{"a": "}\"{"}"#)]),
    (Hermes, " Let me see.\n<tool_call>{\"name\":\"f\",\"arguments\":{}}</tool_call>\n<tool_call>\n{\"name\": \"fg\", \"arguments\": {\"b\": [{}]}}\n</tool_call>\n", "Let me see.", &[("f", "{}"), ("fg", r#"{"b": [{}]}"#)]),
    (Hermes, r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done."#, "Done.", &[("f", r#"{"a":1}"#)]),
    (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#, "", &[("f", r#"{"a": 1}"#)]),
    (Hermes, r#"<tool_call>[{"name": "f"}, {"name": "other", "arguments": {}}]</tool_call>"#, "", &[("f", "{}"), ("other", "{}")]),
    (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#, "", &[("f", r#"{"a": 1}"#)]),
    (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": "cut"#, "", &[("f", r#"{"a": "cut"#)]),
    (Hermes, "a < b <tool and {\"name\": \"f\", \"arguments\": {}} <tool_cal", "a < b <tool and {\"name\": \"f\", \"arguments\": {}} <tool_cal", &[]),
    (Llama3, r#"{"name": "f", "parameters": {"a": "é"}}"#, "", &[("f", r#"{"a": "é"}"#)]),
    (Llama3, r#" {"type": "function", "name": "f", "parameters": {}}; {"name": "fg", "arguments": {}}"#, "", &[("f", "{}"), ("fg", "{}")]),
    (Llama3, r#"{"name": "Ann", "parameters": {}} "#, r#"{"name": "Ann", "parameters": {}} "#, &[]),
    (Llama3, r#"{"name": "f"}"#, r#"{"name": "f"}"#, &[]),
    (Llama3, r#"{"age": {"name": "f", "parameters": {}}}"#, r#"{"age": {"name": "f", "parameters": {}}}"#, &[]),
    (Llama3, r#"Write {"name": "f", "parameters": {}}"#, r#"Write {"name": "f", "parameters": {}}"#, &[]),
    (Llama3, r#"{"name": "f", "param"#, r#"{"name": "f", "param"#, &[]),
    (MistralList, r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abc}efghi"}, {"name": "fg", "arguments": {}}]"#, "", &[("f", r#"{"a": 1}"#), ("fg", "{}")]),
    (MistralList, r#"[1] Yes.[TOOL_CALLS][{"name": "f", "arguments": {}}]"#, "[1] Yes.", &[("f", "{}")]),
    (Mistral, r#"[TOOL_CALLS]f[ARGS]{"a": {}}[TOOL_CALLS]fg[ARGS]{}"#, "", &[("f", r#"{"a": {}}"#), ("fg", "{}")]),
    (Mistral, r#"[TOOL_CALLS]fg[CALL_ID]abcdefghi[ARGS]{"b": true}"#, "", &[("fg", r#"{"b": true}"#)]),
    (Mistral, r#"Sure.[TOOL_CALLS]f{}"#, "Sure.", &[("f", "{}")]),
    (Mistral, "a[0] and [TOOL] ", "a[0] and [TOOL] ", &[]),
];

#[test]
fn each_syntax_is_read_with_and_without_reasoning() {
    for tokenizer in &tokenizers() {
        for (syntax, text, content, calls) in CASES {
            let calls =
                Vec::from_iter(calls.iter().map(|&(name, json)| (name.into(), json.into())));
            let mut expected = Whole { reasoning: String::new(), content: content.into(), calls };
            let mut format = format_of(syntax);
            assert_eq!(read(&format, tokenizer, text), expected, "{text}");

            expected.reasoning = "a </thin\n\nb".into();
            let thought = format!("\na </thin\n\nb\n</think>\n\n{text}");
            assert_eq!(
                read(&format, tokenizer, &format!("\n<think>{thought}")),
                expected,
                "{text}"
            );
            format.reasoning.as_mut().unwrap().has_begun = true;
            assert_eq!(read(&format, tokenizer, &thought), expected, "{text}");
        }
    }
}

#[test]
fn what_is_no_call_stays_content() {
    let [plain, special] = &tokenizers();
    let content = |syntax, tokenizer, text| {
        let whole = read(&format_of(syntax), tokenizer, text);
        assert_eq!((&*whole.reasoning, whole.calls.len()), ("", 0));
        whole.content
    };
    for text in ["<tool_call>no</tool_call>", "<tool_call>{oops}", "a <think>b</think>", "<thin"] {
        assert_eq!(content(Hermes, plain, text), text);
    }
    assert_eq!(content(Mistral, plain, "[TOOL_CALLS]no name {}"), "[TOOL_CALLS]no name {}");
    assert_eq!(content(Llama3, special, "<|python_tag|>print({})"), "print({})");
    let spelled = r#"[TOOL_CALLS]f[ARGS]{}"#;
    assert_eq!(sum(&format_of(Mistral), special, &[(9, spelled.into())]).content, spelled);
}

#[test]
fn the_parts_add_up_to_the_same_however_the_text_is_cut() {
    let random = &mut Xoshiro256PlusPlus::seed_from_u64(0);
    let scraps = ["{", "}", "\"", "\\", " ", "\n", "<", "[", "é", "a", r#""name": "f""#];
    let scraps = [&scraps[..], &MARKERS, &CASES.map(|case| case.1)].concat();
    let (tokenizers, mut with_calls) = (tokenizers(), 0);
    for round in 0..2000 {
        let (format, tokenizer) = (&format_of(SYNTAXES[round % 4]), &tokenizers[round / 4 % 2]);
        let text = String::from_iter((0..round % 7).map(|_| *scraps.choose(random).unwrap()));
        // A special token ends a piece. Between them, the text is one piece, or is cut at random.
        let (mut whole, mut cut) = (vec![(9, String::new())], Vec::new());
        for (token, text) in pieces_of(tokenizer, &encode(tokenizer, &text)) {
            whole.last_mut().unwrap().1 += &text;
            for letter in text.chars() {
                match cut.last_mut().filter(|_| random.random_bool(0.6)) {
                    Some((9, piece)) => String::push(piece, letter),
                    _ => cut.push((9, letter.into())),
                }
            }
            if tokenizer.is_special(token) {
                whole.extend([(token, String::new()), (9, String::new())]);
                cut.push((token, String::new()));
            }
        }
        let expected = sum(format, tokenizer, &whole);
        assert_eq!(sum(format, tokenizer, &cut), expected, "{text}");
        if !expected.calls.is_empty() {
            with_calls += 1;
        } else if round / 4 % 2 == 0 && !text.trim_start().starts_with("<think>") {
            assert_eq!(expected.content, text.trim_start());
        }
    }
    assert!((300..1700).contains(&with_calls), "{with_calls}");
}

#[cfg(feature = "constraints")]
mod constrained;
#[cfg(feature = "constraints")]
mod harmony;
#[cfg(feature = "constraints")]
mod xml;
