//! What can go wrong with a tensor.

use aotload_cuda::Shortage;

/// Why an operation on tensors failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It made no sense.
    #[error("{0}")]
    Invalid(String),
    /// It made sense, but we cannot do it.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// An allocation failed, on any device.
    #[error(transparent)]
    OutOfMemory(Shortage),
    /// Any other failure of a GPU.
    #[error(transparent)]
    Gpu(aotload_cuda::Error),
}

impl Error {
    /// For an allocation on the host.
    pub fn out_of_memory(asked: usize) -> Self {
        Self::OutOfMemory(Shortage::on_host(asked))
    }
}

impl From<aotload_cuda::Error> for Error {
    fn from(error: aotload_cuda::Error) -> Self {
        match error {
            aotload_cuda::Error::OutOfMemory(shortage) => Self::OutOfMemory(shortage),
            other => Self::Gpu(other),
        }
    }
}
