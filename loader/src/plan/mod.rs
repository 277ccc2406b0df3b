//! The plan step: where each constant will live, against the memory that is free. Once that is
//! measured, it is a pure function.

mod host;
mod offload;
mod room;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use aotload_abi::DEVICE_ALIGNMENT;
pub use host::host_reserve;
pub(crate) use host::{Budget, HostPlan, Policy, buffered_bytes, expert_layers};
use room::GpuRoom;
pub(crate) use room::Room;

use crate::{Constant, ErrorKind, Shortfall};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Home {
    /// In the mapping of its file. For a GPU, it is copied from there for each use.
    Mapped,
    /// At this offset of the slab in device memory.
    Device(usize),
    /// At this offset of the slab in pinned host memory, which the GPU reads directly.
    Offloaded(usize),
}

/// Where a load would put the weights and buffers.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// What stays in the mapping of its file.
    pub mapped_bytes: u64,
    /// How much of that is not kept in memory, and is read from storage when it is needed.
    pub paged_bytes: u64,
    /// The buffers for those reads, which also cache experts.
    pub buffer_bytes: u64,
    /// What one call would read from storage, or one token of a language model. For experts, it is
    /// as if they were chosen at random, and real text reads less.
    pub call_read_bytes: u64,
    /// [`LoadOptions::memory`](crate::LoadOptions::memory), or else its default.
    pub budget_bytes: u64,
    /// The least budget that it would load in.
    pub least_budget_bytes: u64,
    /// What goes to the GPU's own memory.
    pub resident_bytes: u64,
    /// What goes to pinned host memory.
    pub offloaded_bytes: u64,
    /// What is left free on the GPU for working memory, at least.
    pub reserve_bytes: u64,
}

pub(crate) struct Plan {
    /// By the index of the constant.
    pub homes: BTreeMap<usize, Home>,
    pub memory: MemoryPlan,
}

pub(crate) fn plan(constants: &[Constant], room: &Room) -> Result<Plan, ErrorKind> {
    plan_some(constants, &Vec::from_iter(0..constants.len()), room)
}

/// For the constants with these indices. The others are elsewhere, or come later.
pub(crate) fn plan_some(
    all: &[Constant],
    indices: &[usize],
    room: &Room,
) -> Result<Plan, ErrorKind> {
    let constants = &Vec::from_iter(indices.iter().map(|&at| all[at].clone()))[..];
    let (mut memory, mut offloaded) = (MemoryPlan::default(), vec![false; constants.len()]);
    if let Some(gpu) = &room.gpu {
        memory.reserve_bytes = gpu.reserve.unwrap_or(default_reserve(on_gpu_bytes(all)));
        offloaded = gpu.fit(constants, on_gpu_bytes(constants), memory.reserve_bytes)?;
    }
    let moved = (0..constants.len()).filter(|&at| offloaded[at]);
    let moved_bytes: u64 = moved.clone().map(|at| padded_bytes(&constants[at])).sum();
    let may_be_absent = |&at: &usize| {
        room.gpu.as_ref().is_some_and(|gpu| gpu.may_use_storage) && constants[at].may_be_absent()
    };
    let on_host = Vec::from_iter((0..constants.len()).filter(|&at| !constants[at].record.on_gpu));
    let fewest_pinned = Vec::from_iter(on_host.iter().copied().chain(moved.filter(may_be_absent)));
    // However small the weights, the ring has a few slots of that size.
    let ring = room.gpu.as_ref().map_or(0, |gpu| gpu.ring.min(2 * on_gpu_bytes(constants)));
    let absent = fewest_pinned[on_host.len()..].iter().map(|&at| padded_bytes(&constants[at]));
    // The ring is gone before any mapped weight is read.
    let least_for = |budget: &Budget, mapped: &[usize]| {
        budget.least_bytes(constants, mapped).max(budget.overhead.saturating_add(ring))
    };
    let [all, fewest] = [0, absent.sum()].map(|absent| room.host.beside(moved_bytes - absent));
    let (least_bytes, budget_bytes) = (least_for(&fewest, &fewest_pinned), room.host.bytes);
    if room.host.is_stated && least_bytes > budget_bytes {
        return Err(ErrorKind::BudgetTooSmall { least_bytes, budget_bytes });
    }
    let (mapped, budget) = match least_for(&all, &on_host) <= budget_bytes {
        true => (on_host, all),
        false => (fewest_pinned, fewest),
    };
    let host = budget.plan(constants, &mapped)?;

    let is_mapped = BTreeSet::from_iter(mapped);
    let home = |(at, constant): (usize, &Constant)| match offloaded[at] {
        // Even if it is misaligned. Our kernels take any address, Inductor's use only unaligned
        // loads, and a copy would be as large as the model.
        _ if is_mapped.contains(&at) => {
            memory.mapped_bytes += constant.bytes();
            Home::Mapped
        }
        true => Home::Offloaded(pack(&mut memory.offloaded_bytes, constant)),
        false => Home::Device(pack(&mut memory.resident_bytes, constant)),
    };
    let homes = indices.iter().copied().zip(constants.iter().enumerate().map(home)).collect();
    let (needed_bytes, available_bytes) = (memory.offloaded_bytes + ring, room.host.bytes);
    if needed_bytes > available_bytes {
        return Err(ErrorKind::NoRoomToPin { needed_bytes, available_bytes });
    }
    (memory.budget_bytes, memory.least_budget_bytes) = (budget_bytes, least_bytes);
    memory.buffer_bytes = host.buffer_bytes * room.host.runners;
    (memory.paged_bytes, memory.call_read_bytes) = (host.paged_bytes, host.call_read_bytes);
    Ok(Plan { homes, memory })
}

