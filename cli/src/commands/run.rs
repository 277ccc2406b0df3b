//! `aotload run`

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use aotload::{LoadOptions, MemoryMonitor, Model, Profile};
use clap::Args;

use super::{check_output, print_json};
use crate::arguments::artifact::LoadArguments;
use crate::arguments::checks::CheckArguments;
use crate::arguments::profile::ProfileArguments;
use crate::process::crash::{self, Suspect};
use crate::report::RunReport;
use crate::tensors::file::{self, InputFile};
use crate::tensors::peer::{self, Comparison, Staged};
use crate::tensors::seeded;
use crate::terminal::logging::log;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  aotload run model.pt2 --inputs in.safetensors --outputs out.safetensors\n  aotload run model.pt2 --against-torch python3 --profile"
)]
pub struct Arguments {
    /// The inputs, called by their keywords, or "0", "1" and so on [default: seeded ones that fit]
    #[arg(long, value_name = "IN.safetensors")]
    inputs: Option<PathBuf>,

    /// Where to write the outputs, which are named in the same way
    #[arg(long, value_name = "OUT.safetensors")]
    outputs: Option<PathBuf>,

    /// Compare the outputs with those of PyTorch's own loader, with this Python
    #[arg(long, value_name = "PYTHON")]
    against_torch: Option<PathBuf>,

    /// The largest difference that passes, as a share of an output's largest value [default: by the model's types]
    #[arg(long, value_name = "SHARE", requires = "against_torch", value_parser = share)]
    tolerance: Option<f64>,

    #[command(flatten)]
    profile: ProfileArguments,

    /// Turn off the checks of the inputs' types and shapes
    #[arg(long)]
    no_input_checks: bool,

    #[command(flatten)]
    checks: CheckArguments,

    /// Makes the model's random operators repeatable, and chooses the seeded inputs [default: random, and for those 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,

    /// Print one JSON object, with the outputs' shapes and the figures
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it: &f64| it.is_finite() && *it >= 0.0)
        .ok_or("give a number such as 1e-4")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let monitor = MemoryMonitor::start();
    let (mut model, file) = arguments.load()?;
    let seed = arguments.seed.unwrap_or(0);
    let (inputs, is_named) = match &file {
        Some(file) => file.in_order_of(&model)?,
        None => (seeded::inputs_for(&model, seed)?, true),
    };
    if file.is_none() {
        let kinds =
            Vec::from_iter(inputs.iter().map(|it| format!("{} {:?}", it.dtype(), it.shape())));
        log(format_args!(
            "note: with no --inputs, they are random from seed {seed}: {}",
            kinds.join(", ")
        ));
    }
    // The call may change the inputs.
    let folder = arguments.against_torch.as_ref().map(|_| tempfile::tempdir()).transpose()?;
    let staged =
        folder.as_ref().map(|it| Staged::inputs(&model, &inputs, it.path())).transpose()?;
    crash::suspect(Suspect::Inputs);
    let started = Instant::now();
    let outputs = model.run(&inputs)?;
    let mut report = RunReport::new(&model, &outputs, started.elapsed(), monitor.peaks());
    if let Some(path) = &arguments.outputs {
        let name =
            |at: usize| if is_named { model.output_keys()[at].clone() } else { at.to_string() };
        file::write(path, (0..outputs.len()).map(name).zip(&outputs))?;
    }
    if let (Some(python), Some(folder), Some(staged)) = (&arguments.against_torch, &folder, staged)
    {
        let loaded = (&model, &arguments.load.loading);
        let found = peer::compare(python, loaded, (folder.path(), staged), &outputs, seed)?;
        let tolerance = arguments
            .tolerance
            .unwrap_or(peer::usual_tolerance(&model, inputs.iter().chain(&outputs)));
        report.against_torch = Some(Comparison { tolerance, ..found });
    }
    // A first call also waits for the weights to be read and for its memory.
    if model.take_profile().is_some() {
        model.run(&inputs)?;
    }
    let profile = model.take_profile();
    report.profile = profile.as_ref().map(Profile::to_json);
    if arguments.json {
        print_json(&report)?;
    }
    log(&report);
    arguments.profile.show(profile.as_ref())?;
    let differing = report.against_torch.as_ref().map_or(0, Comparison::failures);
    ensure!(differing == 0, "{differing} of {} outputs differ from torch's", outputs.len());
    Ok(())
}

impl Arguments {
    /// No output may replace a file that the run reads.
    fn load(&self) -> Result<(Model, Option<InputFile<'_>>)> {
        self.profile.check()?;
        if let Some(outputs) = &self.outputs {
            // Listing them opens the package once more, which inflates a compressed one.
            let files = if outputs.exists() {
                self.load.options()?.files_of(self.load.artifact())?
            } else {
                Vec::new()
            };
            check_output(outputs, files.iter().chain(&self.inputs).map(PathBuf::as_path))?;
        }
        let file = self.inputs.as_deref().map(InputFile::read).transpose()?;
        let options = self
            .checks
            .options()
            .check_inputs(!self.no_input_checks)
            .profile(self.profile.is_given());
        // The file, and the tensors that are copied out of it.
        let file_bytes = self
            .inputs
            .iter()
            .filter_map(|it| fs::metadata(it).ok())
            .map(|it| it.len())
            .sum::<u64>();
        // torch can draw the same numbers only from the same seed.
        let seed = self.seed.or(self.against_torch.as_ref().map(|_| 0));
        let model = self
            .load
            .load(seed.into_iter().fold(options.set_aside(2 * file_bytes), LoadOptions::seed))?;
        if let Some(outputs) = &self.outputs {
            // Only the load finds libtorch, and whatever that and the libraries of operators need.
            let maps = fs::read("/proc/self/maps")?;
            let names = maps
                .split(|&it| it == b'\n')
                .filter_map(|it| it.get(it.iter().position(|&it| it == b'/')?..));
            check_output(outputs, names.map(|name| Path::new(OsStr::from_bytes(name))))?;
        }
        Ok((model, file))
    }
}
