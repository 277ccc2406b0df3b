//! Progress and remarks, which go to stderr.

use std::fmt;
use std::io::{self, Write};

use log::{Level, LevelFilter, Metadata, Record};

/// Unlike `eprintln!`, it does not panic if nobody is listening.
pub fn log(line: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// With control characters spelled out, so that a name cannot end a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let spell = |it: char| if it.is_control() { it.escape_debug().to_string() } else { it.into() };
    text.chars().map(spell).collect()
}

/// Shows what the engine and the server log. `AOTLOAD_TRACE` adds each choice of experts.
pub fn install() {
    if log::set_logger(&Logger).is_ok() {
        let traces = std::env::var_os("AOTLOAD_TRACE").is_some();
        log::set_max_level(if traces { LevelFilter::Trace } else { LevelFilter::Info });
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("aotload")
    }

    fn log(&self, record: &Record) {
        let prefix = match record.level() {
            _ if !self.enabled(record.metadata()) => return,
            Level::Error => "error: ",
            Level::Warn => "note: ",
            _ => "",
        };
        log(format_args!("{prefix}{}", record.args()));
    }

    fn flush(&self) {}
}
