//! The commands that there are. Each one's arguments are in its own module.

use std::error::Error;
use std::ffi::OsString;
use std::num::{IntErrorKind, ParseIntError};
use std::process;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::bench;
use crate::commands;
use crate::terminal::logging::log;

const EXAMPLES: &str = "\
Examples:
  aotload chat HuggingFaceTB/SmolLM2-135M-Instruct
  aotload export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pt2";

/// Run PyTorch AOTInductor artifacts (.so and .pt2) with no Python and no copy of the weights.
#[derive(Parser)]
#[command(name = "aotload", version, after_help = EXAMPLES)]
pub struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a language model, an embedding model or a reranker from Hugging Face into a package that needs nothing else.
    Export(commands::export::Arguments),
    /// Talk to a language model.
    Chat(commands::chat::Arguments),
    /// Serve models from one memory budget, with OpenAI's API and KServe's.
    #[command(alias = "server")]
    Serve(commands::serve::Arguments),
    /// Stream text from a language model, then report time and memory.
    Generate(commands::generate::Arguments),
    /// Score a text, and show what quantizing a model has lost.
    Perplexity(commands::perplexity::Arguments),
    /// Print the ids of a prompt or of a conversation.
    Tokenize(commands::tokenize::Arguments),
    /// Call a model once, with safetensors in and out.
    Run(commands::run::Arguments),
    /// Describe an artifact, and say whether it runs here, without running it.
    Inspect(commands::inspect::Arguments),
    /// Measure the time and memory of loads, each in a fresh process.
    Bench(commands::bench::Arguments),
    /// Check aotload's kernels on this CPU and GPU, and print what a bug report needs.
    Doctor(commands::doctor::Arguments),
    /// List or delete the models that were exported on demand.
    Cache(commands::cache::Arguments),
    /// Print the script that makes a shell complete these commands.
    Completions(commands::completions::Arguments),
    #[command(hide = true)]
    BenchSample(bench::sample::Arguments),
}

impl CommandLine {
    /// Ends the process after printing help, or after wrong usage.
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Self {
        Self::try_parse_from(words).unwrap_or_else(|error| {
            let Some(message) = in_plain_words(&error) else { error.exit() };
            log(message.trim_end());
            process::exit(error.exit_code())
        })
    }

    pub fn run(&self) -> Result<()> {
        match &self.command {
            Command::Export(arguments) => commands::export::run(arguments),
            Command::Chat(arguments) => commands::chat::run(arguments),
            Command::Serve(arguments) => commands::serve::run(arguments),
            Command::Generate(arguments) => commands::generate::run(arguments),
            Command::Perplexity(arguments) => commands::perplexity::run(arguments),
            Command::Tokenize(arguments) => commands::tokenize::run(arguments),
            Command::Run(arguments) => commands::run::run(arguments),
            Command::Inspect(arguments) => commands::inspect::run(arguments),
            Command::Bench(arguments) => commands::bench::run(arguments),
            Command::Doctor(arguments) => commands::doctor::run(arguments),
            Command::Cache(arguments) => commands::cache::run(arguments),
            Command::Completions(arguments) => {
                commands::completions::run(arguments, &Self::command())
            }
            Command::BenchSample(arguments) => bench::sample::run(arguments),
        }
    }
}

/// clap refuses a number in Rust's notation, such as "0 is not in 1..=8".
fn in_plain_words(error: &clap::Error) -> Option<String> {
    let cause = error.source()?;
    let text = cause.to_string();
    let plain = match cause.downcast_ref().map(ParseIntError::kind) {
        Some(IntErrorKind::PosOverflow) => "the number is too large".into(),
        Some(IntErrorKind::NegOverflow) => "the number is too small".into(),
        Some(_) => "expected a whole number".into(),
        None => {
            let (least, most) = text.split_once(" is not in ")?.1.split_once("..")?;
            format!("expected a number from {least} to {}", most.trim_start_matches('='))
        }
    };
    Some(error.to_string().replace(&format!(": {text}"), &format!(": {plain}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flag_refuses_a_number_in_rusts_words() {
        let mut reworded = Vec::new();
        for command in CommandLine::command().get_subcommands() {
            for flag in command.get_arguments().filter_map(|it| it.get_long()) {
                for value in ["0", "-1", "1.5", "", "70000", "5000000000", &"9".repeat(30)] {
                    let words = ["aotload", command.get_name(), &format!("--{flag}={value}")];
                    let Err(error) = CommandLine::try_parse_from(words) else { continue };
                    let plain = in_plain_words(&error);
                    let message = plain.clone().unwrap_or(error.to_string());
                    let first = message.lines().next().unwrap().replace("...", "");
                    let jargon = ["..", "digit", "target type", "parse integer"];
                    assert!(!jargon.iter().any(|it| first.contains(it)), "{message}");
                    reworded.extend(plain.map(|_| first));
                }
            }
        }
        let expected =
            "error: invalid value '0' for '--threads <N>': expected a number from 1 to 1024";
        assert!(reworded.iter().any(|it| it == expected), "{reworded:?}");
    }

    /// The lines under the heading of the examples, in what `--help` prints.
    fn examples(command: &clap::Command) -> Vec<String> {
        let help = command.clone().term_width(0).render_long_help().to_string();
        let from_heading = help.lines().skip_while(|line| !line.starts_with("Example"));
        let lines = Vec::from_iter(from_heading.skip(1).map(String::from));
        assert!(!lines.is_empty(), "{} has no example", command.get_name());
        lines
    }

    /// The name of the command that `aotload` would run, if the example were typed into bash.
    fn command_run_by(example: &str) -> String {
        let script =
            format!(r#"exec 3>&1; aotload() {{ printf '%s\n' aotload "$@" >&3; }}; {example}"#);
        let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        let words = String::from_utf8(output.stdout).unwrap();
        match CommandLine::command().try_get_matches_from(words.lines()) {
            Ok(matches) => matches.subcommand_name().unwrap().into(),
            Err(error) => panic!("{example}\n{error}"),
        }
    }

    #[test]
    fn every_visible_command_has_examples_of_itself_that_parse() {
        for command in CommandLine::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            for example in examples(command) {
                assert_eq!(command_run_by(&example), command.get_name());
            }
        }
    }

    #[test]
    fn the_artifact_is_not_listed_among_a_topics_flags() {
        for command in CommandLine::command().get_subcommands() {
            for argument in command.get_positionals() {
                assert_eq!(argument.get_help_heading(), None, "{}", command.get_name());
            }
        }
    }

    #[test]
    fn the_top_level_shows_how_to_get_started() {
        let examples = examples(&CommandLine::command());
        assert_eq!(
            Vec::from_iter(examples.iter().map(|it| command_run_by(it))),
            ["chat", "export"]
        );
    }
}
