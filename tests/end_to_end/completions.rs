//! `aotload completions`

use std::fs;
use std::process::Command;

use crate::command::{aotload, succeed};
use crate::fixtures::scratch;
use crate::terminal::Terminal;

fn completions(shell: &str) -> Command {
    aotload("completions", shell.as_ref(), "")
}

/// Types each start into bash, presses Tab, and expects the line that goes with it.
fn assert_bash_completes(cases: &[(&str, &str)]) {
    let script = scratch("script", succeed(&mut completions("bash")).0);
    let folder = script.path.parent().unwrap();
    fs::create_dir(folder.join("my models")).unwrap();
    fs::write(folder.join("my models/llama.pt2"), "").unwrap();
    let mut bash = Command::new("bash");
    bash.args(["--norc", "--noprofile"]).current_dir(folder);
    bash.env("INPUTRC", "/dev/null").env("HISTFILE", "").env("PS1", "ready> ");
    let mut terminal = Terminal::start(bash);
    terminal.await_text("ready> ");
    terminal.press("source ./script; aotload() { echo \"got\"\":$*:\"\"end\"; }\n");
    for (start, expected) in cases {
        terminal.await_text("ready> ");
        terminal.press(&format!("aotload {start}\t\n"));
        terminal.await_text("got:");
        assert_eq!(terminal.await_text(":end"), format!("{expected}:end"));
    }
    terminal.await_text("ready> ");
    terminal.press("exit 0\n");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn bash_completes_commands_flags_and_values() {
    assert_bash_completes(&[
        ("gen", "generate"),
        ("generate model.pt2 --temp", "generate model.pt2 --temperature"),
        ("serve model.pt2 --backend lib", "serve model.pt2 --backend libtorch"),
        ("completions z", "completions zsh"),
        // bench-sample and --pte-path are hidden.
        ("ben\t--plo", "bench --plot"),
        ("generate --pt", "generate --pt"),
    ]);
}

#[test]
fn bash_completes_paths_through_folders_with_spaces() {
    assert_bash_completes(&[
        ("inspect my\tl", "inspect my models/llama.pt2"),
        ("generate --dso-path my\tl", "generate --dso-path my models/llama.pt2"),
    ]);
}

#[test]
fn every_shell_is_offered_only_what_the_help_shows() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = succeed(&mut completions(shell)).0;
        for shown in ["tokenize", "max-new-tokens", "aoti-package-path"] {
            assert!(script.contains(shown), "{shell} lacks {shown}");
        }
        for hidden in ["bench-sample", "pte-path", "compile-prefill"] {
            assert!(!script.contains(hidden), "{shell} has {hidden}");
        }
    }
}

#[test]
fn a_reader_that_has_left_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(succeed(completions("zsh").stdout(writer)).1, "");
}
