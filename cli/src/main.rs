//! The `aotload` command.

// It is allowed for signals, the environment, the page cache and running an artifact's code.
#![deny(unsafe_code)]

mod bench;
mod cache_folder;
mod check_arguments;
mod command_line;
mod commands;
mod crash;
mod exporter;
mod failure;
mod hub;
mod language_arguments;
mod load_arguments;
mod logging;
mod message_reader;
mod model_cache;
mod model_source;
mod progress;
mod prompt_arguments;
mod python;
mod report;
mod sampling_arguments;
mod spin_count;
mod template_arguments;
mod tensor_file;
mod torchchat;
mod writing;

use std::process::ExitCode;

use command_line::CommandLine;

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
