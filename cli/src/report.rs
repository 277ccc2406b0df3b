//! What `generate` reports: as JSON for scripts, whose fields are a contract, and as text.

use std::fmt;
use std::time::Duration;

use aotload::{ByteSize, GpuReport, MemoryPeaks};
use serde::Serialize;

use crate::generation::{Generated, LanguageModel, StopReason};
use crate::load_arguments::mode_used;

#[derive(Serialize)]
pub struct GenerateReport {
    tokens: Vec<u32>,
    text: Option<String>,
    stop_reason: StopReason,
    prompt_tokens: usize,
    context_length: usize,
    seed: u64,
    backend: String,
    device: String,
    threads: usize,
    load: Load,
    run: Run,
}

#[derive(Serialize)]
struct Load {
    seconds: f64,
    weight_bytes: u64,
    misaligned_weight_bytes: u64,
    paged_bytes: u64,
    mode: String,
    #[serde(flatten)]
    peaks: Peaks,
    gpu: Option<Gpu>,
}

#[derive(Serialize)]
struct Gpu {
    name: String,
    cuda_version: String,
    cublas_version: Option<String>,
    free_memory_change_bytes: u64,
    resident_bytes: u64,
    offloaded_bytes: u64,
    reserve_bytes: u64,
    upload_bytes: u64,
    upload_seconds: f64,
    readers: usize,
    chunk_bytes: u64,
    pinned_bytes: u64,
}

impl From<&GpuReport> for Gpu {
    fn from(gpu: &GpuReport) -> Self {
        Self {
            name: gpu.name.clone(),
            cuda_version: gpu.cuda_version.clone(),
            cublas_version: gpu.cublas_version.clone(),
            free_memory_change_bytes: gpu.free_memory_change_bytes,
            resident_bytes: gpu.resident_bytes,
            offloaded_bytes: gpu.offloaded_bytes,
            reserve_bytes: gpu.reserve_bytes,
            upload_bytes: gpu.upload.bytes,
            upload_seconds: gpu.upload.duration.as_secs_f64(),
            readers: gpu.upload.readers,
            chunk_bytes: gpu.upload.chunk_bytes,
            pinned_bytes: gpu.upload.pinned_bytes,
        }
    }
}

#[derive(Serialize)]
struct Run {
    first_token_seconds: f64,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    decode_bytes_per_second: f64,
    peak_working_bytes: u64,
    #[serde(flatten)]
    peaks: Peaks,
}

#[derive(Serialize)]
struct Peaks {
    peak_host_bytes: u64,
    peak_host_private_bytes: u64,
    peak_device_bytes: u64,
}

impl From<MemoryPeaks> for Peaks {
    fn from(peaks: MemoryPeaks) -> Self {
        Self {
            peak_host_bytes: peaks.host_bytes,
            peak_host_private_bytes: peaks.host_private_bytes,
            peak_device_bytes: peaks.device_bytes,
        }
    }
}

