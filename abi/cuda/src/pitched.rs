//! Strided copies with the driver's own calls, for where our kernels must not or cannot run.

use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY3D, CUdeviceptr, CUmemorytype};

use crate::kernels::copy::Axes;
use crate::{Axis, Error, Stream};

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` on every device.
const MOST_PITCH: usize = i32::MAX as usize;

/// # Safety
/// As for [`Stream::copy`].
pub(crate) unsafe fn copy(
    stream: &Stream,
    to: CUdeviceptr,
    from: CUdeviceptr,
    size: usize,
    axes: Axes,
) -> Result<(), Error> {
    let (repeated, mut filled): (Axes, Axes) =
        axes.into_iter().partition(|axis| axis.source_step == 0);
    let _current = stream.enter()?;
    // SAFETY: the caller's promise covers every part of the axes, and the context is current.
    let copy = |to, from, axes| unsafe { copy_axes(stream, to, from, size, axes) };
    copy(to, from, filled.clone())?;
    // A pitch cannot be 0, so what the source repeats is doubled within the target instead.
    filled.iter_mut().for_each(|axis| axis.source_step = axis.target_step);
    for Axis { count, target_step: step, .. } in repeated {
        let along = |count| Axis { count, target_step: step, source_step: step };
        for done in (0..usize::BITS).map(|power| 1 << power).take_while(|&done| done < count) {
            let axes = filled.iter().copied().chain([along(done.min(count - done))]);
            copy(to + (done * step) as u64, to, axes.collect())?;
        }
        filled.push(along(count));
    }
    Ok(())
}

/// Copies `width` bytes at each position that the axes span.
///
/// # Safety
/// As for [`Stream::copy`], and the context must be current.
unsafe fn copy_axes(
    stream: &Stream,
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
    let driver = stream.driver();
    match axes[..] {
        // SAFETY: the caller's promise.
        [] => unsafe { driver.cuMemcpyDtoDAsync_v2(to, from, width, stream.handle()) },
        // SAFETY: as above.
        [rows] if is_pitch(rows.target_step) && is_pitch(rows.source_step) => unsafe {
            driver.cuMemcpy3DAsync_v2(&pitched(to, from, width, rows), stream.handle())
        },
        [ref inner @ .., outer] => (0..outer.count).try_for_each(|index| {
            let (to, from) = (
                to + (index * outer.target_step) as u64,
                from + (index * outer.source_step) as u64,
            );
            // SAFETY: as above.
            unsafe { copy_axes(stream, to, from, width, inner.into()) }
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
