//! The memory behind tensors.

use std::alloc::{self, Layout};
use std::sync::Arc;

use crate::Error;
use crate::cuda::{Block, Pool};

/// What PyTorch's allocator gives, and so what compiled kernels may count on.
const ALIGNMENT: usize = 64;

/// A range of bytes that the artifact's code reads and writes through raw pointers.
pub(crate) struct Storage {
    start: *mut u8,
    len: usize,
    owner: Owner,
    /// Set if the bytes are on a device, where the host cannot dereference them.
    pool: Option<Arc<Pool>>,
}

enum Owner {
    Borrowed,
    Heap(*mut u8, Layout),
    Pool { _block: Block },
}

// SAFETY: the bytes belong to no thread. They are only written while being filled, or during a
// run, when the contract of `Container::run` keeps everyone else away.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    /// On the device of `pool`, or else on the host.
    pub(crate) fn allocate(pool: Option<&Arc<Pool>>, len: usize) -> Result<Self, Error> {
        let Some(pool) = pool else { return Self::allocate_on_host(len) };
        let block = pool.allocate(len)?;
        let (start, pool) = (block.start(), Some(Arc::clone(pool)));
        Ok(Self { start, len, owner: Owner::Pool { _block: block }, pool })
    }

    /// Zeroed, because the artifact may leave parts unwritten that are later read as bytes.
    fn allocate_on_host(len: usize) -> Result<Self, Error> {
        // Aligning by hand lets `calloc` serve it, which does not touch fresh pages.
        let layout = len.checked_add(ALIGNMENT).and_then(|len| Layout::array::<u8>(len).ok());
        let layout = layout.ok_or(Error::OutOfMemory(len))?;
        // SAFETY: the size is not zero.
        let block = unsafe { alloc::alloc_zeroed(layout) };
        if block.is_null() {
            return Err(Error::OutOfMemory(len));
        }
        let start = block.wrapping_add(block.addr().wrapping_neg() % ALIGNMENT);
        Ok(Self { start, len, owner: Owner::Heap(block, layout), pool: None })
    }

    /// # Safety
    /// The range must stay readable and writable for as long as a tensor uses it, on the device
    /// of `pool` or else on the host.
    pub(crate) unsafe fn borrow(pool: Option<Arc<Pool>>, start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: Owner::Borrowed, pool }
    }

    pub(crate) fn pool(&self) -> Option<&Arc<Pool>> {
        self.pool.as_ref()
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.owner, Owner::Borrowed)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Owner::Heap(block, layout) = self.owner {
            // SAFETY: `allocate_on_host` got this block with this layout.
            unsafe { alloc::dealloc(block, layout) }
        }
    }
}
