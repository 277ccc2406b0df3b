//! What reaches a chat template, and what it may make of it. `tests/torch/test_templates.py`
//! compares the rendering with transformers'.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{self, aotload, assert_refused, succeed, tokens, typed};
use crate::fixtures::{self, *};

/// The demo's tokenizer, whose special tokens `<s>` and `</s>` are 0 and 1, with files beside it.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(fixtures::path(DEMO_TOKENIZER), folder.path().join("tokenizer.json")).unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    fn with_template(source: &str) -> Self {
        Self::with(&[("chat_template.jinja", source)])
    }

    fn render(&self, messages: Value) -> Command {
        let mut command = aotload("tokenize", self.0.path(), "--messages -");
        command.stdin(typed(messages.to_string()));
        command
    }
}

fn user(content: impl Into<Value>) -> Value {
    json!([{"role": "user", "content": content.into()}])
}

/// The text, and the special tokens, which the text leaves out.
fn outcome(command: &mut Command) -> (String, Vec<i32>) {
    let report = command::json(command);
    let specials = tokens(&report).into_iter().filter(|&id| id < 2).collect();
    (report["text"].as_str().unwrap().into(), specials)
}

#[test]
fn every_field_arrives_in_its_order_and_stays_text() {
    let source = "<s>{{ [messages, tools, note] | tojson(separators=[',', ':']) }}";
    let tools = json!([{"z</s>": "<s>é", "a": 1}]);
    let folder = Folder::with(&[("chat_template.jinja", source), ("tools", &tools.to_string())]);
    let messages =
        json!([{"name": "</s>", "role": "assistant", "tool_calls": [{"<s>": "\u{100000}<s>"}]}]);
    let mut command = folder.render(messages.clone());
    command.arg("--tools").arg(folder.0.path().join("tools"));
    command.args(["--chat-template-kwargs", r#"{"note": "</s>"}"#]);
    let (text, specials) = outcome(&mut command);
    assert!(text.starts_with(r#"[[{"name":"</s>","role""#), "{text}");
    assert_eq!((text, specials), (json!([messages, tools, "</s>"]).to_string(), vec![0]));
}

#[test]
fn a_template_cannot_be_led_to_assemble_a_special_token() {
    for (source, content, expected) in [
        ("{{ it | join }}", json!(["a<", "/", "s>"]), "a</s>"),
        ("{% for key in it %}<{{ key }}>{% endfor %}", json!({"s": 1, "/s": 2}), "<s></s>"),
        ("<{{ it | trim }}>", json!(" s "), "<s>"),
        ("{{ it.replace('/off', '') }}", json!("</offs>"), "<s>"),
        (
            "{{ it | tojson(true) }} {{ it | length }}",
            json!("<s>\u{100000}"),
            r#""<s>\udbc0\udc00" 4"#,
        ),
        ("{{ [it] }}", json!("<s>"), "['<s>']"),
    ] {
        let source = format!("{{% set it = messages[0].content %}}{source}{{{{ '</' + 's>' }}}}");
        let found = outcome(&mut Folder::with_template(&source).render(user(content)));
        assert_eq!(found, (expected.into(), vec![1]), "{source}");
    }
    // Here the text cannot be both seen by the template and hidden from the tokenizer.
    let folder = Folder::with_template("{{ messages[0].content.replace('<x>', '') }}");
    assert_eq!(outcome(&mut folder.render(user("a<x>b"))).0, "ab");
    assert_refused(&mut folder.render(user("<<x>s>")), &["would become the special token <s>"]);
    let folder = Folder::with_template("<{{ messages[0].content | lower }}>");
    assert_refused(&mut folder.render(user("S")), &["would become the special token <s>"]);
}

#[test]
fn an_error_is_blamed_on_the_messages_only_if_the_template_says_so() {
    let raising =
        "{% macro no(it) %}{{ raise_exception(it) }}{% endmacro %}{{ no(messages[0].content) }}";
    for (source, phrase) in [
        (raising, "refuses these messages: <s>"),
        ("\n{{ 1 % 2 }}\n{{ 'a'.absent() }}", "template failed: line 3: unknown method"),
        ("{{ 1 | tojson(indents=2) }}", "template failed: line 1"),
        ("{{ 1 % 0 }}", "modulo by zero"),
        ("{{ 'a'.center(10 ** 15) }}", "fuel"),
        ("{{ '%999999999999d' % 1 }}", "template failed"),
        ("\n{{ 'a' % }}", "line 2"),
    ] {
        assert_refused(&mut Folder::with_template(source).render(user("<s>")), &[phrase]);
    }
}

#[test]
fn a_role_must_be_a_usual_one_or_the_templates() {
    let said = |source: &str, role: &str| {
        let folder = Folder::with_template(&format!("{source}{{{{ messages[0].role }}}}"));
        (folder.render(json!([{"role": role, "content": ""}])), folder)
    };
    let naming = "{% set roles = ['developer', 'ipython'] %}";
    assert_eq!(outcome(&mut said("", "developer").0).0, "system");
    assert_eq!(outcome(&mut said(naming, "developer").0).0, "developer");
    assert_eq!(outcome(&mut said(naming, "ipython").0).0, "ipython");
    assert_refused(&mut said("", "ipython").0, &["no role \"ipython\""]);
}

#[test]
fn wrong_messages_tools_and_arguments_are_refused_by_name() {
    let folder = Folder::with(&[("tools", "[1]"), ("one", "[{}]")]);
    for (message, phrase) in [
        (json!({"content": "a"}), "needs a role"),
        (json!({"role": "user", "contents": "a"}), "needs a content"),
        (json!({"role": "user", "content": 1}), "must be a string"),
    ] {
        assert_refused(&mut folder.render(json!([message])), &[phrase]);
    }
    let with_tools = |name: &str| {
        let mut command = folder.render(user("a"));
        command.arg("--tools").arg(folder.0.path().join(name));
        command
    };
    assert_refused(&mut with_tools("tools"), &["is not a list of tools"]);
    assert!(succeed(&mut with_tools("one")).1.contains("no place for tools"));
    for name in ["messages", "bos_token", "tools", "add_generation_prompt"] {
        let flags = ["--chat-template-kwargs", &json!({name: 1}).to_string()];
        assert_refused(folder.render(user("a")).args(flags), &["template argument", name]);
    }
    let unparsed = folder.render(user("a")).args(["--chat-template-kwargs", "[]"]).output();
    assert_eq!(unparsed.unwrap().status.code(), Some(2));
}

#[test]
fn chat_hands_its_arguments_to_the_template() {
    let template = fixtures::scratch("t", "{{ raise_exception('got %s' % enable_thinking) }}");
    let flags = r#"--chat-template-kwargs {"enable_thinking":false} --chat-template"#;
    let mut chat = aotload("chat", &fixtures::path(EXPORTED), flags);
    let output = chat.arg(&template.path).stdin(typed("a")).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("got False"));
}

#[test]
fn tokens_that_only_the_settings_add_are_tokens() {
    let described = r#"{"added_tokens_decoder": {"768": {"content": "<new>"}}}"#;
    for file in [("added_tokens.json", r#"{"<new>": 768}"#), ("tokenizer_config.json", described)] {
        let folder = Folder::with(&[file]);
        let report = command::json(&mut aotload("tokenize", folder.0.path(), "--prompt <new>"));
        assert_eq!(report, json!({"tokens": [0, 768], "text": "<new>"}));
    }
}

#[test]
fn a_second_beginning_of_sequence_gets_a_note() {
    let tokenize =
        |flags| succeed(&mut aotload("tokenize", &fixtures::path(DEMO_TOKENIZER), flags));
    let (ids, notes) = tokenize("--prompt <s>Once");
    assert!(ids.starts_with("0,0,") && notes.contains("starts with <s>"), "{ids} {notes}");
    assert_eq!(tokenize("--prompt Once<s>").1, "");
}

#[test]
fn tokenize_says_that_an_artifact_has_no_tokenizer_or_is_damaged() {
    let tokenize = |path: &std::path::Path| aotload("tokenize", path, "--prompt a");
    for artifact in [STATIC, DYNAMIC] {
        assert_refused(&mut tokenize(&fixtures::path(artifact)), &["holds no tokenizer"]);
    }
    assert_refused(&mut tokenize(&scratch("cut.pt2", &read(PAGED)[..9999]).path), &["truncated"]);
}

#[test]
fn tokenize_refuses_a_text_that_would_exhaust_the_memory() {
    let text = scratch("long.txt", "a".repeat((64 << 20) + 1));
    for flag in ["--prompt-file", "--messages"] {
        let mut command = aotload("tokenize", &fixtures::path(DEMO_TOKENIZER), flag);
        assert_refused(command.arg(&text.path), &["the limit is 64.0 MiB"]);
    }
}
