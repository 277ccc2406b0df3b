//! Where a prompt's text comes from.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;
use aotload::ByteSize;
use aotload_text::text_file;
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::terminal::failure::with_help;
use crate::terminal::logging::log;

/// torchchat's.
const DEFAULT: &str = "Hello, my name is";
/// A program that starts us may leave stdin open and never write to it.
const STDIN_PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };

#[derive(Args)]
#[group(id = "text", multiple = false)]
pub struct PromptArguments {
    /// The text to continue [default: what is piped in, or "Hello, my name is"]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// A file with the prompt, or - for stdin. Its last line end is left out
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl PromptArguments {
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.prompt_file.is_some()
    }

    pub fn text(&self) -> Result<String> {
        let read = |path: &Path| {
            let text = text_file::read(path)?;
            Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
        };
        match (&self.prompt, &self.prompt_file) {
            (Some(text), _) => Ok(text.clone()),
            (_, Some(path)) => read(path),
            _ if io::stdin().is_terminal() => Ok(DEFAULT.into()),
            _ if stdin_is_ready() => {
                read("-".as_ref()).map(|it| if it.is_empty() { DEFAULT.into() } else { it })
            }
            _ => {
                log(
                    "note: stdin is silent, so the default prompt is used; --prompt-file - waits for it",
                );
                Ok(DEFAULT.into())
            }
        }
    }
}

/// For a text that no context bounds. Encoding takes about a hundred times its size in memory.
pub fn check_size(text: &str, most_bytes: u64) -> Result<()> {
    if text.len() as u64 <= most_bytes {
        return Ok(());
    }
    let (len, limit) = (text.len(), ByteSize(most_bytes));
    Err(with_help(
        format!("the text has {len} bytes, and the limit is {limit}"),
        "give a part of it",
    ))
}

fn stdin_is_ready() -> bool {
    let stdin = io::stdin();
    let mut awaited = [PollFd::new(&stdin, PollFlags::IN)];
    poll(&mut awaited, Some(&STDIN_PATIENCE)).is_ok_and(|ready| ready > 0)
}
