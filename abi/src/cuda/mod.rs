//! The CUDA device, on the driver API and cuBLAS. Both are found at run time.

mod context;
mod copy;
mod cublas;
mod driver;
mod gpu;
mod ledger;
mod memory;
mod modules;
mod pinned;
mod pool;
mod product;
mod tensor;
#[cfg(test)]
mod tests;
mod upload;

pub(crate) use context::Context;
pub(crate) use driver::{Code, Driver};
pub use gpu::{Gpu, GpuFacts};
pub use ledger::DeviceWatch;
pub use memory::DeviceMemory;
pub use pinned::PinnedMemory;
pub(crate) use pool::{Block, Pool};
pub(crate) use product::product;
pub use upload::Uploader;

/// What `cuMemAlloc` gives, and so what compiled kernels and cuBLAS may count on.
pub const DEVICE_ALIGNMENT: usize = 256;
