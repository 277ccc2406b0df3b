//! The memory behind tensors.

use std::alloc::{self, Layout};

use crate::Error;

/// What PyTorch's allocator gives, and so what compiled kernels may count on.
const ALIGNMENT: usize = 64;

/// A range of bytes that the artifact's code reads and writes through raw pointers.
pub(crate) struct Storage {
    start: *mut u8,
    len: usize,
    /// What to free, unless the bytes are borrowed.
    allocation: Option<(*mut u8, Layout)>,
}

// SAFETY: the bytes belong to no thread. They are only written while being filled, or during a
// run, when the contract of `Container::run` keeps everyone else away.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    /// Zeroed, because the artifact may leave parts unwritten that are later read as bytes.
    pub(crate) fn allocate(len: usize) -> Result<Self, Error> {
        // Aligning by hand lets `calloc` serve it, which does not touch fresh pages.
        let layout = len.checked_add(ALIGNMENT).and_then(|len| Layout::array::<u8>(len).ok());
        let layout = layout.ok_or(Error::OutOfMemory(len))?;
        // SAFETY: the size is not zero.
        let block = unsafe { alloc::alloc_zeroed(layout) };
        if block.is_null() {
            return Err(Error::OutOfMemory(len));
        }
        let start = block.wrapping_add(block.addr().wrapping_neg() % ALIGNMENT);
        Ok(Self { start, len, allocation: Some((block, layout)) })
    }

    /// # Safety
    /// The range must stay readable and writable for as long as a tensor uses it.
    pub(crate) unsafe fn borrow(start: *mut u8, len: usize) -> Self {
        Self { start, len, allocation: None }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.allocation.is_none()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some((block, layout)) = self.allocation {
            // SAFETY: `allocate` got this block with this layout.
            unsafe { alloc::dealloc(block, layout) }
        }
    }
}
