//! `--profile`

use std::fs::File;
use std::io::{BufWriter, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aotload::Profile;
use clap::Args;

use crate::terminal::logging::log;

const TRACE_START: &[u8] = b"{\"traceEvents\"";

#[derive(Args, Clone)]
pub struct ProfileArguments {
    /// Show the time of each operator and kernel, and with a file also write a trace for Perfetto
    #[arg(id = "trace", long = "profile", value_name = "TRACE.json", value_parser = trace_file)]
    profile: Option<Option<PathBuf>>,
}

/// As in torchchat, a name gets `.json` if it lacks that. `--profile model.pt2` is a slip.
fn trace_file(text: &str) -> Result<PathBuf, &'static str> {
    match text.ends_with(".json") {
        true => Ok(text.into()),
        false if Path::new(text).is_file() => Err("that is no trace; put --profile after it"),
        false => Ok(format!("{text}.json").into()),
    }
}

impl ProfileArguments {
    pub fn is_given(&self) -> bool {
        self.profile.is_some()
    }

    /// Refuses, before any work is done, a trace that would replace anything but an earlier one.
    pub fn check(&self) -> Result<()> {
        if let Some(Some(path)) = &self.profile {
            ensure!(
                path.with_file_name(".").is_dir(),
                "the folder of {} does not exist",
                path.display()
            );
            let mut start = Vec::new();
            let read = || File::open(path)?.take(TRACE_START.len() as u64).read_to_end(&mut start);
            let is_free = !path.exists()
                || (path.is_file() && { read }().is_ok() && TRACE_START.starts_with(&start));
            ensure!(is_free, "{} is no earlier trace, so it is not overwritten", path.display());
        }
        Ok(())
    }

    pub fn show(&self, profile: Option<&Profile>) -> Result<()> {
        let Some(profile) = profile else { return Ok(()) };
        log(format_args!("\n{profile}"));
        let Some(Some(path)) = &self.profile else { return Ok(()) };
        let written = File::create(path).and_then(|file| profile.write_trace(BufWriter::new(file)));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
