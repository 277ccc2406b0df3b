//! What a run has read of the weights that do not fit in memory.

use std::fmt;

use aotload::{ByteSize, StorageReads};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Reads {
    read_bytes: u64,
    wait_seconds: f64,
    expert_hit_rate: Option<f64>,
}

impl Reads {
    /// For each of so many calls.
    pub fn of(reads: StorageReads, calls: usize) -> Self {
        Self {
            read_bytes: reads.bytes / calls.max(1) as u64,
            wait_seconds: reads.wait.as_secs_f64() / calls.max(1) as f64,
            expert_hit_rate: reads.expert_hit_rate(),
        }
    }
}

impl fmt::Display for Reads {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} read, {:.3} s of waiting", ByteSize(self.read_bytes), self.wait_seconds)?;
        let hits = |rate| write!(out, ", {:.0}% of the experts in memory", 100.0 * rate);
        self.expert_hit_rate.map_or(Ok(()), hits)
    }
}
