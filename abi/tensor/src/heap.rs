//! Blocks of host memory, and a pool that keeps a model's for its next call.
//!
//! The C library gives large blocks back to Linux at once. Without the pool, each call would take
//! a page fault for each page of its working tensors, and Linux would zero them again.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::fence::GuardedPages;
use crate::{Error, available_host_memory};

/// What PyTorch's allocator gives, and so what compiled kernels may count on.
const ALIGNMENT: usize = 64;

/// Linux would grant such a request, and then kill the process for using it. So it is checked
/// first, which costs little beside touching that many pages.
const LARGE: usize = 32 << 20;

/// The C library is quick with anything smaller.
const LEAST_POOLED: usize = 16 << 10;
const MOST_IDLE_BYTES: usize = 256 << 20;
const MOST_IDLE_BLOCKS: usize = 256;

/// Initialized bytes: zeros at first.
pub(crate) enum HeapBlock {
    Plain { allocation: *mut u8, layout: Layout },
    Fenced(GuardedPages),
}

// SAFETY: it owns its bytes, like a `Vec`.
unsafe impl Send for HeapBlock {}

impl HeapBlock {
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        if len >= LARGE && available_host_memory().is_some_and(|available| len as u64 > available) {
            return Err(Error::out_of_memory(len));
        }
        // Aligning by hand lets `calloc` serve it, which does not touch fresh pages.
        let layout = len.checked_add(ALIGNMENT).and_then(|len| Layout::array::<u8>(len).ok());
        let layout = layout.ok_or(Error::out_of_memory(len))?;
        // SAFETY: the size is not zero.
        let allocation = unsafe { alloc::alloc_zeroed(layout) };
        if allocation.is_null() {
            Err(Error::out_of_memory(len))
        } else {
            Ok(Self::Plain { allocation, layout })
        }
    }

    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Plain { allocation, .. } => {
                allocation.wrapping_add(allocation.addr().wrapping_neg() % ALIGNMENT)
            }
            Self::Fenced(pages) => pages.start(),
        }
    }

    /// What another tensor could use.
    fn len(&self) -> usize {
        if let Self::Plain { layout, .. } = self { layout.size() - ALIGNMENT } else { 0 }
    }

    pub fn is_worth_pooling(&self) -> bool {
        (LEAST_POOLED..=MOST_IDLE_BYTES).contains(&self.len())
    }
}

impl Drop for HeapBlock {
    fn drop(&mut self) {
        if let Self::Plain { allocation, layout } = *self {
            // SAFETY: `zeroed` got this allocation with this layout.
            unsafe { alloc::dealloc(allocation, layout) }
        }
    }
}

/// Blocks that no tensor uses, the oldest first.
#[derive(Default)]
pub(crate) struct HeapPool {
    idle: VecDeque<HeapBlock>,
    bytes: usize,
}

impl HeapPool {
    /// The shortest with one of these lengths. Of equals, the latest is likeliest to be cached.
    pub fn take(&mut self, lengths: RangeInclusive<usize>) -> Option<HeapBlock> {
        let fitting =
            self.idle.iter().enumerate().rev().filter(|(_, it)| lengths.contains(&it.len()));
        let (at, _) = fitting.min_by_key(|(_, block)| block.len())?;
        self.idle.remove(at).inspect(|block| self.bytes -= block.len())
    }

    /// Keeps `block`, and frees the oldest ones beyond `most` bytes.
    pub fn put(&mut self, block: HeapBlock, most: usize) {
        self.bytes += block.len();
        self.idle.push_back(block);
        self.shrink_to(most);
    }

    pub fn shrink_to(&mut self, most: usize) {
        while self.bytes > most.min(MOST_IDLE_BYTES) || self.idle.len() > MOST_IDLE_BLOCKS {
            self.bytes -= self.idle.pop_front().map_or(self.bytes, |oldest| oldest.len());
        }
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
