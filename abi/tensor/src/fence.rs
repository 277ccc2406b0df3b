//! Fenced tensors, which show whether a kernel reaches outside them.
//!
//! On the host a tensor lies against pages that fault. A fault on a GPU would poison its context,
//! so a tensor there gets margins, whose filling shows in the results if a kernel reads it.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aotload_cuda::MemoryPool;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::{Account, DType, Dims, Error, Number, Storage, Tensor, extent};

const PAGE: usize = 4096;
const LEAST_MARGIN: usize = 16 << 10;

/// One of the two ways to fence tensors. A call must pass with each.
#[derive(Clone)]
pub struct Fence {
    /// On the host, whether a tensor ends where a page does, or else starts there. On a GPU it
    /// chooses the filling.
    is_at_end: bool,
    is_breached: Arc<AtomicBool>,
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

    /// Zeros, between margins that would each hold the tensor with no size below 1.
    pub(crate) fn on_gpu(
        &self,
        pool: &Arc<MemoryPool>,
        dtype: DType,
        (sizes, strides): (&[usize], &[usize]),
    ) -> Result<Tensor, Error> {
        let count = extent(dtype, sizes, strides, 0)? / dtype.size();
        let not_empty = Dims::from_iter(sizes.iter().map(|&size| size.max(1)));
        let margin = extent(dtype, &not_empty, strides, 0)?.max(LEAST_MARGIN);
        let margin = margin.next_multiple_of(256) / dtype.size();
        let (all, step) = ([2 * margin + count][..].into(), [1][..].into());
        let whole = Tensor::allocate_in(Some(pool), dtype, all, step, Account::NONE)?;
        // An integer may be an index, and -1 and 0 are valid ones.
        let filling = match (dtype.is_inexact(), self.is_at_end) {
            _ if dtype.is_float8() => Number::Int(0),
            (true, true) => Number::Float(f64::NAN),
            (true, false) => Number::Float(3e4),
            (false, is_at_end) => Number::Int(-i64::from(is_at_end)),
        };
        let inner = whole.narrow(0, margin, count)?;
        let parts = [whole.narrow(0, 0, margin)?, whole.narrow(0, margin + count, margin)?];
        let element = Tensor::zeros(dtype, &[], Account::NONE)?.filled([filling])?.to_bytes()?;
        let margins = Margins { parts, element, is_breached: Arc::clone(&self.is_breached) };
        // SAFETY: the memory is new, and the margins keep all of it for as long as the result.
        unsafe {
            whole.fill(filling, Account::NONE)?;
            inner.fill(Number::Int(0), Account::NONE)?;
            let bytes = (inner.data(), count * dtype.size());
            let storage = Storage::foreign(Some(Arc::clone(pool)), bytes, Box::new(margins));
            Ok(Tensor::over(storage, dtype, sizes.into(), strides.into(), 0))
        }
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

struct Margins {
    parts: [Tensor; 2],
    element: Vec<u8>,
    is_breached: Arc<AtomicBool>,
}

impl Drop for Margins {
    fn drop(&mut self) {
        let is_filling = |it: &[u8]| it == self.element;
        let is_intact = |part: &Tensor| {
            part.to_bytes().is_ok_and(|bytes| bytes.chunks(self.element.len()).all(is_filling))
        };
        self.is_breached.fetch_or(!self.parts.iter().all(is_intact), Relaxed);
    }
}
