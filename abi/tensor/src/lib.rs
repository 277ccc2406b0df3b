//! Tensors: element types, storage on the host or a GPU, strided views, and copies.
//!
//! Whatever allocates takes the [`Account`] that the bytes count against. A write through `&Tensor`
//! is always `unsafe`, since clones share their storage. This crate is internal to aotload and
//! promises no stable interface.

mod account;
mod blocking;
mod dtype;
mod error;
mod fence;
mod heap;
mod host_buffer;
mod host_memory;
mod layout;
mod number;
mod storage;
mod tensor;

pub use account::Account;
pub use blocking::Blocking;
pub use dtype::DType;
pub use error::Error;
pub use fence::Fence;
pub use host_buffer::HostBuffer;
pub use host_memory::{ProcessMemory, available_host_memory};
pub use layout::{Dims, extent, offsets, row_major, strides_in_order, wrap};
pub use number::Number;
pub use storage::{DEVICE_CPU, DEVICE_CUDA, Storage};
pub use tensor::{Elements, ElementsMut, Tensor};

/// What Inductor's GPU kernels are compiled to count on.
pub const GPU_KERNEL_ALIGNMENT: usize = 16;
