//! The plan step: where each constant will live, against the memory that is free. It is a pure
//! function.

mod offload;
#[cfg(test)]
mod tests;

use std::ops::Range;

use aotload_abi::DEVICE_ALIGNMENT;

use crate::{Constant, Device, ErrorKind, Shortfall};

/// The memory that a load may use, in bytes.
pub(crate) struct Room {
    /// `None` if Linux does not say.
    pub host: Option<u64>,
    pub gpu: Option<GpuRoom>,
}

pub(crate) struct GpuRoom {
    pub device: Device,
    pub free: u64,
    pub total: u64,
    pub budget: Option<u64>,
    /// `None` leaves the choice to the plan.
    pub reserve: Option<u64>,
    pub may_offload: bool,
    /// The most host memory that the ring pins during the load.
    pub ring: u64,
}

pub(crate) enum Home {
    /// These bytes of the file's mapping are the constant's storage.
    Mapped(Range<usize>),
    /// Its first element lies at `offset` of the slab in device memory, or of the offloaded one.
    /// Its storage starts `skipped` bytes before that, where other constants lie.
    Gpu { is_offloaded: bool, offset: usize, skipped: usize },
}

/// Bytes of the file, and their offset in a slab.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub source: Range<usize>,
    pub target: usize,
}

impl Span {
    pub fn target_end(&self) -> usize {
        self.target + self.source.len()
    }
}

/// One allocation that holds many constants.
#[derive(Default)]
pub(crate) struct Slab {
    /// In the order of their targets.
    pub spans: Vec<Span>,
    pub len: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// One for each constant, in order.
    pub homes: Vec<Home>,
    pub device: Slab,
    /// Pinned host memory, which the GPU reads directly.
    pub offloaded: Slab,
    pub reserve: u64,
    pub misaligned_bytes: u64,
    /// How much of what stays mapped cannot be in memory at the same time as the rest.
    pub paged_bytes: u64,
}

pub(crate) fn plan(constants: &[Constant], room: &Room) -> Result<Plan, ErrorKind> {
    let mut plan = Plan::default();
    let mut offloaded = vec![false; constants.len()];
    if let Some(gpu) = &room.gpu {
        let weights = constants.iter().filter(|it| it.on_gpu).map(padded_bytes).sum();
        plan.reserve = gpu.reserve.unwrap_or(default_reserve(weights));
        offloaded = gpu.fit(constants, weights, plan.reserve)?;
    }
    for (constant, is_offloaded) in constants.iter().zip(offloaded) {
        let home =
            if constant.on_gpu { plan.pack(constant, is_offloaded) } else { plan.map(constant) };
        plan.homes.push(home);
    }
    if let Some(available) = room.host {
        let streamed = (plan.device.len + plan.offloaded.len) as u64;
        // However small the weights, the ring has a few slots of that size.
        let ring = room.gpu.as_ref().map_or(0, |gpu| gpu.ring.min(2 * streamed));
        let pinned = plan.offloaded.len as u64 + ring;
        if pinned > available {
            return Err(ErrorKind::NoRoomToPin {
                needed_bytes: pinned,
                available_bytes: available,
            });
        }
        let mapped: u64 = constants.iter().filter(|it| !it.on_gpu).map(Constant::bytes).sum();
        plan.paged_bytes = mapped.saturating_sub(available);
    }
    Ok(plan)
}

/// Working memory grows with the width of the model and with its vocabulary, as the weights do.
fn default_reserve(weights: u64) -> u64 {
    (weights / 32).max(64 << 20)
}

fn padded_bytes(constant: &Constant) -> u64 {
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

impl Plan {
    /// Misaligned constants stay in the mapping too. Our kernels take any address, Inductor's use
    /// only unaligned loads, and a copy would be as large as the model.
    fn map(&mut self, constant: &Constant) -> Home {
        // A mapping starts on a page, so offsets in the file are as aligned as addresses.
        if !constant.storage_offset.is_multiple_of(constant.dtype().size()) {
            self.misaligned_bytes += constant.bytes();
        }
        Home::Mapped(constant.storage_offset..constant.storage_offset + constant.view.end)
    }

    /// The file does not pad these, yet GPU kernels fault on a misaligned pointer.
    fn pack(&mut self, constant: &Constant, is_offloaded: bool) -> Home {
        let slab = if is_offloaded { &mut self.offloaded } else { &mut self.device };
        let (storage, view) = (constant.storage_offset, &constant.view);
        let offset = slab.len.next_multiple_of(DEVICE_ALIGNMENT);
        slab.len = offset + view.len();
        if !view.is_empty() {
            let source = storage + view.start..storage + view.end;
            slab.spans.push(Span { source, target: offset });
        }
        Home::Gpu { is_offloaded, offset, skipped: view.start }
    }
}
