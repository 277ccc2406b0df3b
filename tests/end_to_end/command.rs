//! Runs the real binary.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// `aotload generate ARTIFACT FLAGS`, with the flags split at spaces.
pub fn generate(artifact: &Path, flags: &str) -> Command {
    aotload("generate", artifact, flags)
}

pub fn inspect(artifact: &Path, flags: &str) -> Command {
    aotload("inspect", artifact, flags)
}

/// It finds no libtorch unless it is told of one.
pub fn aotload(subcommand: &str, artifact: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aotload"));
    for variable in [
        "AOTLOAD_LIBTORCH",
        "VIRTUAL_ENV",
        "CONDA_PREFIX",
        "PYTHONPATH",
        "HOME",
        "TORCHCHAT_MODELDIR",
        "AOTLOAD_API_KEY",
    ] {
        command.env_remove(variable);
    }
    command.env("PATH", "/absent/bin").arg(subcommand).arg(artifact).args(flags.split_whitespace());
    command
}

/// Stdout and stderr of a command that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{status}: {stderr}");
    (String::from_utf8(stdout).unwrap(), stderr)
}

/// A file for stdin.
pub fn typed(bytes: impl AsRef<[u8]>) -> std::fs::File {
    let file = crate::fixtures::scratch("stdin", bytes);
    std::fs::File::open(&file.path).unwrap()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json")).0).unwrap()
}

pub fn tokens(report: &Value) -> Vec<i32> {
    serde_json::from_value(report["tokens"].clone()).unwrap()
}

pub fn prompt_ids(tokens: &[i32]) -> String {
    format!("--prompt-ids {}", tokens.iter().map(i32::to_string).collect::<Vec<_>>().join(","))
}

/// The command prints nothing but one error that holds each of `phrases`, and exits with 1.
#[track_caller]
pub fn assert_refused(command: &mut Command, phrases: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert_eq!((status.code(), &stdout[..]), (Some(1), &b""[..]), "{stderr}");
    let mut lines = stderr.lines();
    assert!(lines.next().unwrap().starts_with("error: "), "{stderr}");
    assert!(lines.all(|line| line.starts_with("  help: ")), "{stderr}");
    for phrase in phrases {
        assert!(stderr.contains(phrase), "{phrase:?} is not in: {stderr}");
    }
}
