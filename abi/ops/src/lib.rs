//! The operators that an artifact calls out to, as plain functions on tensors.
//!
//! The artifact was compiled for the strides that torch gives each result, so ours are the same.
//! An operator that writes to a tensor of the caller's is `unsafe`. This crate is internal to
//! aotload and promises no stable interface.

#![allow(missing_docs, reason = "most names and arguments are torch's own")]

pub mod checks;
mod convolution;
pub mod cpu;
pub mod cuda;
mod paging;
mod shapes;
mod slots;
mod store;
pub mod views;
pub mod work;

pub use aotload_kernels::{Arrived, Int4Packing, math};
pub use convolution::Geometry;
pub use paging::Paging;
pub use slots::Slots;
pub use store::WeightStore;
