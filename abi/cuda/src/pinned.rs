//! Host memory that the GPU can reach by itself.

use std::sync::{Arc, PoisonError};
use std::{ptr, slice};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTREGISTER_DEVICEMAP};
use memmap2::{Advice, MmapMut};

use crate::Error;
use crate::Stream;

/// Our own pages, registered with the driver. If it refuses that, as some do from 2 GiB on, they
/// are the driver's own.
pub struct PinnedMemory {
    stream: Arc<Stream>,
    registered: Option<MmapMut>,
    bytes: *mut [u8],
    device_start: usize,
}

// SAFETY: the bytes are only reached through `&mut self`, and any thread may free them.
unsafe impl Send for PinnedMemory {}
// SAFETY: as above.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    /// For copies.
    pub fn for_staging(stream: &Arc<Stream>, len: usize) -> Result<Self, Error> {
        Self::pin(stream, len, 0, 0)
    }

    /// For kernels, which then read it over the bus.
    pub(crate) fn mapped(stream: &Arc<Stream>, len: usize) -> Result<Self, Error> {
        let (_current, mut start) = (stream.enter()?, 0);
        let mut pinned =
            Self::pin(stream, len, CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTALLOC_DEVICEMAP)?;
        // SAFETY: the memory has just been pinned for this, in the current context.
        unsafe {
            stream.driver().cuMemHostGetDevicePointer_v2(&mut start, pinned.bytes.cast(), 0)
        }?;
        pinned.device_start = start as usize;
        Ok(pinned)
    }

    fn pin(
        stream: &Arc<Stream>,
        len: usize,
        register_flags: u32,
        allocate_flags: u32,
    ) -> Result<Self, Error> {
        let mut pages = MmapMut::map_anon(len).map_err(|_| Error::out_of_memory(len))?;
        let _ = pages.advise(Advice::HugePage);
        let (_current, mut start) = (stream.enter()?, pages.as_mut_ptr().cast());
        // SAFETY: the mapping is ours, and is unregistered before it is unmapped.
        let outcome = unsafe { stream.driver().cuMemHostRegister_v2(start, len, register_flags) };
        let registered = outcome.ok().and(Some(pages));
        if registered.is_none() {
            // SAFETY: the context is current.
            match unsafe { stream.driver().cuMemHostAlloc(&mut start, len, allocate_flags) } {
                Err(Error::OutOfMemory(_)) => return Err(Error::out_of_memory(len)),
                outcome => outcome?,
            }
            // SAFETY: the driver has given us that many bytes, which it need not have set.
            unsafe { start.write_bytes(0, len) };
        }
        let call = if registered.is_some() { "cuMemHostRegister" } else { "cuMemHostAlloc" };
        stream.pinned_by.lock().unwrap_or_else(PoisonError::into_inner).insert(call);
        let bytes = ptr::slice_from_raw_parts_mut(start.cast(), len);
        Ok(Self { stream: Arc::clone(stream), registered, bytes, device_start: 0 })
    }

    /// Whether `O_DIRECT` can read into it. With some drivers, it cannot into their own memory.
    pub fn takes_direct_reads(&self) -> bool {
        self.registered.is_some()
    }

    /// No queued work may be using them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: they are ours and initialized, until this is dropped.
        unsafe { slice::from_raw_parts_mut(self.bytes.cast(), self.bytes.len()) }
    }

    /// Where kernels find the first byte of mapped memory.
    pub fn device_start(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.device_start)
    }

    /// Where they find all of it.
    pub fn device_addresses(&self) -> std::ops::Range<usize> {
        self.device_start..self.device_start + self.bytes.len()
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: we pinned it in this way, and `release` waits until no queued work uses it.
        self.stream.release(|driver| unsafe {
            match self.registered {
                Some(_) => driver.cuMemHostUnregister(self.bytes.cast()),
                None => driver.cuMemFreeHost(self.bytes.cast()),
            }
        });
    }
}
