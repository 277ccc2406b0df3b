//! The place step: the container that will run, with each constant at its planned address.

mod chunks;
mod read_ahead;
mod source;
mod stream;

use std::fs::File;
use std::mem;
use std::sync::Arc;

use aotload_abi::{ConstantRecord, Container, DeviceMemory, Gpu, PinnedMemory, Tensor};
use read_ahead::ReadAhead;
pub(crate) use stream::Ring;

use crate::link::Linked;
use crate::open::{MappedFile, Part, while_unchanged};
use crate::plan::{Home, Plan};
use crate::weights::{Sources, files_of};
use crate::{Constant, ErrorKind, LoadOptions, UploadReport};

pub(crate) struct Instance {
    // Dropped first, since it points into the rest.
    pub container: Container,
    places: Places,
    read_ahead: Option<ReadAhead>,
    /// The files that a run reads.
    pub files: Vec<Arc<MappedFile>>,
    /// Each new container reads the end of the artifact's weights.
    _own_weights: Part,
    _image: File,
}

struct Places {
    homes: Vec<Home>,
    /// The bytes of each constant whose home is a mapping.
    mapped: Sources,
    /// The caller's tensors, which are used in place of those constants' homes.
    stand_ins: Vec<Option<Tensor>>,
    slabs: Option<Slabs>,
}

/// The weights of a CUDA artifact.
struct Slabs {
    device: DeviceMemory,
    offloaded: Option<PinnedMemory>,
}

/// # Safety
/// `linked` must be an image of the artifact that has `own_weights` and `constants`. The plan and
/// the sources must be for those.
pub(crate) unsafe fn place(
    (linked, own_weights): (Linked, &Part),
    constants: &[Constant],
    plan: Plan,
    sources: Sources,
    options: &LoadOptions,
) -> Result<(Instance, Option<UploadReport>), ErrorKind> {
    let gpu = linked.library.gpu();
    let slabs = gpu.map(|gpu| Slabs::allocate(gpu, &plan, options)).transpose()?;
    let (mapped, stand_ins) = (vec![None; constants.len()], vec![None; constants.len()]);
    let mut places = Places { homes: plan.homes, mapped, stand_ins, slabs };
    let upload = places.fill(gpu, sources, options)?;
    // SAFETY: each constant's bytes are now there, in writable memory that the instance keeps.
    let container = unsafe { Container::create(linked.library, &places.addresses(constants)) }?;
    let (files, _own_weights, _image) =
        (files_of(&places.mapped), own_weights.clone(), linked.image);
    Ok((Instance { container, places, read_ahead: None, files, _own_weights, _image }, upload))
}

impl Instance {
    /// Gives the constants that have a source those values: on a GPU in place, and otherwise by
    /// mapping them in place of the old ones. After a failure, nothing runs until it has succeeded.
    pub fn replace(
        &mut self,
        constants: &[Constant],
        sources: Sources,
        options: &LoadOptions,
    ) -> Result<(), ErrorKind> {
        self.container.retire();
        self.read_ahead = None;
        let outcome = self.places.fill(self.container.gpu(), sources, options);
        self.files = files_of(&self.places.mapped);
        outcome.and_then(|_| self.rebuild(constants))
    }

    /// Starts reading the mapped constants that every run reads whole, unless that has been done.
    pub fn read_ahead(&mut self, constants: &[Constant]) {
        let mapped = constants.iter().zip(&self.places.mapped);
        let wanted =
            mapped.filter(|(constant, _)| !constant.is_kv_cache() && !constant.is_lookup_table());
        self.read_ahead
            .get_or_insert_with(|| ReadAhead::start(wanted.filter_map(|it| it.1.as_ref())));
    }

    /// Overwrites the constants with these indices.
    pub fn write(
        &mut self,
        constants: &[Constant],
        values: &[(usize, Tensor)],
    ) -> Result<(), ErrorKind> {
        if values.iter().any(|(at, _)| self.places.stand_ins[*at].is_some()) {
            self.stand_in(constants, values.iter().map(|(at, _)| (*at, None)))?;
        }
        let mut write =
            || values.iter().try_for_each(|(at, it)| self.container.write_constant(*at, it));
        while_unchanged(&self.files, || Ok(write()?)).inspect_err(|_| self.container.retire())?;
        if self.container.folds() { self.rebuild(constants) } else { Ok(()) }
    }

    /// Has the constants with these indices use a tensor, or else their own home again.
    pub fn stand_in(
        &mut self,
        constants: &[Constant],
        tensors: impl Iterator<Item = (usize, Option<Tensor>)>,
    ) -> Result<(), ErrorKind> {
        self.container.retire();
        tensors.for_each(|(at, tensor)| self.places.stand_ins[at] = tensor);
        self.rebuild(constants)
    }

    fn rebuild(&mut self, constants: &[Constant]) -> Result<(), ErrorKind> {
        // SAFETY: as when it was placed.
        let rebuild = || Ok(unsafe { self.container.rebuild(&self.places.addresses(constants)) }?);
        while_unchanged(&self.files, rebuild)
    }
}

impl Places {
    /// No container may be using the places.
    fn fill(
        &mut self,
        gpu: Option<&Gpu>,
        sources: Sources,
        options: &LoadOptions,
    ) -> Result<Option<UploadReport>, ErrorKind> {
        let mut upload = None;
        if let (Some(Slabs { device, offloaded }), Some(gpu)) = (&mut self.slabs, gpu) {
            let on_host = offloaded.as_mut().map(PinnedMemory::bytes_mut).unwrap_or_default();
            let stream = || stream::stream(&sources, &self.homes, (device, on_host), options);
            upload = Some(while_unchanged(&files_of(&sources), stream)?);
            gpu.finish()?;
        }
        for (at, source) in sources.into_iter().enumerate().filter(|(_, it)| it.is_some()) {
            self.stand_ins[at] = None;
            if self.homes[at] == Home::Mapped
                && let Some(old) = mem::replace(&mut self.mapped[at], source)
            {
                old.file.release(old.range);
            }
        }
        Ok(upload)
    }

    fn addresses<'a>(&self, constants: &'a [Constant]) -> Vec<(&'a ConstantRecord, *mut u8)> {
        let addresses = (0..constants.len()).map(|at| self.address(at).unwrap_or_default());
        constants.iter().map(|constant| &constant.record).zip(addresses).collect()
    }

    fn address(&self, at: usize) -> Option<*mut u8> {
        if let Some(tensor) = &self.stand_ins[at] {
            return Some(tensor.lend());
        }
        Some(match self.homes[at] {
            Home::Mapped => self.mapped[at].as_ref()?.writable().cast(),
            Home::Device(offset) => self.slabs.as_ref()?.device.start().wrapping_add(offset),
            Home::Offloaded(offset) => {
                self.slabs.as_ref()?.offloaded.as_ref()?.device_start().wrapping_add(offset)
            }
        })
    }
}

impl Slabs {
    fn allocate(gpu: &Gpu, plan: &Plan, options: &LoadOptions) -> Result<Self, ErrorKind> {
        let [resident, offloaded] =
            [plan.memory.resident_bytes, plan.memory.offloaded_bytes].map(|it| it as usize);
        if let Some(budget) = options.device_memory {
            gpu.limit_working_memory((budget as usize).saturating_sub(resident));
        }
        let device = gpu.allocate(resident)?;
        Ok(Self {
            device,
            offloaded: (offloaded > 0).then(|| gpu.map_host_memory(offloaded)).transpose()?,
        })
    }
}
