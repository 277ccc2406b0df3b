//! Where each constant lies: in a mapping, in a slab, or in a tensor of the caller's.

use std::collections::BTreeMap;
use std::mem;

use aotload_abi::{DeviceMemory, Gpu, PinnedMemory, Tensor};

use super::stream::stream;
use crate::open::while_unchanged;
use crate::plan::{self, Home, Plan, Room};
use crate::weights::{Sources, files_of};
use crate::{Constant, ErrorKind, LoadOptions, UploadReport};

pub(super) struct Places {
    /// The bytes of each constant on the CPU.
    pub mapped: Sources,
    /// The caller's tensors, which are used in place of memory of our own.
    pub user_managed: Vec<Option<Tensor>>,
    /// Those of the load, and then those of each later call that brought weights with no home.
    slabs: Vec<Slabs>,
}

/// Weights of a CUDA artifact that were planned together.
struct Slabs {
    homes: BTreeMap<usize, Home>,
    resident_bytes: u64,
    device: DeviceMemory,
    offloaded: Option<PinnedMemory>,
}

impl Places {
    pub fn new(count: usize) -> Self {
        Self { mapped: vec![None; count], user_managed: vec![None; count], slabs: Vec::new() }
    }

    pub fn allocate(&mut self, gpu: &Gpu, plan: Plan) -> Result<(), ErrorKind> {
        let Plan { mut homes, memory } = plan;
        homes.retain(|_, home| *home != Home::Mapped);
        let (resident_bytes, offloaded) = (memory.resident_bytes, memory.offloaded_bytes as usize);
        let device = gpu.allocate(resident_bytes as usize)?;
        let offloaded = (offloaded > 0).then(|| gpu.map_host_memory(offloaded)).transpose()?;
        self.slabs.push(Slabs { homes, resident_bytes, device, offloaded });
        Ok(())
    }

    /// Plans and allocates for those of these constants that belong on the GPU and have no home
    /// there, and gives their indices.
    pub fn make_room(
        &mut self,
        gpu: Option<&Gpu>,
        constants: &[Constant],
        mut indices: Vec<usize>,
        options: &LoadOptions,
    ) -> Result<Vec<usize>, ErrorKind> {
        indices.retain(|&at| constants[at].record.on_gpu && self.own_address(at).is_none());
        indices.sort_unstable();
        indices.dedup();
        if let Some(gpu) = gpu.filter(|_| !indices.is_empty()) {
            gpu.trim()?;
            let room = Room::measure(Some(gpu), options)?.beyond(self.resident_bytes());
            self.allocate(gpu, plan::plan_some(constants, &indices, &room)?)?;
        }
        Ok(indices)
    }

    /// Takes these constants out of their slabs, and frees the slabs that are left empty. No
    /// container may be using them.
    pub fn vacate(&mut self, indices: &[usize]) {
        for slabs in &mut self.slabs {
            indices.iter().for_each(|at| _ = slabs.homes.remove(at));
        }
        self.slabs.retain(|slabs| !slabs.homes.is_empty());
    }

    /// Frees the slabs whose constants are all user-managed. No container may be using them.
    pub fn free_unused(&mut self) {
        let is_used = |&at: &usize| self.user_managed[at].is_none();
        self.slabs.retain(|slabs| slabs.homes.keys().any(is_used));
    }

    pub fn resident_bytes(&self) -> u64 {
        self.slabs.iter().map(|slabs| slabs.resident_bytes).sum()
    }

    /// Each constant with a source must have its room, and no container may be using it. The
    /// report is that of the first slabs.
    pub fn fill(
        &mut self,
        gpu: Option<&Gpu>,
        constants: &[Constant],
        sources: Sources,
        options: &LoadOptions,
    ) -> Result<Option<UploadReport>, ErrorKind> {
        let mut first = None;
        for Slabs { homes, device, offloaded, .. } in &mut self.slabs {
            let on_host = offloaded.as_mut().map(PinnedMemory::bytes_mut).unwrap_or_default();
            let upload = || stream(&sources, homes, (device, on_host), options);
            first.get_or_insert(while_unchanged(&files_of(&sources), upload)?);
        }
        gpu.map_or(Ok(()), Gpu::finish)?;
        for (at, source) in sources.into_iter().enumerate().filter(|(_, it)| it.is_some()) {
            self.user_managed[at] = None;
            if !constants[at].record.on_gpu
                && let Some(old) = mem::replace(&mut self.mapped[at], source)
            {
                old.file.release(old.range);
            }
        }
        Ok(first)
    }

    /// Of the constant's first element, unless it has no place yet.
    pub fn address(&self, at: usize) -> Option<*mut u8> {
        self.user_managed[at].as_ref().map(Tensor::lend).or_else(|| self.own_address(at))
    }

    pub fn own_address(&self, at: usize) -> Option<*mut u8> {
        let in_slabs = |slabs: &Slabs| match *slabs.homes.get(&at)? {
            Home::Mapped => None,
            Home::Device(offset) => Some(slabs.device.start().wrapping_add(offset)),
            Home::Offloaded(offset) => {
                Some(slabs.offloaded.as_ref()?.device_start().wrapping_add(offset))
            }
        };
        let mapped = self.mapped[at].as_ref().map(|part| part.writable().cast());
        mapped.or_else(|| self.slabs.iter().find_map(in_slabs))
    }
}
