//! The boundary between aotload and an AOTInductor artifact, in both directions.
//!
//! [`Container`] makes the calls that an artifact exports, and [`Host`] supplies the functions
//! that it imports. This crate is internal to aotload and promises no stable interface.

mod account;
mod backend;
mod container;
mod cuda;
mod dtype;
mod error;
mod host;
mod library;
mod libtorch;
mod storage;
mod survey;
mod system;
mod team;
mod tensor;

pub use account::WorkingMemory;
pub use aotload_kernels::Int4Packing;
pub use backend::Backend;
pub use container::Container;
pub use cuda::{
    DEVICE_ALIGNMENT, DeviceMemory, DeviceWatch, Gpu, GpuFacts, PinnedMemory, Uploader,
};
pub use dtype::DType;
pub use error::{Error, GpuProblem, Shortage};
pub use host::{Host, Settings, Supplier};
pub use library::Library;
pub use libtorch::{Libtorch, ProxyNodes};
pub use survey::{ConstantRecord, InputRecord, Survey};
pub use system::{ProcessMemory, System, available_host_memory, site_packages, sites_under};
pub use tensor::Tensor;
