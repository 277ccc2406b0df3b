//! `aotload export`

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use aotload::Device;
use clap::{Args, ValueHint};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::check_output;
use crate::failure::with_help;
use crate::python::Python;

macro_rules! modules {
    ($($name:literal)*) => {
        [$((concat!("aotload_export/", $name, ".py"), include_str!(concat!("../../export/aotload_export/", $name, ".py")))),*]
    };
}

const EXPORTER: [(&str, &str); 14] = modules!(
    "__init__" "__main__" "artifact" "checkpoint" "config" "decoder" "description" "errors" "export"
    "output" "progress" "quantization" "rotary" "weights"
);

/// The exporter is a zip on stdin, so it leaves no file behind. A supplement comes last in the path.
const START: &str = "\
import runpy, sys
sys.path[:] = ['/proc/self/fd/0', *filter(None, sys.path), *sys.argv[2:]]
runpy.run_module('aotload_export', run_name='__main__')";

#[derive(Args)]
#[command(
    after_help = "Example:\n  aotload export HuggingFaceTB/SmolLM2-135M-Instruct -o smol.pt2"
)]
pub struct Arguments {
    /// A name on Hugging Face, or a folder with config.json and safetensors
    #[arg(value_hint = ValueHint::DirPath)]
    model: String,

    /// The package to write
    #[arg(short, long, value_name = "OUT.pt2", alias = "output-aoti-package-path")]
    output: PathBuf,

    /// What it will run on: cpu, cuda or cuda:N. The export needs that device too
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// The type of the weights and the KV cache
    #[arg(long, default_value = "bf16", value_parser = dtype, value_name = "bf16|fp16|fp32")]
    dtype: &'static str,

    /// The context, in tokens [default: 4096, or the model's own if that is less]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(4..=1 << 24))]
    max_seq_length: Option<u32>,

    /// Keep the weights in fewer bits, on the CPU
    #[arg(long, value_parser = ["int8", "int4"])]
    quantize: Option<String>,

    /// A Python that has PyTorch [default: the active one, or else one that is set up with uv]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

fn dtype(text: &str) -> Result<&'static str, &'static str> {
    match text {
        "bf16" | "bfloat16" => Ok("bf16"),
        "fp16" | "f16" | "float16" | "half" => Ok("fp16"),
        "fp32" | "f32" | "float32" | "float" => Ok("fp32"),
        _ => Err("expected bf16, fp16 or fp32"),
    }
}

/// The process becomes the exporter, so signals reach that, and its status is ours.
pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, output, device, dtype, max_seq_length, quantize, python } = arguments;
    ensure!(
        output.extension().is_some_and(|it| it == "pt2"),
        "{} must end in .pt2",
        output.display()
    );
    check_output(output, [])?;
    if quantize.is_some() && *device != Device::Cpu {
        return Err(with_help("--quantize is for the CPU", "leave it out, or use --device cpu"));
    }
    let job = serde_json::json!({
        "model": model,
        "output": output.to_str().context("the output's path is not UTF-8")?,
        "device": device.to_string(),
        "dtype": dtype,
        "context": max_seq_length,
        "quantize": quantize,
    });
    let python = Python::find(python.as_deref())?;
    let mut zip =
        ZipWriter::new(tempfile::tempfile().context("the temporary folder cannot be written")?);
    for (name, source) in EXPORTER {
        zip.start_file(
            name,
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
        )?;
        zip.write_all(source.as_bytes())?;
    }
    let mut command = Command::new(&python.program);
    command.args(["-c", START, &job.to_string()]).args(python.supplement).stdin(zip.finish()?);
    Err(command.exec()).with_context(|| format!("{} cannot be started", python.program.display()))
}
