//! Copies, with the waiting rules of NVIDIA's "API synchronization behavior".

use std::ops::Range;
use std::time::Duration;
use std::{ptr, slice, thread};

use super::export;
use crate::memory::{containing, overlap};
use crate::settings::Bus;
use crate::state::*;

const MEMORY_TYPE_DEVICE: u32 = 2;

/// One half of a `CUDA_MEMCPY3D`.
#[repr(C)]
struct Side {
    x_bytes: usize,
    y: usize,
    z: usize,
    level: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    reserved: usize,
    pitch: usize,
    height: usize,
}

#[repr(C)]
pub struct Copy3d {
    source: Side,
    target: Side,
    width: usize,
    height: usize,
    depth: usize,
}

export! {
    /// Pageable memory is read at once, and pinned memory when the copy's turn comes.
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) = call |state| {
        let target = state.device_range(to, len)?;
        // SAFETY: the caller's memory, which it keeps while it is pinned.
        let bytes = move || unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(from), len) };
        let staged = (!state.is_pinned(from, len)?).then(|| bytes().to_vec());
        if staged.is_some() {
            state.forbid_in_capture(stream, CAPTURE_UNSUPPORTED, "a capture copies pageable memory")?;
        }
        state.report.uploaded_bytes += len;
        let copy = move |state: &mut State| {
            if let Some(staged) = &staged {
                state.memory.write(to, staged);
                return Ok(());
            }
            state.require_still_pinned(from, len)?;
            match state.settings.bus {
                Bus::Free => return Ok(()),
                Bus::Unlimited => {}
                Bus::BytesPerSecond(rate) => {
                    thread::sleep(Duration::from_secs_f64(len as f64 / rate as f64));
                }
            }
            state.memory.write(to, bytes());
            Ok(())
        };
        state.enqueue(stream, vec![target], copy).map(drop)
    };

    /// Into pageable memory it returns only when it is done.
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: Handle) = call |state| {
        let (source, is_pinned) = (state.device_range(from, len)?, state.is_pinned(to, len)?);
        if !is_pinned {
            state.forbid_in_capture(stream, CAPTURE_UNSUPPORTED, "a capture copies pageable memory")?;
        }
        state.report.downloaded_bytes += len;
        let end = state.enqueue(stream, vec![source], move |state| {
            if is_pinned {
                state.require_still_pinned(to, len)?;
            }
            let start = ptr::with_exposed_provenance_mut(to);
            // SAFETY: the caller's memory, which it keeps while it waits or while it is pinned.
            state.memory.read(from, unsafe { slice::from_raw_parts_mut(start, len) });
            Ok(())
        })?;
        if is_pinned { Ok(()) } else { state.run_until(end) }
    };

    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: Handle) = call |state| {
        state.copy_rows(vec![(to, from)], len, stream)
    };

    /// Only between linear device memory.
    cuMemcpy3DAsync_v2(copy: Option<&Copy3d>, stream: Handle) = call |state| {
        let &Copy3d { ref source, ref target, width, height, depth } = copy.ok_or(INVALID_VALUE)?;
        for side in [source, target] {
            let is_linear = side.memory_type == MEMORY_TYPE_DEVICE && side.level == 0;
            state.require(is_linear && side.reserved == 0, INVALID_VALUE, "not device memory")?;
            let pitches = width + side.x_bytes..=i32::MAX as usize;
            let fits = pitches.contains(&side.pitch) && side.height >= height + side.y;
            state.require(fits, INVALID_VALUE, "a pitch or a height is out of range")?;
        }
        let row = |side: &Side, z, y| {
            side.device + ((side.z + z) * side.height + side.y + y) * side.pitch + side.x_bytes
        };
        let positions = (0..depth).flat_map(|z| (0..height).map(move |y| (z, y)));
        let rows = positions.map(|(z, y)| (row(target, z, y), row(source, z, y)));
        state.copy_rows(rows.collect(), width, stream)
    };

    cuMemsetD8Async(to: usize, value: u8, len: usize, stream: Handle) = call |state| {
        let target = state.device_range(to, len)?;
        let fill = move |state: &mut State| {
            state.memory.write(to, &vec![value; len]);
            Ok(())
        };
        state.enqueue(stream, vec![target], fill).map(drop)
    };
}

impl State {
    pub fn device_range(&mut self, start: usize, len: usize) -> Outcome<Range<usize>> {
        let (device, range) = (self.current()?, start..start.saturating_add(len));
        let problem = "a range is not within one allocation of the current device";
        self.require(self.memory.holds(device, &range), INVALID_VALUE, problem).map(|()| range)
    }

    fn is_pinned(&mut self, start: usize, len: usize) -> Outcome<bool> {
        let range = start..start.saturating_add(len);
        let is_host = start != 0 && !overlap(&range, &self.memory.addresses);
        self.require(is_host, INVALID_VALUE, "a host pointer is null, or is a device's")?;
        Ok(containing(&self.pinned, &range).is_some())
    }

    fn require_still_pinned(&mut self, start: usize, len: usize) -> Outcome {
        let is_pinned = self.is_pinned(start, len)?;
        self.require(is_pinned, ILLEGAL_ADDRESS, "memory was unpinned with a copy still queued")
    }

    /// Each row is a target and a source.
    fn copy_rows(&mut self, rows: Vec<(usize, usize)>, len: usize, stream: Handle) -> Outcome {
        let mut uses = Vec::new();
        for &(to, from) in &rows {
            let (target, source) = (self.device_range(to, len)?, self.device_range(from, len)?);
            self.require(!overlap(&target, &source), INVALID_VALUE, "a copy overlaps itself")?;
            uses.extend([target, source]);
        }
        let copy = move |state: &mut State| {
            let mut bytes = vec![0; len];
            for &(to, from) in &rows {
                state.report.fetched_bytes += usize::from(state.memory.is_on_host(from)) * len;
                state.memory.read(from, &mut bytes);
                state.memory.write(to, &bytes);
            }
            Ok(())
        };
        self.enqueue(stream, uses, copy).map(drop)
    }
}
