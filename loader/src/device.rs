//! Where a model computes.

use std::fmt;

/// Where a model computes. Its text is PyTorch's.
///
/// ```
/// assert_eq!("cuda:1".parse::<aotload::Device>()?, aotload::Device::Cuda(1));
/// # Ok::<(), aotload::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    Cpu,
    /// The NVIDIA GPU with this index, among those that `CUDA_VISIBLE_DEVICES` leaves.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(index) => write!(formatter, "cuda:{index}"),
        }
    }
}
