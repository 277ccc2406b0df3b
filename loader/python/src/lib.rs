//! The compiled part of the Python package. `aotload/_native.pyi` describes it, and the Python
//! beside that adds nesting, the kinds of array and PyTorch's names.

mod dlpack;
mod engine;
mod errors;
mod events;
mod model;
mod options;
mod profile;
mod request;
mod shared;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{dlpack::Tensor, engine::Engine, model::Model};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
