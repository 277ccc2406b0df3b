//! The `aotload` command.

mod bench;
mod chat;
mod commands;
mod crash;
mod failure;
mod generation;
mod language_arguments;
mod load_arguments;
mod progress;
mod prompt_arguments;
mod python;
mod report;
mod server;
mod tensor_file;
mod text_file;
mod tokenizer;
mod torchchat;

use std::env;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Parser, Subcommand};

/// Run PyTorch AOTInductor artifacts (.so and .pt2) with no Python and no copy of the weights.
#[derive(Parser)]
#[command(name = "aotload", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a language model from Hugging Face into a package that needs nothing else.
    Export(commands::export::Arguments),
    /// Talk to a language model.
    Chat(commands::chat::Arguments),
    /// Serve a language model with OpenAI's API.
    #[command(alias = "server")]
    Serve(commands::serve::Arguments),
    /// Stream text from a language model, then report time and memory.
    Generate(commands::generate::Arguments),
    /// Print the ids of a prompt or of a conversation.
    Tokenize(commands::tokenize::Arguments),
    /// Call a model once, with safetensors in and out.
    Run(commands::run::Arguments),
    /// Describe an artifact, and say whether it runs here, without running it.
    Inspect(commands::inspect::Arguments),
    /// Measure the time and memory of loads, each in a fresh process.
    Bench(commands::bench::Arguments),
    #[command(hide = true)]
    BenchSample(bench::sample::Arguments),
}

/// libtorch computes on libgomp, whose default of 300,000 spins starves its own threads on a busy
/// machine.
const SPIN_COUNT: &str = "GOMP_SPINCOUNT";
static SPIN_COUNT_IS_OURS: AtomicBool = AtomicBool::new(false);

/// Whether we set the variable, and not the user. Another program must then not inherit it.
fn spin_count_is_ours() -> bool {
    SPIN_COUNT_IS_OURS.load(Ordering::Relaxed)
}

fn main() -> ExitCode {
    if [SPIN_COUNT, "OMP_WAIT_POLICY"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var(SPIN_COUNT, "10000") };
        SPIN_COUNT_IS_OURS.store(true, Ordering::Relaxed);
    }
    crash::report_as_errors();
    let outcome = match Cli::parse().command {
        Command::Generate(arguments) => commands::generate::run(&arguments),
        Command::Export(arguments) => commands::export::run(&arguments),
        Command::Chat(arguments) => commands::chat::run(&arguments),
        Command::Serve(arguments) => commands::serve::run(&arguments),
        Command::Tokenize(arguments) => commands::tokenize::run(&arguments),
        Command::Run(arguments) => commands::run::run(&arguments),
        Command::Inspect(arguments) => commands::inspect::run(&arguments),
        Command::Bench(arguments) => commands::bench::run(&arguments),
        Command::BenchSample(arguments) => bench::sample::run(&arguments),
    };
    outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}
