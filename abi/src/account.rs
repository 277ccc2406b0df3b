//! The count of one model's working memory: the tensors that its calls allocate.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Account {
    held: AtomicUsize,
    peak: AtomicUsize,
}

/// Bytes that count against an account until this is dropped.
pub(crate) struct Charge(Arc<Account>, usize);

impl Account {
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.peak.fetch_max(self.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Charge(Arc::clone(self), bytes)
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.held.fetch_sub(self.1, Relaxed);
    }
}

/// The memory of a model's calls, apart from its weights and buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkingMemory {
    /// The bytes of the tensors that its calls have allocated and that are still alive, on any
    /// device: outputs that the caller keeps, and folded constants.
    pub held_bytes: u64,
    /// The most that has ever been.
    pub peak_bytes: u64,
    /// How many tensors the artifact's own code holds now. Between calls, these are its constants.
    pub live_tensors: usize,
}
