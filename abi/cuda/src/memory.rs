//! One allocation from the driver.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use crate::Error;
use crate::{Stream, ledger};

/// Device memory, which is entered in the ledger for as long as it lives.
pub struct DeviceMemory {
    pub(crate) stream: Arc<Stream>,
    pub(crate) start: CUdeviceptr,
    pub(crate) len: usize,
}

impl DeviceMemory {
    pub(crate) fn allocate(stream: &Arc<Stream>, len: usize) -> Result<Self, Error> {
        let mut start = 0;
        if len > 0 {
            let _current = stream.enter()?;
            // SAFETY: the context is current.
            let outcome = unsafe { stream.driver().cuMemAlloc_v2(&mut start, len) };
            outcome.map_err(|error| error.asking_for(len))?;
            ledger::allocated(len);
        }
        Ok(Self { stream: Arc::clone(stream), start, len })
    }

    /// The address of the first byte. Only the device can dereference it.
    pub fn start(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.start as usize)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the allocation is ours, and `release` waits until no queued work uses it.
            self.stream.release(|driver| unsafe { driver.cuMemFree_v2(self.start) });
            ledger::freed(self.len);
        }
    }
}
