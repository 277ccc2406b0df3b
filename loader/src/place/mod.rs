//! The place step: the container that will run, with each constant at its planned address.

mod chunks;
mod source;
mod stream;

use std::fs::File;
use std::ptr;

use aotload_abi::{Container, DeviceMemory, Gpu, PinnedMemory};
pub(crate) use stream::Ring;

use crate::link::Linked;
use crate::open::MappedFile;
use crate::plan::{Home, Plan};
use crate::{ErrorKind, GpuReport, LoadOptions, UploadReport};

pub(crate) struct Instance {
    // Dropped first, since it points into the rest.
    pub container: Container,
    /// Whether a run reads the user's file.
    pub reads_file: bool,
    _slabs: Option<Slabs>,
    _image: File,
}

/// The weights of a CUDA artifact.
struct Slabs {
    device: DeviceMemory,
    offloaded: Option<PinnedMemory>,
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
    let filled = linked.library.gpu().map(|gpu| Slabs::fill(gpu, plan, file, options));
    let (slabs, upload) = filled.transpose()?.unzip();
    let addresses = plan.homes.iter().map(|home| match *home {
        Home::Mapped(ref range) => file.writable(range.clone()).cast(),
        Home::Gpu { is_offloaded, offset, skipped } => {
            let start = slabs.as_ref().and_then(|slabs| slabs.start(is_offloaded));
            start.unwrap_or(ptr::null_mut()).wrapping_add(offset).wrapping_sub(skipped)
        }
    });
    // SAFETY: each constant's bytes are now there, in memory that is writable and that the
    // instance or the caller keeps.
    let container = unsafe { Container::create(linked.library, addresses.collect()) }?;
    let report = container.gpu().zip(upload).map(|(gpu, upload)| GpuReport::of(gpu, plan, upload));
    let report = report.transpose()?;
    let reads_file =
        report.is_none() || plan.homes.iter().any(|home| matches!(home, Home::Mapped(_)));
    Ok((Instance { container, reads_file, _slabs: slabs, _image: linked.image }, report))
}

impl Slabs {
    fn fill(
        gpu: &Gpu,
        plan: &Plan,
        file: &MappedFile,
        options: &LoadOptions,
    ) -> Result<(Self, UploadReport), ErrorKind> {
        if let Some(budget) = options.device_memory {
            gpu.limit_working_memory((budget as usize).saturating_sub(plan.device.len));
        }
        let device = gpu.allocate(plan.device.len)?;
        let offloaded = (plan.offloaded.len > 0).then(|| gpu.map_host_memory(plan.offloaded.len));
        let mut offloaded = offloaded.transpose()?;
        let on_host = offloaded.as_mut().map(PinnedMemory::bytes_mut).unwrap_or_default();
        let report = stream::stream(file, plan, (&device, on_host), options)?;
        gpu.finish()?;
        Ok((Self { device, offloaded }, report))
    }

    fn start(&self, is_offloaded: bool) -> Option<*mut u8> {
        match is_offloaded {
            true => self.offloaded.as_ref().map(PinnedMemory::device_start),
            false => Some(self.device.start()),
        }
    }
}
