//! What can go wrong at the boundary.

use aotload_cuda::Shortage;

use crate::{GpuError, TensorError};

/// A failure at the boundary.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A system library, or the artifact's own code, could not be opened.
    #[error("{0}")]
    Link(String),
    /// A call made no sense.
    #[error("{0}")]
    Invalid(String),
    /// A call made sense, but the backend cannot do it.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// The operator with this name cannot be called through libtorch, for the reason in the text.
    #[error("its operator {0} {1}")]
    Operator(String, String),
    /// The artifact has refused the input at this position, with this text.
    #[error("input {0}: {1}")]
    Input(usize, String),
    /// The artifact writes to the input at this position, whose elements are also others.
    #[error("input {0} is written, and shares its memory")]
    SharedInput(usize),
    /// An allocation failed.
    #[error(transparent)]
    OutOfMemory(Shortage),
    /// The artifact's own code reported a failure.
    #[error("{0}")]
    Artifact(String),
    /// Any other failure of a GPU.
    #[error(transparent)]
    Gpu(GpuError),
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        match error {
            TensorError::Invalid(problem) => Self::Invalid(problem),
            TensorError::Unsupported(what) => Self::Unsupported(what),
            TensorError::OutOfMemory(shortage) => Self::OutOfMemory(shortage),
            TensorError::Gpu(error) => Self::Gpu(error),
        }
    }
}

impl From<GpuError> for Error {
    fn from(error: GpuError) -> Self {
        TensorError::from(error).into()
    }
}

impl From<libloading::Error> for Error {
    fn from(error: libloading::Error) -> Self {
        // The dynamic linker's own words are the source.
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Self::Link(cause.to_string())
    }
}
