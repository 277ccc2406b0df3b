//! The `aotload` command.

mod commands;
mod crash;
mod failure;
mod generation;
mod load_arguments;
mod progress;
mod report;

use std::env;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Run PyTorch AOTInductor artifacts (.so and .pt2) with no libtorch and no copy of the weights.
#[derive(Parser)]
#[command(name = "aotload", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream text from a language model, then report time and memory.
    Generate(commands::generate::Arguments),
}

fn main() -> ExitCode {
    // libgomp's default of 300,000 spins starves the team's own threads on a busy machine.
    if ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("GOMP_SPINCOUNT", "10000") };
    }
    crash::report_as_errors();
    let outcome = match Cli::parse().command {
        Command::Generate(arguments) => commands::generate::run(&arguments),
    };
    outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}
