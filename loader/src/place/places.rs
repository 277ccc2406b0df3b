//! Where each constant lies: in a mapping, in a slab, or in a tensor of the caller's.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use aotload_abi::{DeviceMemory, Gpu, Offloaded, PinnedMemory, Tensor};

use super::shared::{self, Key, Sharing};
use super::upload::{Target, upload};
use crate::open::{Part, while_unchanged};
use crate::plan::{self, Budget, Home, Plan, Room};
use crate::weights::{Sources, files_of};
use crate::{Constant, ErrorKind, LoadOptions, UploadReport};

pub(super) struct Places {
    /// The bytes of each constant on the CPU, and of the absent ones.
    pub mapped: Sources,
    /// The constants of a GPU that stay in their file.
    absent: BTreeSet<usize>,
    /// The caller's tensors, which are used in place of memory of our own.
    pub user_managed: Vec<Option<Tensor>>,
    /// Those of the load, and then those of each later call that brought weights with no home.
    slabs: Vec<Slabs>,
}

/// Weights of a CUDA artifact that were planned together.
struct Slabs {
    homes: BTreeMap<usize, Home>,
    /// 0 if another model has allocated it.
    resident_bytes: u64,
    device: Arc<DeviceMemory>,
    offloaded: Option<PinnedMemory>,
}

impl Places {
    pub fn new(count: usize) -> Self {
        let (absent, slabs) = Default::default();
        Self { mapped: vec![None; count], absent, user_managed: vec![None; count], slabs }
    }

    /// For a load. What other models may come to share gets a slab of its own, so that nothing else
    /// stays behind with it.
    pub fn allocate_sharing(
        &mut self,
        gpu: &Gpu,
        constants: &[Constant],
        mut plan: Plan,
        sharing: &Sharing,
    ) -> Result<(), ErrorKind> {
        let mapped = plan.homes.iter().filter(|it| *it.1 == Home::Mapped).map(|it| *it.0);
        self.absent = mapped.filter(|&at| constants[at].record.on_gpu).collect();
        for (&at, (slab, offset)) in &sharing.found {
            let home = (at, Home::Device(*offset));
            match self.slabs.iter_mut().find(|it| Arc::ptr_eq(&it.device, slab)) {
                Some(known) => known.homes.extend([home]),
                None => self.slabs.push(Slabs {
                    homes: [home].into(),
                    resident_bytes: 0,
                    device: Arc::clone(slab),
                    offloaded: None,
                }),
            }
        }
        let offered = plan.split_off(constants, |at| sharing.offered.contains_key(&at));
        [offered, plan].into_iter().try_for_each(|plan| self.allocate(gpu, plan))
    }

    /// Lets other models share these constants, whose values have arrived.
    pub fn publish(&self, offered: &BTreeMap<usize, Key>) {
        for Slabs { homes, device, .. } in &self.slabs {
            let resident = |(at, key): (&usize, &Key)| match homes.get(at)? {
                Home::Device(offset) => Some((*key, *offset)),
                _ => None,
            };
            shared::publish(device, offered.iter().filter_map(resident));
        }
    }

    fn allocate(&mut self, gpu: &Gpu, plan: Plan) -> Result<(), ErrorKind> {
        let Plan { mut homes, memory } = plan;
        homes.retain(|_, home| *home != Home::Mapped);
        let (resident_bytes, offloaded) = (memory.resident_bytes, memory.offloaded_bytes as usize);
        let device = Arc::new(gpu.allocate(resident_bytes as usize)?);
        let offloaded = (offloaded > 0).then(|| gpu.map_host_memory(offloaded)).transpose()?;
        self.slabs.push(Slabs { homes, resident_bytes, device, offloaded });
        Ok(())
    }

    /// Plans and allocates for those of these constants that belong on the GPU and have no home
    /// there that may be written, and gives their indices. No container may run until it is rebuilt.
    pub fn make_room(
        &mut self,
        gpu: Option<&Gpu>,
        constants: &[Constant],
        mut indices: Vec<usize>,
        (budget, options): (&Budget, &LoadOptions),
    ) -> Result<Vec<usize>, ErrorKind> {
        let written =
            self.slabs.iter().filter(|it| indices.iter().any(|at| it.homes.contains_key(at)));
        let own = Vec::from_iter(written.filter(|slabs| shared::withdraw(&slabs.device)));
        indices.retain(|&at| {
            let has_home = own.iter().any(|it| it.homes.contains_key(&at));
            constants[at].record.on_gpu && !has_home && !self.absent.contains(&at)
        });
        indices.sort_unstable();
        indices.dedup();
        if let Some(gpu) = gpu.filter(|_| !indices.is_empty()) {
            gpu.trim()?;
            let budget = budget.beside(self.pinned_bytes());
            let room = Room::measure(Some(gpu), budget, options)?.beyond(self.resident_bytes());
            self.allocate(gpu, plan::plan_some(constants, &indices, &room)?)?;
            let new = self.slabs.pop();
            self.vacate(&indices);
            self.slabs.extend(new);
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

    pub fn pinned_bytes(&self) -> u64 {
        self.offloaded().pinned.iter().map(|it| it.len() as u64).sum()
    }

    pub fn offloaded(&self) -> Offloaded {
        let slabs = self.slabs.iter().filter_map(|it| it.offloaded.as_ref());
        let absent = self.absent.iter().filter_map(|&at| self.mapped[at].as_ref());
        Offloaded {
            pinned: slabs.map(PinnedMemory::device_addresses).collect(),
            absent: absent.map(Part::addresses).collect(),
        }
    }

    /// The indices of the constants that a run reads in their mapping.
    pub fn mapped_indices(&self) -> Vec<usize> {
        let is_used = |&at: &usize| self.mapped[at].is_some() && self.user_managed[at].is_none();
        (0..self.mapped.len()).filter(is_used).collect()
    }

    /// Each constant with a source must have its room, and no container may be using it.
    pub fn fill(
        &mut self,
        gpu: Option<&Gpu>,
        constants: &[Constant],
        sources: Sources,
        options: &LoadOptions,
    ) -> Result<Option<UploadReport>, ErrorKind> {
        let targets = self.slabs.iter_mut().map(|Slabs { homes, device, offloaded, .. }| {
            let offloaded = offloaded.as_mut().map(PinnedMemory::bytes_mut).unwrap_or_default();
            Target { homes, device, offloaded }
        });
        let upload =
            || gpu.map(|gpu| upload(gpu, &sources, targets.collect(), options)).transpose();
        let report = while_unchanged(&files_of(&sources), upload)?;
        gpu.map_or(Ok(()), Gpu::finish)?;
        for (at, source) in sources.into_iter().enumerate().filter(|(_, it)| it.is_some()) {
            self.user_managed[at] = None;
            if (!constants[at].record.on_gpu || self.absent.contains(&at))
                && let Some(old) = mem::replace(&mut self.mapped[at], source)
            {
                old.file.release(old.range);
            }
        }
        Ok(report)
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
