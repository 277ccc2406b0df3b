//! Where a prompt comes from, and what ends or steers its continuation.

use serde_json::json;

use crate::command::{self, aotload, assert_refused, generate, succeed, tokens, typed};
use crate::fixtures::{self, *};

fn tokenize(flags: &str) -> std::process::Command {
    aotload("tokenize", &fixtures::path(DEMO_TOKENIZER), flags)
}

#[test]
fn a_file_or_stdin_gives_the_same_prompt_however_it_was_saved() {
    let text = "Once upon\na tíme 😀";
    let expected = succeed(tokenize("--prompt").arg(text)).0;
    let wide = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}\r\n").encode_utf16().flat_map(unit).collect()
    };
    let narrow = [
        format!("{text}\n"),
        format!("\u{feff}{text}\n").replace('\n', "\r\n"),
        text.replace('\n', "\r"),
    ];
    for bytes in narrow
        .map(String::into_bytes)
        .into_iter()
        .chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)])
    {
        assert_eq!(succeed(tokenize("--prompt-file").arg(&scratch("p", &bytes).path)).0, expected);
        assert_eq!(succeed(tokenize("--prompt-file -").stdin(typed(&bytes))).0, expected);
        assert_eq!(succeed(tokenize("").stdin(typed(&bytes))).0, expected);
    }
    for bytes in [&b"caf\xe9"[..], b"a\0b\0"] {
        assert_refused(
            tokenize("").stdin(typed(bytes)),
            &["stdin is neither UTF-8", "save it as UTF-8"],
        );
    }
}

#[test]
fn a_stdin_that_stays_silent_is_not_waited_for() {
    let (silent, _writer) = std::io::pipe().unwrap();
    let (ids, notes) = succeed(tokenize("").stdin(silent));
    assert!(ids == succeed(&mut tokenize("")).0 && notes.contains("default prompt"));
}

#[test]
fn the_text_ends_before_a_stop_text_that_spans_tokens() {
    let story = || generate(&fixtures::path(DEMO), "--temperature 0 --prompt Once");
    let whole = command::json(&mut story())["text"].as_str().unwrap().to_owned();
    let stop = &whole[31..42];
    let report = command::json(story().args(["--stop", "never", "--stop", stop]));
    let expected = whole.split(stop).next().unwrap();
    assert_eq!((&report["text"], &report["stop_reason"]), (&json!(expected), &json!("stop")));
    assert_eq!(succeed(story().args(["--stop", stop])).0, format!("{expected}\n"));
}

#[test]
fn min_p_and_the_repetition_penalty_reach_the_sampler() {
    let run = |flags: &str| {
        tokens(&command::json(&mut generate(
            &fixtures::path(DYNAMIC),
            &format!("--prompt-ids 1,2 --max-new-tokens 20 {flags}"),
        )))
    };
    assert_eq!(run("--temperature 5 --min-p 1"), run("--temperature 0"));
    let distinct = |flags| std::collections::HashSet::<i32>::from_iter(run(flags)).len();
    assert!(
        distinct("--temperature 0") < 20
            && distinct("--temperature 0 --repetition-penalty 100") == 20
    );
}
