//! What a load chose, and what it cost.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aotload_abi::Gpu;
use serde_json::{Map, Value, json};

use crate::{Backend, Device, ErrorKind, LoadMode, MemoryPeaks, MemoryPlan};

/// What a load chose, and what it cost.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// # let model = unsafe { aotload::LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
/// let report = model.report();
/// for step in &report.steps {
///     println!("{}: {:?}", step.name, step.duration);
/// }
/// println!("peak: {}", aotload::ByteSize(report.memory.host_bytes));
/// assert!(report.gpu.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadReport {
    /// Who supplies the operators.
    pub backend: Backend,
    /// The folder of the libtorch that does, if that is the backend.
    pub libtorch: Option<PathBuf>,
    /// Where the model computes.
    pub device: Device,
    /// How many threads compute.
    pub threads: usize,
    /// How many of them the artifact's own kernels have room for. See [`LoadOptions::exporter_cores`](crate::LoadOptions::exporter_cores).
    pub kernel_threads: usize,
    /// How many calls can run side by side.
    pub runners: usize,
    /// Whether inputs are checked: that was asked for, and the artifact is new enough to tell.
    pub checks_inputs: bool,
    /// The size of the weights in the file, buffers and padding included. For an artifact that
    /// has none, the size of its constants.
    pub weight_bytes: u64,
    /// What was compressed in the package, and takes this much of the temporary folder until the
    /// model is dropped. Each load inflates it again.
    pub inflated_bytes: u64,
    /// The weights whose elements do not lie at multiples of their size, as in torch 2.6's `.pt2`.
    /// They are read in place like the rest, so they cost no memory.
    pub misaligned_weight_bytes: u64,
    /// The mapped weights that do not fit the [budget](crate::LoadOptions::memory), and are read
    /// from storage when they are needed.
    pub paged_bytes: u64,
    /// How much of them a call is expected to read, or a token of a language model.
    pub call_read_bytes: u64,
    /// The GPU's part, for a CUDA artifact.
    pub gpu: Option<GpuReport>,
    /// How long the load took. On the CPU it reads no weights: the first run does.
    pub duration: Duration,
    /// That time by step, in order.
    pub steps: Vec<StepTime>,
    /// The peaks of the whole process when the load ended.
    pub memory: MemoryPeaks,
}

/// How long one step of a load took.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// `open`, `check`, `link`, `survey`, `plan` or `place`.
    pub name: &'static str,
    /// From the end of the step before.
    pub duration: Duration,
}

/// The GPU's part of a load.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuReport {
    /// The device's name, as its driver gives it.
    pub name: String,
    /// The newest CUDA that the driver supports, such as "12.4".
    pub cuda_version: String,
    /// The version of the cuBLAS that was found, if the artifact needs one.
    pub cublas_version: Option<String>,
    /// How far the driver's figure for free memory fell from when the context was ready until the
    /// load ended. Beyond [`MemoryPeaks::device_bytes`], it counts cuBLAS, the kernels' code, the
    /// driver's rounding, and whatever other programs allocated meanwhile.
    pub free_memory_change_bytes: u64,
    /// The weights and buffers in the device's own memory.
    pub resident_bytes: u64,
    /// The weights that another model had put there from the same checkpoint. They come on top.
    pub shared_bytes: u64,
    /// The weights in pinned host memory, which the GPU reads over the bus.
    pub offloaded_bytes: u64,
    /// The weights that stay in the mapping of their file, in host memory or in storage.
    pub mapped_bytes: u64,
    /// What the plan left free for working memory, at least.
    pub reserve_bytes: u64,
    /// The driver's calls that pinned host memory, for the ring and for offloaded weights:
    /// `cuMemHostRegister`, and `cuMemHostAlloc` where the driver refused that.
    pub pinned_by: Vec<&'static str>,
    /// How the weights got there.
    pub upload: UploadReport,
}

/// How weights were streamed to a GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UploadReport {
    /// How the file was read.
    pub mode: LoadMode,
    /// What was read: the constants' own bytes, and the padding between small ones.
    pub bytes: u64,
    /// From before the ring was pinned until the last copy had ended.
    pub duration: Duration,
    /// The threads that read.
    pub readers: usize,
    /// The most that went in one copy.
    pub chunk_bytes: u64,
    /// The host memory of the ring, which is freed before the load ends.
    pub pinned_bytes: u64,
}

impl LoadReport {
    /// Its fields, under the names that the command, Python and C give them.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let steps = self.steps.iter().map(|it| (it.name.into(), it.duration.as_secs_f64().into()));
        json!({
            "backend": self.backend.to_string(),
            "libtorch": self.libtorch.as_deref().map(Path::to_string_lossy),
            "device": self.device.to_string(),
            "threads": self.threads,
            "kernel_threads": self.kernel_threads,
            "runners": self.runners,
            "checks_inputs": self.checks_inputs,
            "seconds": self.duration.as_secs_f64(),
            "step_seconds": Map::from_iter(steps),
            "weight_bytes": self.weight_bytes,
            "inflated_bytes": self.inflated_bytes,
            "misaligned_weight_bytes": self.misaligned_weight_bytes,
            "paged_bytes": self.paged_bytes,
            "call_read_bytes": self.call_read_bytes,
            "peak_host_bytes": self.memory.host_bytes,
            "peak_host_private_bytes": self.memory.host_private_bytes,
            "peak_device_bytes": self.memory.device_bytes,
            "gpu": self.gpu.as_ref().map(GpuReport::to_json),
        })
    }
}

impl GpuReport {
    fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "cuda_version": self.cuda_version,
            "cublas_version": self.cublas_version,
            "resident_bytes": self.resident_bytes,
            "shared_bytes": self.shared_bytes,
            "offloaded_bytes": self.offloaded_bytes,
            "mapped_bytes": self.mapped_bytes,
            "reserve_bytes": self.reserve_bytes,
            "free_memory_change_bytes": self.free_memory_change_bytes,
            "load_mode": self.upload.mode.to_string(),
            "upload_bytes": self.upload.bytes,
            "upload_seconds": self.upload.duration.as_secs_f64(),
            "readers": self.upload.readers,
            "chunk_bytes": self.upload.chunk_bytes,
            "pinned_bytes": self.upload.pinned_bytes,
            "pinned_by": self.pinned_by,
        })
    }

    pub(crate) fn of(
        gpu: &Gpu,
        plan: MemoryPlan,
        shared_bytes: u64,
        upload: UploadReport,
    ) -> Result<Self, ErrorKind> {
        let report = Self {
            name: gpu.facts().name.clone(),
            cuda_version: gpu.facts().cuda_version.clone(),
            cublas_version: gpu.cublas_version(),
            free_memory_change_bytes: gpu.free_memory_change()? as u64,
            resident_bytes: plan.resident_bytes,
            shared_bytes,
            offloaded_bytes: plan.offloaded_bytes,
            mapped_bytes: plan.mapped_bytes,
            reserve_bytes: plan.reserve_bytes,
            pinned_by: gpu.pinned_by(),
            upload,
        };
        gpu.finish()?;
        Ok(report)
    }
}
