//! A simulated CUDA driver and cuBLAS, for tests only. `tests/simgpu/run` puts it in their place.
//!
//! It follows `cuda.h` and `cublas_api.h`, and where they leave a choice it takes the one that
//! shows a bug. No cubin is executed, and nothing here says anything about speed.

mod blas;
mod capture;
mod cubin;
mod driver;
pub mod harness;
mod interpreter;
mod matrix;
mod memory;
mod ptx;
mod queues;
mod report;
mod settings;
mod state;

pub use report::Report;
