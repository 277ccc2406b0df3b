//! Fenced tensors, which show whether a kernel reaches outside them.
//!
//! On the host a tensor lies against pages that fault. A fault on a GPU would poison its context,
//! so a tensor there gets margins, whose filling shows in the results if a kernel reads it.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::Error;

const PAGE: usize = 4096;

/// One of the two ways to fence tensors. A call must pass with each.
#[derive(Clone)]
pub struct Fence {
    /// On the host, whether a tensor ends where a page does, or else starts there. On a GPU it
    /// chooses the filling.
    pub(crate) is_at_end: bool,
    pub(crate) is_breached: Arc<AtomicBool>,
}

impl Fence {
    /// The bytes that fault on each side of a tensor on the host. They take only addresses.
    pub const LEAST_GUARD: usize = 256 << 20;

    /// The two ways.
    pub fn both() -> [Self; 2] {
        [true, false].map(|is_at_end| Self { is_at_end, is_breached: Arc::default() })
    }

    /// Whether a margin was written, of a tensor on a GPU that has since been dropped.
    pub fn is_breached(&self) -> bool {
        self.is_breached.load(Relaxed)
    }

    pub(crate) fn on_host(&self, len: usize) -> Result<GuardedPages, Error> {
        let map = || {
            let inner = len.checked_next_multiple_of(PAGE)?;
            let guard = inner.max(Self::LEAST_GUARD);
            let len_in_all = guard.checked_mul(2)?.checked_add(inner)?;
            let skip = guard + if self.is_at_end { inner - len } else { 0 };
            // SAFETY: the mapping is new, and the inner pages lie in it.
            unsafe {
                let (none, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
                let base = mm::mmap_anonymous(ptr::null_mut(), len_in_all, none, flags).ok()?;
                let pages = GuardedPages { base: base.cast(), len: len_in_all, skip };
                let access = MprotectFlags::READ | MprotectFlags::WRITE;
                mm::mprotect(base.byte_add(guard), inner, access).ok().map(|()| pages)
            }
        };
        map().ok_or(Error::out_of_memory(len))
    }
}

/// Zeros, with pages that fault on each side.
pub(crate) struct GuardedPages {
    base: *mut u8,
    len: usize,
    skip: usize,
}

impl GuardedPages {
    pub fn start(&self) -> *mut u8 {
        self.base.wrapping_add(self.skip)
    }
}

impl Drop for GuardedPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its tensor is gone.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}
