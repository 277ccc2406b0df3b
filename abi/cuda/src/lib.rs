//! The CUDA driver and cuBLAS, both found at run time, and our own GPU kernels.
//!
//! Models share a [`Device`], and each has a [`Gpu`] with a [`Stream`] and a [`MemoryPool`] of its
//! own. This crate is internal to aotload and promises no stable interface.

mod capture;
mod copy;
mod cublas;
mod device;
mod driver;
mod error;
mod gpu;
mod graph;
pub mod kernels;
mod ledger;
mod memory;
mod modules;
mod pinned;
mod pitched;
mod pool;
mod ptx;
mod stream;
mod upload;

pub use capture::{is_capturing, note_host_work, watch_for_host_work};
pub use copy::widest_unit;
pub use cublas::{Gemm, Matrix, Precision};
pub use device::{Device, GpuFacts};
pub use driver::{Code, Driver};
pub use error::{Error, GpuProblem, Shortage};
pub use gpu::Gpu;
pub use graph::Graph;
pub use kernels::copy::Axis;
pub use ledger::{DeviceWatch, device_bytes};
pub use memory::DeviceMemory;
pub use modules::Modules;
pub use pinned::PinnedMemory;
pub use pool::{Block, MemoryPool, Place};
pub use stream::Stream;
pub use upload::Uploader;

/// What `cuMemAlloc` gives, and so what compiled kernels and cuBLAS may count on.
pub const DEVICE_ALIGNMENT: usize = 256;
