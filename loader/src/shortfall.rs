//! The numbers behind a model that does not fit on its GPU.

use std::fmt;

use crate::{ByteSize, Device};

/// Why a model does not fit on its GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortfall {
    /// The device.
    pub device: Device,
    /// The weights and buffers.
    pub weight_bytes: u64,
    /// What must stay free for working memory.
    pub reserve_bytes: u64,
    /// The part of the weights that could be offloaded.
    pub movable_bytes: u64,
    /// What is free once the context and cuBLAS exist.
    pub free_bytes: u64,
    /// The device's whole memory.
    pub total_bytes: u64,
    /// [`LoadOptions::device_memory`](crate::LoadOptions::device_memory), if that is the limit.
    pub budget_bytes: Option<u64>,
    /// By how much the weights and the reserve exceed the limit.
    pub missing_bytes: u64,
}

impl Shortfall {
    pub(crate) fn help(&self) -> String {
        if self.missing_bytes <= self.movable_bytes {
            let rest = ByteSize(self.missing_bytes);
            return format!(
                "--offload keeps the remaining {rest} in host memory, at a lower speed"
            );
        }
        let staying = ByteSize(self.weight_bytes - self.movable_bytes);
        format!(
            "even with --offload, the reserve and {staying} of buffers must fit; lower --reserve, or make more room"
        )
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [weights, reserve, free, total] =
            [self.weight_bytes, self.reserve_bytes, self.free_bytes, self.total_bytes]
                .map(ByteSize);
        write!(
            out,
            "needs {weights} on {} and a reserve of {reserve} to work in, and ",
            self.device
        )?;
        match self.budget_bytes.map(ByteSize) {
            Some(budget) => write!(out, "--device-memory allows {budget}"),
            None => write!(out, "{free} of its {total} are free"),
        }
    }
}
