//! Loads and runs the `.so` and `.pt2` files that PyTorch's AOTInductor compiles, with no copy of
//! the weights, and for most files with no libtorch.
//!
//! ```
//! use aotload::{LoadOptions, Tensor};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
//! // SAFETY: we trust this artifact, and give it the inputs that it was exported for.
//! let mut model = unsafe { LoadOptions::new().threads(2).load("fixtures/demo/stories.pt2") }?;
//!
//! let tokens = Tensor::from_slice(&[1, 3], &[0i32, 48, 79])?;
//! let positions = Tensor::from_slice(&[3], &[0i32, 1, 2])?;
//! let logits = &model.run(&[tokens, positions])?[0];
//! assert_eq!(logits.shape(), [1, 3, 768]);
//!
//! drop(model); // Results outlive the model.
//! assert_eq!(logits.select(1, 2)?.to_f32_vec()?.len(), 768);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # What it asks of your process
//!
//! - Build with the default `panic = "unwind"`: an artifact's failed checks are C++ exceptions
//!   that pass through a Rust frame.
//! - A call that the artifact cannot vouch for, such as the first with a dynamic size of 1, is tried
//!   in a short-lived copy of the process. No `SIGCHLD` comes of that, and no fork handler runs.
//! - The first load installs a handler for `SIGBUS`, so that truncating a loaded file is an error
//!   and no crash. It passes on any signal that is not about a loaded file.

mod backend;
mod cache_folder;
mod callers_stream;
mod check;
mod clock;
mod constant;
mod device;
#[doc(hidden)]
pub mod doctor;
mod error;
mod exchange;
mod inspect;
mod link;
mod load;
#[doc(hidden)]
pub mod manifest;
mod memory;
mod mistakes;
mod model;
mod open;
mod options;
mod parse;
mod place;
mod plan;
mod profile;
mod report;
mod ring;
mod shortfall;
mod signature;
mod size;
mod survey;
mod tensor;
mod threads;
mod weights;

pub use aotload_abi::{CudaGraphs, DType, GpuProblem, ProfileKind, ProfileLine, WorkingMemory};
#[doc(hidden)]
pub use aotload_abi::{GpuFacts, HostBuffer, available_host_memory};
pub use backend::Backend;
#[doc(hidden)]
pub use cache_folder::{cache_folder, cache_of_all_programs};
pub use constant::Constant;
pub use device::Device;
pub use error::{Error, ErrorKind};
pub use exchange::RawParts;
pub use inspect::{Inspection, Survey};
use manifest::Manifest;
pub use memory::{MemoryMonitor, MemoryPeaks, MemoryUse};
pub use model::Model;
#[doc(hidden)]
pub use open::memory_file;
pub use open::{Packaging, WeightLayout};
pub use options::{LoadMode, LoadOptions, Progress};
#[doc(hidden)]
pub use place::InitialBuffers;
pub use place::StorageReads;
pub use plan::MemoryPlan;
#[doc(hidden)]
pub use plan::{default_reserve, host_reserve, padded_bytes};
pub use profile::Profile;
pub use report::{GpuReport, LoadReport, StepTime, UploadReport};
pub use shortfall::Shortfall;
#[doc(hidden)]
pub use signature::CallDescription;
pub use signature::Input;
pub use size::ByteSize;
pub use tensor::{Element, Tensor};
