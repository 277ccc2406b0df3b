//! The `aotload` command.

// It is allowed for signals, the environment, the page cache and running an artifact's code.
#![deny(unsafe_code)]

mod bench;
mod chat;
mod command_line;
mod commands;
mod crash;
mod failure;
mod generation;
mod language_arguments;
mod load_arguments;
mod memory;
mod progress;
mod prompt_arguments;
mod python;
mod report;
mod server;
mod spin_count;
mod tensor_file;
mod text_file;
mod tokenizer;
mod torchchat;

use std::process::ExitCode;

use clap::Parser;
use command_line::CommandLine;

fn main() -> ExitCode {
    #[expect(unsafe_code)]
    // SAFETY: no other thread exists yet.
    unsafe {
        spin_count::lower();
    }
    crash::report_as_errors();
    match CommandLine::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(&error),
    }
}
