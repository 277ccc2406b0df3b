//! One module for each command.

pub mod bench;
pub mod generate;

use std::io::{self, Write};

use anyhow::{Context, Result};

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot write to stdout")
}
