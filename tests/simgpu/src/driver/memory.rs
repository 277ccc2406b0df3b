//! Allocating device memory, and pinning the host's.

use memmap2::MmapMut;

use super::{Out, export};
use crate::memory::overlap;
use crate::settings::Kernels;
use crate::state::*;

const DEVICEMAP: u32 = 2;

/// The driver serves large requests in 2 MiB pages.
fn footprint(len: usize) -> usize {
    len.checked_next_multiple_of(if len > 1 << 20 { 2 << 20 } else { 512 }).unwrap_or(len)
}

export! {
    cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) = call |state| {
        let device = state.current()?;
        free.set(state.settings.memory - state.devices[device].used_bytes)?;
        total.set(state.settings.memory)
    };

    /// New memory is NaN in every float type, so that reading it shows. If kernels are skipped
    /// their outputs are never written, so it is then an ordinary number.
    cuMemAlloc_v2(start: Out<usize>, len: usize) = call |state| {
        let device = state.current()?;
        state.forbid_unless_relaxed()?;
        state.require(len > 0, INVALID_VALUE, "the size is 0")?;
        state.charge(device, footprint(len))?;
        let filling = if state.settings.kernels == Kernels::Skipped { 0x11 } else { 0xff };
        let address = state.memory.allocate(device, len, filling);
        let allocated = state.memory.allocations.values().map(|it| it.value).sum();
        state.report.peak_allocated_bytes = state.report.peak_allocated_bytes.max(allocated);
        start.set(address)
    };

    /// It waits for nothing, so work that is still queued on the memory faults.
    cuMemFree_v2(start: usize) = completing_call |state| {
        let device = state.current()?;
        state.forbid_unless_relaxed()?;
        let is_own = state.memory.allocations.get(&start).is_some_and(|it| it.device == device);
        state.require(is_own, INVALID_VALUE, "that is no allocation of the current context")?;
        let len = state.memory.free(start).map_or(0, |freed| freed.value);
        state.devices[device].used_bytes -= footprint(len);
        Ok(())
    };

    cuMemHostRegister_v2(start: usize, len: usize, flags: u32) = call |state| {
        if len > state.settings.most_registered {
            return Err(NOT_SUPPORTED);
        }
        // SAFETY: the caller gives up the range for the time of the call.
        unsafe { state.pin(start, len, flags) }
    };

    /// Memory for copies starts off a block, so that `O_DIRECT` fails on it, as with some drivers.
    cuMemHostAlloc(result: Out<usize>, len: usize, flags: u32) = call |state| {
        let skew = if flags & DEVICEMAP == 0 { 256 } else { 0 };
        let mut pages = MmapMut::map_anon(skew + len).map_err(|_| OUT_OF_MEMORY)?;
        let start = pages.as_mut_ptr().expose_provenance() + skew;
        // SAFETY: the pages are new.
        unsafe { state.pin(start, len, flags) }?;
        state.host_allocations.insert(start, pages);
        result.set(start)
    };

    cuMemFreeHost(start: usize) = completing_call |state| {
        let is_own = state.host_allocations.contains_key(&start);
        state.require(is_own, INVALID_VALUE, "cuMemHostAlloc did not give that")?;
        state.unpin(start).map(|()| drop(state.host_allocations.remove(&start)))
    };

    /// It differs from the host's address, as it may on a real device.
    cuMemHostGetDevicePointer_v2(result: Out<usize>, host: usize, flags: u32) = call |state| {
        state.current()?;
        match state.memory.window_starts.get(&host) {
            Some(&start) if flags == 0 => result.set(start),
            _ => state.violation(INVALID_VALUE, "no mapped range starts there"),
        }
    };

    cuMemHostUnregister(start: usize) = completing_call |state| {
        let is_registered = !state.host_allocations.contains_key(&start);
        state.require(is_registered, NOT_REGISTERED, "cuMemHostAlloc gave that")?;
        state.unpin(start)
    };
}

impl State {
    /// # Safety
    /// No other thread may be using the range.
    unsafe fn pin(&mut self, start: usize, len: usize, flags: u32) -> Outcome {
        let (device, range) = (self.current()?, start..start + len);
        self.forbid_unless_relaxed()?;
        let is_host = start != 0 && len > 0 && !overlap(&range, &self.memory.addresses);
        self.require(is_host && flags < 16, INVALID_VALUE, "that is no range of host memory")?;
        let is_new = self.pinned.iter().all(|(&at, it)| !overlap(&range, &(at..at + it.value)));
        self.require(is_new, ALREADY_REGISTERED, "the range is pinned already")?;
        if flags & DEVICEMAP != 0 {
            self.require(
                start.is_multiple_of(4096),
                NOT_SUPPORTED,
                "only whole pages can be mapped",
            )?;
            // SAFETY: the caller's promise.
            unsafe { self.memory.open_window(device, start, len) };
        }
        self.pinned.insert(start, Owned { device, value: len });
        Ok(())
    }

    fn unpin(&mut self, start: usize) -> Outcome {
        self.current()?;
        self.forbid_unless_relaxed()?;
        self.memory.close_window(start);
        let was_pinned = self.pinned.remove(&start).is_some();
        self.require(was_pinned, NOT_REGISTERED, "no pinned range starts there")
    }
}
