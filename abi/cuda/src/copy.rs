//! Copies to, from and within a device, and fills. Each is one call of the driver.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUdeviceptr;

use crate::kernels::Float;
use crate::kernels::copy::{Axes, Axis, COPY, Copy, MOST_AXES};
use crate::{Error, Stream, note_host_work, pitched};

impl Stream {
    /// Queues a copy from the host. The driver has taken pageable bytes when this returns.
    ///
    /// # Safety
    /// There must be room at `to`. Pinned bytes must stay until the stream has passed the copy.
    pub unsafe fn upload(&self, to: CUdeviceptr, bytes: &[u8]) -> Result<(), Error> {
        note_host_work("it copies from the host to the GPU")?;
        let _current = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            self.driver().cuMemcpyHtoDAsync_v2(
                to,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.handle(),
            )
        }
    }

    /// Queues a copy to the host. The driver has filled pageable bytes when this returns.
    ///
    /// # Safety
    /// As many bytes must lie at `from`, and pinned bytes must be left alone until the copy is done.
    pub unsafe fn download(&self, to: &mut [u8], from: CUdeviceptr) -> Result<(), Error> {
        note_host_work("it reads values from the GPU, as item() does")?;
        let _current = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            self.driver().cuMemcpyDtoHAsync_v2(
                to.as_mut_ptr().cast(),
                from,
                to.len(),
                self.handle(),
            )
        }
    }

    /// Queues a copy of elements of `size` bytes, within the device.
    ///
    /// # Safety
    /// All that the axes span from `to` and from `from` must be allocated, and aligned to `size`.
    pub unsafe fn copy(
        &self,
        to: CUdeviceptr,
        from: CUdeviceptr,
        size: usize,
        axes: impl Iterator<Item = Axis>,
    ) -> Result<(), Error> {
        let axes = joined(axes);
        let is_dense = |it: &Axis| (it.target_step, it.source_step) == (size, size);
        let is_one_run = axes.len() <= 1 && axes.iter().all(is_dense);
        if !is_one_run && self.uses_own_kernels.load(Relaxed) {
            let (mut widened, mut size) = (axes.clone(), size);
            if let Some((run, outer)) = widened.split_first_mut().filter(|it| is_dense(it.0)) {
                let steps = outer.iter().flat_map(|it| [it.target_step, it.source_step]);
                let bytes = run.count * size;
                size = widest_unit(steps.chain([to as usize, from as usize, bytes]));
                *run = Axis { count: bytes / size, target_step: size, source_step: size };
            }
            let copy = Copy { target: to, source: from, size, ..Copy::default() };
            // SAFETY: the caller's promise.
            match unsafe { self.launch_copy(copy, &widened) } {
                // Some containers have a driver without its compiler.
                Err(error) if error.rejects_image() => self.avoid_own_kernels(),
                outcome => return outcome,
            }
        }
        // SAFETY: the caller's promise.
        unsafe { pitched::copy(self, to, from, size, axes) }
    }

    /// Like [`Stream::copy`], from one type to another.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn convert(
        &self,
        (target, target_float): (CUdeviceptr, Float),
        (source, source_float): (CUdeviceptr, Float),
        axes: impl Iterator<Item = Axis>,
    ) -> Result<(), Error> {
        let size = if target_float == Float::F32 { 4 } else { 2 };
        let copy = Copy { target, source, size, target_float, source_float, ..Copy::default() };
        // SAFETY: the caller's promise.
        unsafe { self.launch_copy(copy, &joined(axes)) }
    }

    /// Queues giving each element the bytes of `value`. The source's steps must be 0.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn fill(
        &self,
        target: CUdeviceptr,
        value: &[u8],
        axes: impl Iterator<Item = Axis>,
    ) -> Result<(), Error> {
        let mut fill = Copy { target, size: value.len(), ..Copy::default() };
        fill.value.iter_mut().zip(value).for_each(|(byte, wanted)| *byte = *wanted);
        // SAFETY: the caller's promise.
        unsafe { self.launch_copy(fill, &joined(axes)) }
    }

    /// # Safety
    /// As for [`Stream::copy`].
    unsafe fn launch_copy(&self, mut copy: Copy, axes: &[Axis]) -> Result<(), Error> {
        if let Some((outer, inner)) = axes.split_last().filter(|_| axes.len() > MOST_AXES) {
            for _ in 0..outer.count {
                // SAFETY: it is a part of what the caller vouches for.
                unsafe { self.launch_copy(copy, inner) }?;
                copy.target += outer.target_step as u64;
                copy.source += outer.source_step as u64;
            }
            return Ok(());
        }
        (copy.items, copy.rank) = (axes.iter().map(|axis| axis.count).product(), axes.len());
        copy.axes[..axes.len()].copy_from_slice(axes);
        // SAFETY: the caller's promise.
        unsafe { self.launch(&COPY, COPY.grid_for(copy.items), &copy) }
    }
}

/// The most bytes that a kernel can move at once, given the addresses and distances involved.
pub fn widest_unit(bytes: impl IntoIterator<Item = usize>) -> usize {
    1 << bytes.into_iter().fold(16, |all, one| all | one).trailing_zeros()
}

/// As few axes as span the same elements, with the target's innermost first.
fn joined(axes: impl Iterator<Item = Axis>) -> Axes {
    let mut axes: Axes = axes.filter(|axis| axis.count != 1).collect();
    axes.sort_by_key(|axis| axis.target_step);
    axes.dedup_by(|outer, inner| {
        let continues = outer.target_step == inner.target_step * inner.count
            && outer.source_step == inner.source_step * inner.count;
        inner.count *= if continues { outer.count } else { 1 };
        continues
    });
    axes
}
