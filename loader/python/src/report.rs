//! The load report as dictionaries, with the fields of the classes in `aotload/_report.py`.

use std::ffi::OsString;

use pyo3::IntoPyObject;

#[derive(IntoPyObject)]
pub struct LoadReport {
    backend: String,
    libtorch: Option<OsString>,
    device: String,
    threads: usize,
    kernel_threads: usize,
    runners: usize,
    checks_inputs: bool,
    seconds: f64,
    step_seconds: Vec<(&'static str, f64)>,
    weight_bytes: u64,
    inflated_bytes: u64,
    misaligned_weight_bytes: u64,
    paged_bytes: u64,
    peak_host_bytes: u64,
    peak_host_private_bytes: u64,
    peak_device_bytes: u64,
    gpu: Option<GpuReport>,
}

#[derive(IntoPyObject)]
struct GpuReport {
    name: String,
    cuda_version: String,
    cublas_version: Option<String>,
    resident_bytes: u64,
    offloaded_bytes: u64,
    reserve_bytes: u64,
    free_memory_change_bytes: u64,
    load_mode: String,
    upload_bytes: u64,
    upload_seconds: f64,
    readers: usize,
    chunk_bytes: u64,
    pinned_bytes: u64,
    pinned_by: Vec<&'static str>,
}

impl From<aotload::LoadReport> for LoadReport {
    fn from(report: aotload::LoadReport) -> Self {
        Self {
            backend: report.backend.to_string(),
            libtorch: report.libtorch.map(OsString::from),
            device: report.device.to_string(),
            threads: report.threads,
            kernel_threads: report.kernel_threads,
            runners: report.runners,
            checks_inputs: report.checks_inputs,
            seconds: report.duration.as_secs_f64(),
            step_seconds: report
                .steps
                .iter()
                .map(|it| (it.name, it.duration.as_secs_f64()))
                .collect(),
            weight_bytes: report.weight_bytes,
            inflated_bytes: report.inflated_bytes,
            misaligned_weight_bytes: report.misaligned_weight_bytes,
            paged_bytes: report.paged_bytes,
            peak_host_bytes: report.memory.host_bytes,
            peak_host_private_bytes: report.memory.host_private_bytes,
            peak_device_bytes: report.memory.device_bytes,
            gpu: report.gpu.map(GpuReport::from),
        }
    }
}

impl From<aotload::GpuReport> for GpuReport {
    fn from(gpu: aotload::GpuReport) -> Self {
        Self {
            name: gpu.name,
            cuda_version: gpu.cuda_version,
            cublas_version: gpu.cublas_version,
            resident_bytes: gpu.resident_bytes,
            offloaded_bytes: gpu.offloaded_bytes,
            reserve_bytes: gpu.reserve_bytes,
            free_memory_change_bytes: gpu.free_memory_change_bytes,
            load_mode: gpu.upload.mode.to_string(),
            upload_bytes: gpu.upload.bytes,
            upload_seconds: gpu.upload.duration.as_secs_f64(),
            readers: gpu.upload.readers,
            chunk_bytes: gpu.upload.chunk_bytes,
            pinned_bytes: gpu.upload.pinned_bytes,
            pinned_by: gpu.pinned_by,
        }
    }
}
