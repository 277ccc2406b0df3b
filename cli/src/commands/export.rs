//! `aotload export`

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use aotload::Device;
use clap::{Args, ValueHint};

use super::check_output;
use crate::export::checkpoint::Checkpoint;
use crate::export::exporter::{self, ExportJob, Options};
use crate::export::hub::{self, Failure};
use crate::export::python::Search;
use crate::terminal::failure::with_help;

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pt2"
)]
pub struct Arguments {
    /// A name on Hugging Face, or a folder with config.json and safetensors, or with a LoRA adapter
    #[arg(value_hint = ValueHint::DirPath)]
    model: String,

    /// The package to write
    #[arg(short, long, value_name = "OUT.pt2", alias = "output-aoti-package-path")]
    output: PathBuf,

    /// There is only one, which scripts may name
    #[arg(long, hide = true, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2))]
    format: u8,

    /// A branch, tag or commit on Hugging Face [default: main]
    #[arg(long, value_name = "R", value_parser = hub::revision)]
    revision: Option<String>,

    /// A LoRA adapter to merge into the weights: a folder, or a name on Hugging Face
    #[arg(long, value_name = "PATH", value_hint = ValueHint::DirPath)]
    adapter: Option<String>,

    /// What it will run on: cpu, cuda or cuda:N. The export needs that device too
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// The CPUs that it will run on: any with AVX2, or only those like this one [default: x86-64-v3]
    #[arg(long, value_parser = ["x86-64-v3", "native"])]
    cpu: Option<String>,

    /// The type of a language model's weights and KV cache
    #[arg(long, default_value = "bf16", value_parser = exporter::dtype, value_name = "bf16|fp16|fp32")]
    dtype: &'static str,

    /// The context, in tokens [default: the model's own]
    #[arg(long, value_name = "N", value_parser = exporter::context)]
    max_seq_length: Option<u32>,

    /// Keep the weights in fewer bits
    #[arg(long, value_parser = exporter::QUANTIZATIONS)]
    quantize: Option<String>,

    /// A Python that has PyTorch [default: the active one, or else one that is set up with uv]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

/// The process becomes the exporter, so signals reach that, and its status is ours.
pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments {
        model,
        output,
        format,
        revision,
        adapter,
        device,
        cpu,
        dtype,
        max_seq_length,
        quantize,
        python,
    } = arguments;
    ensure!(
        output.extension().is_some_and(|it| it == "pt2"),
        "{} must end in .pt2",
        output.display()
    );
    check_output(output, [])?;
    if *format == 1 {
        return Err(with_help(
            "format 1 is no longer written",
            "leave out --format; for a package that PyTorch loads, use torch._inductor.aoti_compile_and_package, as docs/export.md shows",
        ));
    }
    let source = Checkpoint::to_export(model)?;
    source.check(revision.as_deref())?;
    let adapter = adapter.as_deref().map(Checkpoint::to_export).transpose()?;
    let python = Search::start(python.as_deref(), *device)?;
    if let Checkpoint::Hub(name) = &source {
        let revision = revision.as_deref().unwrap_or(hub::MAIN);
        match hub::commit_of(name, revision) {
            Err(_) if hub::downloaded(name, revision).is_some() => {}
            // Python has its own certificates and settings, so it may get through.
            Err(Failure::Unreachable(_)) if !python.would_install_torch() => {}
            outcome => drop(outcome?),
        }
    }
    let options = Options {
        format: *format,
        dtype: dtype.to_string(),
        quantize: quantize.clone(),
        context: *max_seq_length,
        gpu: None,
    };
    let job = ExportJob {
        model: source.text(),
        revision: revision.as_deref(),
        adapter: adapter.as_ref().map(Checkpoint::text),
        output,
        device: device.to_string(),
        cpu: cpu.as_deref(),
        options: &options,
        quiet_output: false,
    };
    let mut command = job.command(&python.finish()?)?;
    Err(command.exec())
        .with_context(|| format!("{} cannot be started", command.get_program().display()))
}
