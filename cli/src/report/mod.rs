//! What the commands report: as JSON for scripts, whose fields are a contract, and as text.

mod generate;
mod inspect;
mod perplexity;
mod run;

use std::fmt;

use aotload::{ByteSize, GpuReport, LoadReport, MemoryPeaks};
pub use generate::GenerateReport;
pub use inspect::InspectReport;
pub use perplexity::Scores;
pub use run::RunReport;
use serde::Serialize;

use crate::load_arguments::mode_used;

/// The part of a report that is about the load.
#[derive(Serialize)]
struct Loaded {
    backend: String,
    libtorch: Option<String>,
    device: String,
    threads: usize,
    load: Load,
}

#[derive(Serialize)]
struct Load {
    seconds: f64,
    weight_bytes: u64,
    inflated_bytes: u64,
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
    pinned_by: Vec<&'static str>,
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
            pinned_by: gpu.pinned_by.clone(),
        }
    }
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

impl Loaded {
    fn of(load: &LoadReport) -> Self {
        Self {
            backend: load.backend.to_string(),
            libtorch: load.libtorch.as_ref().map(|folder| folder.display().to_string()),
            device: load.device.to_string(),
            threads: load.threads,
            load: Load {
                seconds: load.duration.as_secs_f64(),
                weight_bytes: load.weight_bytes,
                inflated_bytes: load.inflated_bytes,
                misaligned_weight_bytes: load.misaligned_weight_bytes,
                paged_bytes: load.paged_bytes,
                mode: mode_used(load).to_string(),
                peaks: load.memory.into(),
                gpu: load.gpu.as_ref().map(Gpu::from),
            },
        }
    }
}

impl fmt::Display for Loaded {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { load, backend, libtorch, device, threads } = self;
        write!(out, "\nbackend       {backend} on {device}, ")?;
        match &load.gpu {
            Some(Gpu { name, cuda_version, cublas_version, .. }) => {
                let cublas = cublas_version.as_ref().map(|version| format!(", cuBLAS {version}"));
                writeln!(out, "{name}, CUDA {cuda_version}{}", cublas.unwrap_or_default())?;
            }
            None => writeln!(out, "{}", counted(*threads, "thread"))?,
        }
        if let Some(folder) = libtorch {
            writeln!(out, "libtorch      {folder}")?;
        }
        write!(out, "{load}")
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
        if self.gpu.as_ref().is_some_and(|gpu| gpu.pinned_by.contains(&"cuMemHostAlloc")) {
            writeln!(
                out,
                "pinned        by cuMemHostAlloc, as the driver refused cuMemHostRegister"
            )?;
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

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
