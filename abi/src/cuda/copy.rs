//! Copies between device tensors of any strides. They use the driver's pitched copies, so we
//! ship no kernel that would have to suit each GPU.

use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY3D, CUdeviceptr, CUmemorytype};
use smallvec::SmallVec;

use super::Context;
use crate::{Error, Tensor};

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` on every device.
const MOST_PITCH: usize = i32::MAX as usize;

/// One dimension, with its steps in bytes.
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    target_step: usize,
    source_step: usize,
}

type Axes = SmallVec<[Axis; 4]>;

/// Queues a copy between tensors of one shape and type on the context's device.
pub(super) fn copy(context: &Context, target: &Tensor, source: &Tensor) -> Result<(), Error> {
    let (to, from) = (target.device_address()?, source.device_address()?);
    if target.numel() == 0 {
        return Ok(());
    }
    let size = target.dtype().size();
    let steps = target.strides().iter().zip(source.strides());
    let axes = (target.sizes().iter().zip(steps)).filter(|(count, _)| **count > 1).map(
        |(&count, (to, from))| Axis { count, target_step: to * size, source_step: from * size },
    );
    let (repeated, mut filled): (Axes, Axes) = axes.partition(|axis| axis.source_step == 0);
    let _current = context.enter()?;
    copy_axes(context, to, from, size, filled.clone())?;
    // A pitch cannot be 0, so what the source repeats is doubled within the target instead.
    filled.iter_mut().for_each(|axis| axis.source_step = axis.target_step);
    for Axis { count, target_step: step, .. } in repeated {
        let along = |count| Axis { count, target_step: step, source_step: step };
        for done in (0..usize::BITS).map(|power| 1 << power).take_while(|&done| done < count) {
            let axes = filled.iter().copied().chain([along(done.min(count - done))]);
            copy_axes(context, to + (done * step) as u64, to, size, axes.collect())?;
        }
        filled.push(along(count));
    }
    Ok(())
}

/// Copies `width` bytes at each position that the axes span.
fn copy_axes(
    context: &Context,
    to: CUdeviceptr,
    from: CUdeviceptr,
    mut width: usize,
    mut axes: Axes,
) -> Result<(), Error> {
    while let Some(index) =
        axes.iter().position(|axis| axis.target_step == width && axis.source_step == width)
    {
        width *= axes.remove(index).count;
    }
    // The longest comes first, so that it is the one that the driver walks.
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.count));
    let is_pitch = |step| (width..=MOST_PITCH).contains(&step);
    let Context { driver, stream, .. } = context;
    match axes[..] {
        // SAFETY: here and below, the context is current, and `copy` has checked that both
        // tensors lie in their storage.
        [] => unsafe { driver.cuMemcpyDtoDAsync_v2(to, from, width, *stream) },
        // SAFETY: as above.
        [rows] if is_pitch(rows.target_step) && is_pitch(rows.source_step) => unsafe {
            driver.cuMemcpy3DAsync_v2(&pitched(to, from, width, rows), *stream)
        },
        [ref inner @ .., outer] => (0..outer.count).try_for_each(|index| {
            let (to, from) = (
                to + (index * outer.target_step) as u64,
                from + (index * outer.source_step) as u64,
            );
            copy_axes(context, to, from, width, inner.into())
        }),
    }
}

/// The 3D call, since the 2D one may refuse pitches that the driver did not choose.
fn pitched(to: CUdeviceptr, from: CUdeviceptr, width: usize, rows: Axis) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcDevice: from,
        srcPitch: rows.source_step,
        srcHeight: rows.count,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstDevice: to,
        dstPitch: rows.target_step,
        dstHeight: rows.count,
        WidthInBytes: width,
        Height: rows.count,
        Depth: 1,
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcHost: ptr::null(),
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstHost: ptr::null_mut(),
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
    }
}
