//! Descriptors for the tensor memory accelerator. Their arguments are checked, and no kernel that
//! reads one can be interpreted.

use std::slice;

use super::{Out, export};
use crate::state::*;

/// By `CUtensorMapDataType`.
const ELEMENT_BYTES: [u64; 13] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4];

export! {
    /// The descriptor holds the address, so that a launch checks that too.
    cuTensorMapEncodeTiled(
        map: *mut [usize; 16], kind: u32, rank: u32, start: usize, sizes: *const u64,
        strides: *const u64, box_sizes: *const u32, steps: *const u32, interleave: u32, swizzle: u32,
        promotion: u32, fill: u32,
    ) = call |state| {
        state.require(state.settings.architecture >= 90, NOT_SUPPORTED, "the GPU has no such unit")?;
        let is_known = (1..=5).contains(&rank) && interleave == 0 && swizzle < 4 && promotion < 4 && fill < 2;
        let element = ELEMENT_BYTES.get(kind as usize).filter(|_| is_known && map.addr().is_multiple_of(64));
        let Some(&element) = element else {
            return state.violation(INVALID_VALUE, "a type, a rank or an option is out of range");
        };
        let rank = rank as usize;
        // SAFETY: the caller passes a value for each dimension, but no stride for the first.
        let (sizes, strides, box_sizes, steps, map) = unsafe {
            let (boxes, steps) = (slice::from_raw_parts(box_sizes, rank), slice::from_raw_parts(steps, rank));
            let map = Out(map.cast::<std::mem::MaybeUninit<[usize; 16]>>().as_mut());
            (slice::from_raw_parts(sizes, rank), slice::from_raw_parts(strides, rank - 1), boxes, steps, map)
        };
        let fits = start.is_multiple_of(16)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|stride| stride % 16 == 0)
            && box_sizes.iter().all(|size| (1..=256).contains(size))
            && (u64::from(box_sizes[0]) * element).is_multiple_of(16)
            && steps.iter().all(|step| (1..=8).contains(step));
        state.require(fits, INVALID_VALUE, "a size, a stride or the address is out of range")?;
        let outer: u64 = sizes[1..].iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
        state.device_range(start, (outer + sizes[0] * element) as usize)?;
        map.set(std::array::from_fn(|at| if at == 0 { start } else { 0 }))
    };
}