impl GenerateReport {
    pub fn new(
        model: &LanguageModel,
        generated: Generated,
        text: Option<String>,
        seed: u64,
        peaks: MemoryPeaks,
    ) -> Self {
        let Generated { prompt_len, tokens, stop_reason, prefill, decode } = generated;
        let load = model.load_report();
        let decode_rate = rate(tokens.len().saturating_sub(1), decode);
        Self {
            tokens,
            text,
            stop_reason,
            prompt_tokens: prompt_len,
            context_length: model.context(),
            seed,
            backend: load.backend.to_string(),
            device: load.device.to_string(),
            threads: load.threads,
            load: Load {
                seconds: load.duration.as_secs_f64(),
                weight_bytes: load.weight_bytes,
                misaligned_weight_bytes: load.misaligned_weight_bytes,
                paged_bytes: load.paged_bytes,
                mode: mode_used(load).to_string(),
                peaks: load.memory.into(),
                gpu: load.gpu.as_ref().map(Gpu::from),
            },
            run: Run {
                first_token_seconds: prefill.as_secs_f64(),
                prefill_tokens_per_second: rate(prompt_len, prefill),
                decode_tokens_per_second: decode_rate,
                decode_bytes_per_second: decode_rate * model.bytes_per_token() as f64,
                peak_working_bytes: model.working_memory().peak_bytes,
                peaks: peaks.into(),
            },
        }
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl fmt::Display for GenerateReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { load, run, backend, device, threads, .. } = self;
        write!(out, "\nbackend       {backend} on {device}, ")?;
        match &load.gpu {
            Some(Gpu { name, cuda_version, cublas_version, .. }) => {
                let cublas = cublas_version.as_ref().map(|version| format!(", cuBLAS {version}"));
                writeln!(out, "{name}, CUDA {cuda_version}{}", cublas.unwrap_or_default())?;
            }
            None => writeln!(out, "{}", counted(*threads, "thread"))?,
        }
        write!(out, "{load}")?;
        if self.tokens.is_empty() {
            return Ok(());
        }
        let (prompt, prefill_rate) =
            (counted(self.prompt_tokens, "token"), run.prefill_tokens_per_second);
        writeln!(
            out,
            "\nfirst token   {:.3} s for a prompt of {prompt}, {prefill_rate:.1} tokens/s",
            run.first_token_seconds
        )?;
        if self.tokens.len() > 1 {
            let (rate, bandwidth) =
                (run.decode_tokens_per_second, run.decode_bytes_per_second / 1e9);
            writeln!(out, "decode        {rate:.1} tokens/s, {bandwidth:.1} GB/s of weights")?;
        }
        writeln!(out, "run peak      {}", run.peaks)?;
        writeln!(out, "working peak  {} of tensors", ByteSize(run.peak_working_bytes))?;
        write!(
            out,
            "generated     {} with seed {}",
            counted(self.tokens.len(), "token"),
            self.seed
        )?;
        match self.stop_reason {
            StopReason::Length => Ok(()),
            StopReason::Eos => write!(out, ", up to the end-of-sequence token"),
            StopReason::Context => {
                write!(out, "; stopped at the context limit of {} tokens", self.context_length)
            }
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "load          {:.3} s, ", self.seconds)?;
        match &self.gpu {
            Some(gpu) => writeln!(
                out,
                "{} of weights streamed at {:.1} GB/s ({}, {}, {} pinned)",
                ByteSize(gpu.upload_bytes),
                gpu.upload_bytes as f64 / gpu.upload_seconds / 1e9,
                self.mode,
                counted(gpu.readers, "reader"),
                ByteSize(gpu.pinned_bytes),
            )?,
            None => {
                writeln!(out, "{} of weights mapped from the file", ByteSize(self.weight_bytes))?;
            }
        }
        if let Some(gpu) = self.gpu.as_ref().filter(|gpu| gpu.offloaded_bytes > 0) {
            let (host, device) = (ByteSize(gpu.offloaded_bytes), ByteSize(gpu.resident_bytes));
            writeln!(out, "offloaded     {host} in pinned host memory, and {device} on the GPU")?;
        }
        if self.misaligned_weight_bytes > 0 {
            let misaligned = ByteSize(self.misaligned_weight_bytes);
            writeln!(
                out,
                "misaligned    {misaligned} of them, read in place at no cost in memory"
            )?;
        }
        write!(out, "load peak     {}", self.peaks)?;
        match &self.gpu {
            Some(gpu) => {
                let change = ByteSize(gpu.free_memory_change_bytes);
                write!(out, "; the driver's free memory fell by {change}")
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for Peaks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (resident, private) =
            (ByteSize(self.peak_host_bytes), ByteSize(self.peak_host_private_bytes));
        write!(out, "{resident} resident (VmHWM, with file pages), {private} private (sampled)")?;
        match self.peak_device_bytes {
            0 => Ok(()),
            bytes => write!(out, "\n              {} on the GPU (our ledger)", ByteSize(bytes)),
        }
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
