//! Errors as the user sees them: what is wrong, then what to do.

use std::fmt;
use std::io;
use std::process::ExitCode;

use crate::terminal::logging::log;

/// An error that knows a way out.
#[derive(Debug)]
struct Advised {
    problem: String,
    help: String,
}

impl fmt::Display for Advised {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.problem)
    }
}

pub fn with_help(problem: impl Into<String>, help: impl Into<String>) -> anyhow::Error {
    anyhow::Error::msg(Advised { problem: problem.into(), help: help.into() })
}

pub fn help_for(error: &anyhow::Error) -> Option<String> {
    (error.downcast_ref().and_then(aotload::Error::help))
        .or_else(|| error.downcast_ref().and_then(aotload_engine::Error::help))
        .or_else(|| error.downcast_ref().and_then(aotload_text::Error::help).map(String::from))
        .or_else(|| error.downcast_ref::<Advised>().map(|advised| advised.help.clone()))
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    // The reader has all that it wants, as with `| head`.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    log(format_args!("error: {error:#}"));
    if let Some(help) = help_for(error) {
        log(format_args!("  help: {help}"));
    }
    ExitCode::FAILURE
}
