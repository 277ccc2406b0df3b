//! The count of one model's working memory: the tensors that its calls allocate.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Counts the bytes of live tensors.
pub struct Account(Option<Arc<Counts>>);

#[derive(Default)]
struct Counts {
    held: AtomicUsize,
    peak: AtomicUsize,
}

/// Bytes that count against an account until this is dropped.
pub(crate) struct Charge(Arc<Counts>, usize);

impl Account {
    /// For tensors that are the caller's, and no model's.
    pub const NONE: &Self = &Self(None);

    /// One that holds nothing yet.
    pub fn open() -> Self {
        Self(Some(Arc::default()))
    }

    pub(crate) fn charge(&self, bytes: usize) -> Option<Charge> {
        let counts = self.0.as_ref()?;
        counts.peak.fetch_max(counts.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Some(Charge(Arc::clone(counts), bytes))
    }

    /// The bytes that count against it now.
    pub fn held(&self) -> usize {
        self.0.as_ref().map_or(0, |counts| counts.held.load(Relaxed))
    }

    /// The most that it has held.
    pub fn peak(&self) -> usize {
        self.0.as_ref().map_or(0, |counts| counts.peak.load(Relaxed))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.held.fetch_sub(self.1, Relaxed);
    }
}
