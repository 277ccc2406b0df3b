//! What the commands report: as JSON for scripts, whose fields are a contract, and as text.

mod generate;
mod inspect;
mod perplexity;
mod plan;
mod run;
mod storage;

use std::fmt;

use aotload::{ByteSize, GpuReport, LoadReport, MemoryPeaks};
pub use generate::GenerateReport;
pub use inspect::InspectReport;
pub use perplexity::Scores;
pub use run::RunReport;
use serde::{Serialize, Serializer};
use serde_json::Map;

use crate::arguments::loading::mode_used;

/// The part of a report that is about the load.
struct LoadSection(LoadReport);

impl Serialize for LoadSection {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut outer, mut load) = (Map::new(), self.0.to_json());
        load["mode"] = mode_used(&self.0).to_string().into();
        for name in ["backend", "libtorch", "device", "threads"] {
            outer.extend(
                load.as_object_mut()
                    .and_then(|it| it.shift_remove(name))
                    .map(|it| (name.into(), it)),
            );
        }
        outer.insert("load".into(), load);
        outer.serialize(serializer)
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

impl fmt::Display for LoadSection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let load = &self.0;
        write!(out, "\nbackend       {} on {}, ", load.backend, load.device)?;
        match &load.gpu {
            Some(GpuReport { name, cuda_version, cublas_version, .. }) => {
                let cublas = cublas_version.as_ref().map(|version| format!(", cuBLAS {version}"));
                writeln!(out, "{name}, CUDA {cuda_version}{}", cublas.unwrap_or_default())?;
            }
            None => writeln!(out, "{}", counted(load.threads, "thread"))?,
        }
        if let Some(folder) = &load.libtorch {
            writeln!(out, "libtorch      {}", folder.display())?;
        }
        write!(out, "load          {:.3} s, ", load.duration.as_secs_f64())?;
        match &load.gpu {
            Some(gpu) => describe_upload(gpu, out)?,
            None => {
                writeln!(out, "{} of weights mapped from the file", ByteSize(load.weight_bytes))?
            }
        }
        if load.misaligned_weight_bytes > 0 {
            let misaligned = ByteSize(load.misaligned_weight_bytes);
            writeln!(
                out,
                "misaligned    {misaligned} of them, read in place at no cost in memory"
            )?;
        }
        write!(out, "load peak     {}", Peaks::from(load.memory))?;
        load.gpu.iter().try_for_each(|gpu| {
            write!(
                out,
                "; the driver's free memory fell by {}",
                ByteSize(gpu.free_memory_change_bytes)
            )
        })
    }
}

fn describe_upload(
    gpu @ GpuReport { upload, .. }: &GpuReport,
    out: &mut fmt::Formatter,
) -> fmt::Result {
    writeln!(
        out,
        "{} of weights streamed at {:.1} GB/s ({}, {}, {} pinned)",
        ByteSize(upload.bytes),
        upload.bytes as f64 / upload.duration.as_secs_f64() / 1e9,
        upload.mode,
        counted(upload.readers, "reader"),
        ByteSize(upload.pinned_bytes),
    )?;
    if gpu.offloaded_bytes > 0 {
        let (host, device) = (ByteSize(gpu.offloaded_bytes), ByteSize(gpu.resident_bytes));
        writeln!(out, "offloaded     {host} in pinned host memory, and {device} on the GPU")?;
    }
    if gpu.mapped_bytes > 0 {
        writeln!(
            out,
            "in the file   {}, which a call copies to the GPU",
            ByteSize(gpu.mapped_bytes)
        )?;
    }
    if gpu.pinned_by.contains(&"cuMemHostAlloc") {
        writeln!(out, "pinned        by cuMemHostAlloc, as the driver refused cuMemHostRegister")?;
    }
    Ok(())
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
