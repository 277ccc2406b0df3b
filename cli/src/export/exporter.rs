//! Starts the exporter, which is Python inside the binary.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::export::python::Python;
use crate::process::crash::Interruption;

/// Names and contents, as `build.rs` lists them.
const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/exporter.rs"));

/// The exporter is a zip on stdin, so it leaves no file behind. A supplement comes before the
/// environment, whose transformers may be too old.
const START: &str = "\
import runpy, sys
sys.path[:] = ['/proc/self/fd/0', *sys.argv[2:], *filter(None, sys.path)]
runpy.run_module('aotload_export', run_name='__main__')";

/// Raise it with each fix that changes what a package answers. The cache then exports again.
pub const VERSION: u32 = 1;

pub const QUANTIZATIONS: [&str; 2] = ["int8", "int4"];

pub fn dtype(text: &str) -> Result<&'static str, &'static str> {
    match text {
        "bf16" | "bfloat16" => Ok("bf16"),
        "fp16" | "f16" | "float16" | "half" => Ok("fp16"),
        "fp32" | "f32" | "float32" | "float" => Ok("fp32"),
        _ => Err("expected bf16, fp16 or fp32"),
    }
}

pub fn context(text: &str) -> Result<u32, &'static str> {
    let tokens = text.parse().ok().filter(|tokens| (4..=1 << 24).contains(tokens));
    tokens.ok_or("expected a number from 4 to 16777216")
}

/// What makes one package of a checkpoint differ from another.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Options {
    pub format: u8,
    pub dtype: String,
    pub quantize: Option<String>,
    pub context: Option<u32>,
    /// Its architecture, in the cache. A record with none must keep its hash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
}

/// The arguments of `export` in `export.py`.
#[derive(Serialize)]
pub struct ExportJob<'a> {
    pub model: &'a str,
    pub revision: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<&'a str>,
    pub output: &'a Path,
    pub device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<&'a str>,
    #[serde(skip)]
    pub options: &'a Options,
    /// The output is the cache's, so the last line need not name it.
    pub quiet_output: bool,
}

impl ExportJob<'_> {
    pub fn command(&self, python: &Python) -> Result<Command> {
        let mut job = serde_json::to_value(self).context("the output's path is not UTF-8")?;
        let Options { dtype, quantize, context, .. } = self.options;
        (job["dtype"], job["quantize"]) = (json!(dtype), json!(quantize));
        (job["context"], job["version"]) = (json!(context), json!(VERSION));
        let mut zip =
            ZipWriter::new(tempfile::tempfile().context("the temporary folder cannot be written")?);
        for (name, bytes) in FILES {
            let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
            zip.start_file(name, stored)?;
            zip.write_all(bytes)?;
        }
        let mut command = Command::new(&python.program);
        command.args(["-c", START, &job.to_string()]).args(&python.supplement).stdin(zip.finish()?);
        // The exporter asks it whether the package will run.
        command.env("AOTLOAD_PROGRAM", std::env::current_exe()?);
        Ok(command)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// Runs a job's command as a child, which writes only to stderr and does not outlive this process.
pub fn run(mut command: Command) -> Result<()> {
    /// A terminal's Ctrl-C reaches the child too, and a second signal would cut its cleanup short.
    const PATIENCE: Duration = Duration::from_secs(2);

    #[expect(unsafe_code)]
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?));
    }
    let child = command.stdout(io::stderr()).spawn();
    let mut child =
        child.with_context(|| format!("{} cannot be started", command.get_program().display()))?;
    let (interruption, mut since) = (Interruption::await_one(), None);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // Again and again, since Python makes an exception of a signal, and that can be swallowed.
        if interruption.has_come() && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            kill_process(Pid::from_child(&child), Signal::TERM)?;
            since = None;
        }
        thread::sleep(Duration::from_millis(20));
    };
    ensure!(!interruption.has_come(), Interrupted);
    ensure!(status.success(), "the exporter ended with {status}");
    Ok(())
}
