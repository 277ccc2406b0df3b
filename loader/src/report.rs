//! What a load chose, and what it cost.

use std::fmt;
use std::time::Duration;

use crate::{Backend, MemoryPeaks};

/// Where a model computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    Cpu,
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Cpu => "cpu",
        })
    }
}

/// What a load chose, and what it cost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadReport {
    /// Who supplies the operators.
    pub backend: Backend,
    /// Where the model computes.
    pub device: Device,
    /// How many threads compute.
    pub threads: usize,
    /// The size of the weights in the file, buffers and padding included.
    pub weight_bytes: u64,
    /// The weights whose elements do not lie at multiples of their size, as in torch 2.6's `.pt2`.
    /// They are read in place like the rest, so they cost no memory.
    pub misaligned_weight_bytes: u64,
    /// How long the load took. It reads no weights: the first run does.
    pub duration: Duration,
    /// The peaks of the whole process when the load ended.
    pub memory: MemoryPeaks,
}
