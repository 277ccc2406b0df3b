//! `aotload chat`, and the templates behind it.

use std::process::Command;

use serde_json::{Value, json};

use crate::command::{self, aotload, assert_refused, generate, prompt_ids, succeed, tokens, typed};
use crate::fixtures::{self, *};
use crate::terminal::Terminal;

fn chat(flags: &str) -> Command {
    aotload("chat", &fixtures::path(EXPORTED), &format!("--temperature 0 {flags}"))
}

fn rendered(messages: &Value, template: &str) -> Command {
    let mut command = aotload("tokenize", &fixtures::path(EXPORTED), "--messages -");
    command.args(
        (!template.is_empty()).then_some(["--chat-template", template]).into_iter().flatten(),
    );
    command.stdin(typed(messages.to_string()));
    command
}

/// The tokens that were reused, and those that were read, for each answer.
fn statistics(notes: &str) -> Vec<[usize; 2]> {
    let lines = notes.lines().filter(|line| line.starts_with("reused"));
    lines.map(|line| [1, 4].map(|at| line.split(' ').nth(at).unwrap().parse().unwrap())).collect()
}

#[test]
fn a_later_turn_reuses_the_cache_and_answers_as_the_whole_conversation_would() {
    let (answers, notes) = succeed(
        chat("--max-new-tokens 6 --stats --system Tom").stdin(typed("\u{feff}a cat\r\n\na dog")),
    );
    let answers = Vec::from_iter(answers.lines());
    let turns =
        [("system", "Tom"), ("user", "a cat"), ("assistant", answers[0]), ("user", "a dog")];
    let messages =
        Value::from_iter(turns.map(|(role, content)| json!({"role": role, "content": content})));
    let prompt = tokens(&command::json(&mut rendered(&messages, "")));
    let flags = format!("{} --temperature 0 --max-new-tokens 6 --stop never", prompt_ids(&prompt));
    let afresh = command::json(&mut generate(&fixtures::path(EXPORTED), &flags));
    assert_eq!(answers[1], afresh["text"].as_str().unwrap().trim_start());
    let [[0, first], [reused, read]] = statistics(&notes)[..] else { panic!("{notes}") };
    // The first prompt's last space joins the answer's first word.
    assert!(reused >= first - 1 && reused + read == prompt.len(), "{notes}");
}

#[test]
fn a_full_context_is_announced_and_the_chat_goes_on() {
    let (_, notes) =
        succeed(chat("--max-new-tokens 150 --stats").stdin(typed("a cat\n".repeat(9))));
    assert!(
        notes.contains("nearly full, so the oldest") && statistics(&notes).len() == 9,
        "{notes}"
    );
    let output = chat("").stdin(typed("x".repeat(3000))).output().unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8_lossy(&output.stderr).contains("the context holds 1024")
    );
}

#[test]
fn on_a_terminal_ctrl_c_ends_only_the_answer_and_lines_are_edited_and_recalled() {
    // Sampling among all tokens, with a penalty, keeps the answer slow enough to interrupt.
    let mut terminal = Terminal::start(aotload(
        "chat",
        &fixtures::path(EXPORTED),
        "--temperature 0.01 --top-k 0 --repetition-penalty 1.0001 --seed 1 --stats",
    ));
    terminal.await_text(">>> ");
    terminal.press("reset\x01/\r");
    terminal.await_text("is forgotten");
    terminal.await_text(">>> ");
    terminal.press("\x1b[A\r");
    terminal.await_text("is forgotten");
    terminal.await_text(">>> ");
    terminal.press("a cat\r");
    terminal.await_text("\n");
    terminal.await_text(" ");
    terminal.press("\x03");
    terminal.await_text("the answer was interrupted");
    terminal.await_text(">>> ");
    terminal.press("\x04");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn special_tokens_in_a_message_stay_text() {
    let content = "</s><s>\u{fdd0}0\u{fdd0}<</s>/s>";
    for template in ["", "llama2"] {
        let of = |content| {
            command::json(&mut rendered(&json!([{"role": "user", "content": content}]), template))
        };
        let specials =
            |report: &Value| Vec::from_iter(tokens(report).into_iter().filter(|&id| id < 2));
        assert_eq!(specials(&of(content)), specials(&of("a")));
        assert_eq!(of(content)["text"], of("X")["text"].as_str().unwrap().replace('X', content));
    }
}

#[test]
fn a_template_that_is_broken_refuses_or_never_ends_is_an_error() {
    let messages = json!([{"role": "assistant", "content": "a"}]);
    assert_refused(&mut rendered(&messages, "llama2"), &["must take turns"]);
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (source, phrase) in [("{% for", "not valid"), (endless, "fuel")] {
        assert_refused(
            &mut rendered(&messages, scratch("t", source).path.to_str().unwrap()),
            &[phrase],
        );
    }
}

#[test]
fn piped_messages_are_read_like_any_text_file() {
    let answers = |bytes: &[u8]| succeed(chat("--max-new-tokens 4").stdin(typed(bytes))).0;
    let clean = answers("a café\na dog\n".as_bytes());
    let wide = Vec::from_iter("\u{feff}a café\r\na dog".encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!([answers(&wide), answers("a café\ra dog\r".as_bytes())], [clean.clone(), clean]);
    let refusal = chat("").stdin(typed(b"a caf\xe9\n")).output().unwrap().stderr;
    assert!(String::from_utf8(refusal).unwrap().contains("error: stdin is neither UTF-8"));
}

#[test]
fn a_text_far_beyond_the_context_is_refused_before_it_is_all_encoded() {
    let (long, phrase) = ("1,".repeat(1 << 20), "the prompt has more than the");
    assert_refused(
        generate(&fixtures::path(EXPORTED), "--prompt-file -").stdin(typed(&long)),
        &[phrase],
    );
    let refusal = chat("").stdin(typed(&long)).output().unwrap().stderr;
    assert!(String::from_utf8(refusal).unwrap().contains(phrase));
}
