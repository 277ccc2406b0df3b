//! The CUDA driver and cuBLAS, both found at run time: from checked calls to owning types.
//!
//! Models share a [`Device`], and each has a [`Gpu`] with a [`Stream`] and a [`MemoryPool`] of its
//! own. This crate is internal to aotload and promises no stable interface.

mod copy;
mod cublas;
mod device;
mod driver;
mod error;
mod gpu;
mod ledger;
mod memory;
mod modules;
mod pinned;
mod pool;
mod stream;
mod upload;

pub use copy::Axis;
pub use cublas::{Gemm, Matrix, Precision};
pub use device::{Device, GpuFacts};
pub use driver::{Code, Driver};
pub use error::{Error, GpuProblem, Shortage};
pub use gpu::Gpu;
pub use ledger::{DeviceWatch, device_bytes};
pub use memory::DeviceMemory;
pub use modules::Modules;
pub use pinned::PinnedMemory;
pub use pool::{Block, MemoryPool};
pub use stream::Stream;
pub use upload::Uploader;

/// What `cuMemAlloc` gives, and so what compiled kernels and cuBLAS may count on.
pub const DEVICE_ALIGNMENT: usize = 256;
