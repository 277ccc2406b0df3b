//! Host memory that the GPU can reach by itself.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_DEVICEMAP;
use memmap2::{Advice, MmapMut};

use super::Context;
use crate::Error;

/// The pages are our own and only registered with the driver, because some drivers allocate pinned
/// memory that `O_DIRECT` cannot read into.
pub struct PinnedMemory {
    context: Arc<Context>,
    memory: MmapMut,
    device_start: usize,
}

impl PinnedMemory {
    /// For copies.
    pub(super) fn for_staging(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        Self::pin(context, len, 0)
    }

    /// For kernels, which then read it over the bus.
    pub(super) fn mapped(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let _current = context.enter()?;
        let (mut pinned, mut start) = (Self::pin(context, len, CU_MEMHOSTREGISTER_DEVICEMAP)?, 0);
        let host_start = pinned.memory.as_mut_ptr().cast();
        // SAFETY: the memory has just been registered for this, in the current context.
        unsafe { context.driver.cuMemHostGetDevicePointer_v2(&mut start, host_start, 0) }?;
        pinned.device_start = start as usize;
        Ok(pinned)
    }

    fn pin(context: &Arc<Context>, len: usize, flags: u32) -> Result<Self, Error> {
        let mut memory = MmapMut::map_anon(len).map_err(|_| Error::out_of_memory(len))?;
        let _ = memory.advise(Advice::HugePage);
        let _current = context.enter()?;
        // SAFETY: the mapping is ours, and is unregistered before it is unmapped.
        unsafe { context.driver.cuMemHostRegister_v2(memory.as_mut_ptr().cast(), len, flags) }?;
        Ok(Self { context: Arc::clone(context), memory, device_start: 0 })
    }

    /// The bytes, which start on a page. No queued work may be using them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    /// Where kernels find the first byte of mapped memory.
    pub fn device_start(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.device_start)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let start = self.memory.as_mut_ptr().cast();
        // SAFETY: the registration is ours, and `release` waits until no queued work uses it.
        self.context.release(|driver| unsafe { driver.cuMemHostUnregister(start) });
    }
}
