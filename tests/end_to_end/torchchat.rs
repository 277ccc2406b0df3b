//! torchchat's command lines.

use std::fs;
use std::process::Command;

use crate::command::{aotload, assert_refused, succeed, typed};
use crate::fixtures::{self, *};

/// With the artifact far from its tokenizer, which is where torchchat would have put it.
fn torchchat(verb: &str, flags: &str) -> (Command, Scratch) {
    let artifact = scratch("llama3.1.pt2", read(DEMO));
    let home = artifact.path.with_file_name("home");
    let folder = home.join(".torchchat/model-cache/meta-llama/Meta-Llama-3.1-8B-Instruct");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("tokenizer.model"), read(DEMO_TOKENIZER)).unwrap();
    let mut command = aotload(verb, "llama3.1".as_ref(), flags);
    command.arg("--dso-path").arg(&artifact.path).env("HOME", home);
    (command, artifact)
}

#[test]
fn the_tokenizer_is_found_by_the_models_name_and_export_flags_get_a_note_each() {
    let flags = "--prompt Once --seed 4 --device fast";
    let expected = succeed(&mut aotload("generate", &fixtures::path(DEMO), flags)).0;
    let (mut command, _files) =
        torchchat("generate", &format!("{flags} --compile --dtype bf16 --quantize {{}} -v"));
    let (text, notes) = succeed(&mut command);
    assert_eq!(text, expected);
    assert_eq!(notes.lines().filter(|line| line.starts_with("note: --")).count(), 4, "{notes}");
    assert!(notes.contains("--compile is for torch.compile"), "{notes}");
}

#[test]
fn a_missing_tokenizer_is_reported_in_torchchats_folder() {
    let (mut command, _files) = torchchat("generate", "--model-directory /absent");
    assert_refused(&mut command, &["or in /absent/meta-llama/Meta-Llama-3.1-8B-Instruct"]);
}

#[test]
fn samples_follow_each_others_seeds() {
    let run = |flags: &str| {
        succeed(&mut aotload("generate", &fixtures::path(DEMO), &format!("--prompt Once {flags}")))
            .0
    };
    assert_eq!(run("--seed 5 --num-samples 2"), run("--seed 5") + &run("--seed 6"));
}

#[test]
fn chat_is_a_command_and_a_flag() {
    let answer = |verb, flags: &str| {
        let (mut command, _files) =
            torchchat(verb, &format!("--seed 1 --max-new-tokens 9 {flags}"));
        succeed(command.stdin(typed("Once\n/bye\nnever read\n")))
    };
    let (expected, _) = answer("chat", "");
    assert_eq!(expected.lines().count(), 1);
    for (flags, has_prompt) in [("--chat", false), ("--chat --prompt Hello", true)] {
        let (found, notes) = answer("generate", flags);
        assert_eq!((&found, notes.contains("the prompt is ignored")), (&expected, has_prompt));
    }
}

#[test]
fn what_would_change_the_result_is_refused() {
    let (mut command, _files) = torchchat("generate", "--image-prompts dog.jpg");
    assert_refused(&mut command, &["--image-prompts is not supported"]);
    assert_eq!(torchchat("inspect", "").0.output().unwrap().status.code(), Some(2));
}
