//! The load report as named fields. The names are those of the classes in Python's `_report.py`.

use std::ffi::OsString;

use aotload::{CudaGraphs, GpuReport, LoadReport};

/// Names and values, in order.
pub type Fields = Vec<(&'static str, Value)>;

/// The value of one field.
#[expect(missing_docs, reason = "each is what it is called")]
pub enum Value {
    Absent,
    Flag(bool),
    Count(u64),
    Seconds(f64),
    Text(OsString),
    Names(Vec<&'static str>),
    Group(Fields),
}

use Value::*;

fn text(value: impl ToString) -> Value {
    Text(value.to_string().into())
}

/// All that a report holds.
pub fn fields_of(report: &LoadReport) -> Fields {
    let steps = report.steps.iter().map(|it| (it.name, Seconds(it.duration.as_secs_f64())));
    vec![
        ("backend", text(report.backend)),
        ("libtorch", report.libtorch.as_ref().map_or(Absent, |folder| Text(folder.into()))),
        ("device", text(report.device)),
        ("threads", Count(report.threads as u64)),
        ("kernel_threads", Count(report.kernel_threads as u64)),
        ("runners", Count(report.runners as u64)),
        ("checks_inputs", Flag(report.checks_inputs)),
        ("seconds", Seconds(report.duration.as_secs_f64())),
        ("step_seconds", Group(steps.collect())),
        ("weight_bytes", Count(report.weight_bytes)),
        ("inflated_bytes", Count(report.inflated_bytes)),
        ("misaligned_weight_bytes", Count(report.misaligned_weight_bytes)),
        ("paged_bytes", Count(report.paged_bytes)),
        ("peak_host_bytes", Count(report.memory.host_bytes)),
        ("peak_host_private_bytes", Count(report.memory.host_private_bytes)),
        ("peak_device_bytes", Count(report.memory.device_bytes)),
        ("gpu", report.gpu.as_ref().map_or(Absent, |gpu| Group(gpu_fields(gpu)))),
    ]
}

/// What CUDA graphs have done for a model.
pub fn graph_fields(graphs: CudaGraphs) -> Fields {
    vec![
        ("captures", Count(graphs.captures)),
        ("launches", Count(graphs.launches)),
        ("refusal", graphs.refusal.map_or(Absent, text)),
    ]
}

fn gpu_fields(gpu: &GpuReport) -> Fields {
    vec![
        ("name", text(&gpu.name)),
        ("cuda_version", text(&gpu.cuda_version)),
        ("cublas_version", gpu.cublas_version.as_ref().map_or(Absent, text)),
        ("resident_bytes", Count(gpu.resident_bytes)),
        ("shared_bytes", Count(gpu.shared_bytes)),
        ("offloaded_bytes", Count(gpu.offloaded_bytes)),
        ("reserve_bytes", Count(gpu.reserve_bytes)),
        ("free_memory_change_bytes", Count(gpu.free_memory_change_bytes)),
        ("load_mode", text(gpu.upload.mode)),
        ("upload_bytes", Count(gpu.upload.bytes)),
        ("upload_seconds", Seconds(gpu.upload.duration.as_secs_f64())),
        ("readers", Count(gpu.upload.readers as u64)),
        ("chunk_bytes", Count(gpu.upload.chunk_bytes)),
        ("pinned_bytes", Count(gpu.upload.pinned_bytes)),
        ("pinned_by", Names(gpu.pinned_by.clone())),
    ]
}
