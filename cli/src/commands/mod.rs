//! One module for each command.

pub mod bench;
pub mod cache;
pub mod chat;
pub mod completions;
pub mod doctor;
pub mod export;
pub mod generate;
pub mod inspect;
pub mod perplexity;
pub mod run;
pub mod serve;
pub mod tokenize;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot write to stdout")
}

fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string(value)? + "\n"))
}

/// Refuses, before any work is done, a file that cannot be written or that is one of the inputs.
fn check_output<'a>(output: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    let is_input = inputs.into_iter().filter_map(identity).any(|it| Some(it) == identity(output));
    ensure!(!is_input, "writing {} would overwrite an input", output.display());
    ensure!(!output.is_dir(), "{} is a folder", output.display());
    ensure!(
        output.with_file_name(".").is_dir(),
        "the folder of {} does not exist",
        output.display()
    );
    Ok(())
}
