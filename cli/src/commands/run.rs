//! `aotload run`

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use aotload::{LoadOptions, MemoryMonitor};
use clap::Args;

use super::{check_output, print_json};
use crate::arguments::artifact::LoadArguments;
use crate::arguments::checks::CheckArguments;
use crate::commands::tensor_file::{self, InputFile};
use crate::process::crash::{self, Suspect};
use crate::report::RunReport;
use crate::terminal::logging::log;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload run model.pt2 --inputs in.safetensors --outputs out.safetensors"
)]
pub struct Arguments {
    /// The inputs, called by their keywords, or "0", "1" and so on
    #[arg(long, value_name = "IN.safetensors")]
    inputs: PathBuf,

    /// Where to write the outputs, which are named in the same way
    #[arg(long, value_name = "OUT.safetensors")]
    outputs: PathBuf,

    /// Turn off the checks of the inputs' types and shapes
    #[arg(long)]
    no_input_checks: bool,

    #[command(flatten)]
    checks: CheckArguments,

    /// Makes the model's random operators repeatable [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,

    /// Print one JSON object, with the outputs' shapes and the figures
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (monitor, artifact) = (MemoryMonitor::start(), arguments.load.artifact());
    // Listing them opens the package once more, which inflates a compressed one.
    let files = match arguments.outputs.exists() {
        true => arguments.load.options()?.files_of(artifact)?,
        false => Vec::new(),
    };
    check_output(
        &arguments.outputs,
        files.iter().chain([&arguments.inputs]).map(PathBuf::as_path),
    )?;
    let file = InputFile::read(&arguments.inputs)?;
    let options = arguments.checks.options().check_inputs(!arguments.no_input_checks);
    // The file, and the tensors that are copied out of it.
    let options = options.set_aside(2 * fs::metadata(&arguments.inputs).map_or(0, |it| it.len()));
    let mut model =
        arguments.load.load(arguments.seed.into_iter().fold(options, LoadOptions::seed))?;
    // Only the load finds libtorch, and whatever that and the libraries of operators need.
    let maps = fs::read("/proc/self/maps")?;
    let names = maps
        .split(|&it| it == b'\n')
        .filter_map(|it| it.get(it.iter().position(|&it| it == b'/')?..));
    check_output(&arguments.outputs, names.map(|name| Path::new(OsStr::from_bytes(name))))?;
    let (inputs, is_named) = file.in_order_of(model.input_keys())?;
    crash::suspect(Suspect::Inputs);
    let started = Instant::now();
    let outputs = model.run(&inputs)?;
    let duration = started.elapsed();
    let names = (0..outputs.len())
        .map(|at| if is_named { model.output_keys()[at].clone() } else { at.to_string() });
    tensor_file::write(&arguments.outputs, names.zip(&outputs))?;

    let report = RunReport::new(&model, &outputs, duration, monitor.peaks());
    if arguments.json {
        print_json(&report)?;
    }
    log(&report);
    Ok(())
}
