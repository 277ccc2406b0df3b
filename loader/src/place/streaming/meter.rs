//! Counts what a model reads from storage while it runs.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// What a model's calls have read of the weights that do not fit in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StorageReads {
    /// What was read from the files.
    pub bytes: u64,
    /// How long operators stood still for that.
    pub wait: Duration,
    /// How often a router chose an expert that was in memory. A call counts each expert once.
    pub expert_hits: u64,
    /// How often it chose one that had to be read.
    pub expert_misses: u64,
}

impl StorageReads {
    /// What has been added since the `earlier` figures.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            wait: self.wait.saturating_sub(earlier.wait),
            expert_hits: self.expert_hits.saturating_sub(earlier.expert_hits),
            expert_misses: self.expert_misses.saturating_sub(earlier.expert_misses),
        }
    }

    /// The share of hits, if any expert has been chosen.
    pub fn expert_hit_rate(self) -> Option<f64> {
        let chosen = self.expert_hits + self.expert_misses;
        (chosen > 0).then(|| self.expert_hits as f64 / chosen as f64)
    }
}

#[derive(Default)]
pub(in crate::place) struct Meter {
    pub(super) bytes: AtomicU64,
    pub(super) wait_nanos: AtomicU64,
    pub(super) hits: AtomicU64,
    pub(super) misses: AtomicU64,
    failure: Mutex<Option<io::Error>>,
}

impl Meter {
    pub fn reads(&self) -> StorageReads {
        StorageReads {
            bytes: self.bytes.load(Relaxed),
            wait: Duration::from_nanos(self.wait_nanos.load(Relaxed)),
            expert_hits: self.hits.load(Relaxed),
            expert_misses: self.misses.load(Relaxed),
        }
    }

    pub(super) fn note_failure(&self, error: io::Error) {
        *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
    }

    pub(super) fn take_failure(&self) -> Option<io::Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}
