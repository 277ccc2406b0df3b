//! `aotload run`

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use aotload::{LoadOptions, MemoryMonitor};
use clap::Args;

use super::{check_output, print_json};
use crate::load_arguments::LoadArguments;
use crate::logging::log;
use crate::report::RunReport;
use crate::tensor_file;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload run model.pt2 --inputs in.safetensors --outputs out.safetensors"
)]
pub struct Arguments {
    /// The inputs, called "0", "1" and so on
    #[arg(long, value_name = "IN.safetensors")]
    inputs: PathBuf,

    /// Where to write the outputs, which are named in the same way
    #[arg(long, value_name = "OUT.safetensors")]
    outputs: PathBuf,

    /// Turn off the artifact's own checks, which refuse size 1 in a dynamic dimension
    #[arg(long)]
    no_input_checks: bool,

    /// Print one JSON object, with the outputs' shapes and the figures
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (monitor, artifact) = (MemoryMonitor::start(), arguments.load.artifact());
    check_output(
        &arguments.outputs,
        [artifact, &arguments.inputs].into_iter().chain(arguments.load.weights()),
    )?;
    let inputs = tensor_file::read(&arguments.inputs)?;
    let mut model =
        arguments.load.load(LoadOptions::new().check_inputs(!arguments.no_input_checks))?;
    if !arguments.no_input_checks && !model.report().checks_inputs {
        log(format_args!(
            "warning: {} has no input checks, so a wrong type or shape gives wrong numbers or a crash",
            artifact.display()
        ));
    }
    let started = Instant::now();
    let outputs = model.run(&inputs)?;
    let duration = started.elapsed();
    tensor_file::write(&arguments.outputs, &outputs)?;

    let report = RunReport::new(&model, &outputs, duration, monitor.peaks());
    if arguments.json {
        print_json(&report)?;
    }
    log(&report);
    Ok(())
}