fn on_gpu_bytes(constants: &[Constant]) -> u64 {
    constants.iter().filter(|it| it.record.on_gpu).map(padded_bytes).sum()
}

impl Plan {
    /// Takes the chosen constants out of the slab in device memory, into a plan for one of their own.
    pub fn split_off(&mut self, constants: &[Constant], is_chosen: impl Fn(usize) -> bool) -> Self {
        let (mut other, mut kept_bytes) =
            (Self { homes: BTreeMap::new(), memory: MemoryPlan::default() }, 0);
        self.homes.retain(|&at, home| {
            let Home::Device(offset) = home else { return true };
            if is_chosen(at) {
                other.homes.insert(
                    at,
                    Home::Device(pack(&mut other.memory.resident_bytes, &constants[at])),
                );
            } else {
                *offset = pack(&mut kept_bytes, &constants[at]);
            }
            !is_chosen(at)
        });
        self.memory.resident_bytes = kept_bytes;
        other
    }
}

/// Gives its offset in a slab. The file does not pad constants, yet GPU kernels fault on a
/// misaligned pointer.
fn pack(slab_len: &mut u64, constant: &Constant) -> usize {
    let offset = slab_len.next_multiple_of(DEVICE_ALIGNMENT as u64);
    *slab_len = offset + constant.bytes();
    offset as usize
}

/// Working memory grows with the width of the model and with its vocabulary, as the weights do.
pub fn default_reserve(weights: u64) -> u64 {
    (weights / 32).max(64 << 20)
}

/// What it takes on a GPU, where the next constant starts at an aligned address.
pub fn padded_bytes(constant: &Constant) -> u64 {
    constant.bytes().next_multiple_of(DEVICE_ALIGNMENT as u64)
}

impl GpuRoom {
    /// Whether each constant is offloaded.
    fn fit(
        &self,
        constants: &[Constant],
        weights: u64,
        reserve: u64,
    ) -> Result<Vec<bool>, ErrorKind> {
        let budget = self.budget.filter(|&budget| budget < self.free);
        let excess = weights.saturating_add(reserve).saturating_sub(budget.unwrap_or(self.free));
        let movable = offload::movable_bytes(constants);
        if excess == 0 || (self.may_offload && excess <= movable) {
            return Ok(offload::choose(constants, excess));
        }
        Err(ErrorKind::DoesNotFit(Shortfall {
            device: self.device,
            weight_bytes: weights,
            reserve_bytes: reserve,
            movable_bytes: movable,
            free_bytes: self.free,
            total_bytes: self.total,
            budget_bytes: budget,
            missing_bytes: excess,
        }))
    }
}
