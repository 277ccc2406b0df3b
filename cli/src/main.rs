//! The `aotload` command.

// It is allowed for signals, the environment, the page cache and running an artifact's code.
#![deny(unsafe_code)]

mod arguments;
mod bench;
mod command_line;
mod commands;
mod export;
#[cfg(test)]
mod flags_page;
mod process;
mod report;
mod tensors;
mod terminal;
mod torchchat;

use std::process::ExitCode;

use command_line::CommandLine;
use process::{crash, spin_count};
use terminal::{failure, logging};

fn main() -> ExitCode {
    #[expect(unsafe_code)]
    // SAFETY: no other thread exists yet.
    unsafe {
        spin_count::lower();
    }
    logging::install();
    crash::report_as_errors();
    match CommandLine::read(std::env::args_os()).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(&error),
    }
}
