//! The place step: the container that will run, with each constant at its planned address.

mod chunks;
mod source;
mod stream;

use std::fs::File;

use aotload_abi::{Container, DeviceMemory, Gpu};

use crate::link::Linked;
use crate::open::MappedFile;
use crate::plan::{Home, Plan};
use crate::{Device, ErrorKind, GpuReport, LoadOptions, UploadReport};

pub(crate) struct Instance {
    // Dropped first, since it points into the rest.
    pub container: Container,
    /// Whether a run reads the user's file.
    pub reads_file: bool,
    _device_weights: Option<DeviceMemory>,
    _image: File,
}

/// # Safety
/// `plan` must be for the survey of `linked`, which came from `file`, and `file` must outlive the
/// instance.
pub(crate) unsafe fn place(
    linked: Linked,
    plan: &Plan,
    file: &MappedFile,
    options: &LoadOptions,
) -> Result<(Instance, Option<GpuReport>), ErrorKind> {
    let uploaded = linked.library.gpu().map(|gpu| upload(gpu, plan, file, options)).transpose()?;
    let (device_weights, upload) = uploaded.unzip();
    let device_start = device_weights.as_ref().map_or(std::ptr::null_mut(), DeviceMemory::start);
    let addresses = plan.homes.iter().map(|home| match home {
        Home::Mapped(range) => file.writable(range.clone()).cast(),
        Home::Device { offset, skipped } => {
            device_start.wrapping_add(*offset).wrapping_sub(*skipped)
        }
    });
    // SAFETY: each constant's bytes are now there, in memory that is writable and that the
    // instance or the caller keeps.
    let container = unsafe { Container::create(linked.library, addresses.collect()) }?;
    let report = container.gpu().zip(upload).map(|(gpu, upload)| GpuReport::of(gpu, upload));
    let report = report.transpose()?;
    let reads_file =
        report.is_none() || plan.homes.iter().any(|home| matches!(home, Home::Mapped(_)));
    let instance =
        Instance { container, reads_file, _device_weights: device_weights, _image: linked.image };
    Ok((instance, report))
}

fn upload(
    gpu: &Gpu,
    plan: &Plan,
    file: &MappedFile,
    options: &LoadOptions,
) -> Result<(DeviceMemory, UploadReport), ErrorKind> {
    let (free, total) = gpu.memory()?;
    if plan.device_bytes > free {
        return Err(ErrorKind::DoesNotFit {
            device: Device::Cuda(gpu.facts().index),
            needed_bytes: plan.device_bytes as u64,
            free_bytes: free as u64,
            total_bytes: total as u64,
        });
    }
    let weights = gpu.allocate(plan.device_bytes)?;
    let report = stream::stream(file, &plan.uploads, &weights, options)?;
    gpu.finish()?;
    Ok((weights, report))
}
