//! The boundary between aotload and an AOTInductor artifact, in both directions.
//!
//! [`Container`] makes the calls that an artifact exports, and [`Host`] supplies the functions
//! that it imports, with the tensors and operators of a [`Backend`]. This crate is internal to
//! aotload and promises no stable interface.

mod backend;
pub mod backends;
mod constant;
mod container;
mod error;
mod host;
mod library;
mod nodes;
mod survey;
mod system;

pub use aotload_cuda::kernels::KernelFile;
pub use aotload_cuda::{
    DEVICE_ALIGNMENT, DeviceMemory, DeviceWatch, Error as GpuError, Gpu, GpuFacts, GpuProblem,
    MemoryPool, PinnedMemory, Stream, Uploader, device_bytes,
};
pub use aotload_ops::{Arrived, Int4Packing, WeightStore, checks};
pub use aotload_team::{ForkDelay, fork_count};
pub use aotload_tensor::{
    Account, DType, Dims, Error as TensorError, HostBuffer, Number, ProcessMemory, Tensor,
    available_host_memory, extent, row_major,
};
pub use backend::Backend;
pub use constant::ConstantRecord;
pub use container::{Argument, Container, CudaGraphs, Effects, Finding};
pub use error::Error;
pub use host::openmp::needs_libgomp;
pub use host::profile::{ProfileKind, ProfileLine, Recording, Span};
pub use host::{Host, Offloaded, Settings, WorkingMemory};
pub use library::Library;
pub use survey::{InputRecord, Survey};
pub use system::{Page, System};
