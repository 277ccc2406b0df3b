//! What can go wrong at the boundary.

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
    /// An allocation of this many bytes failed.
    #[error("out of memory for {0} bytes")]
    OutOfMemory(usize),
    /// The artifact's own code reported a failure.
    #[error("{0}")]
    Artifact(String),
}

impl From<aotload_kernels::Error> for Error {
    fn from(error: aotload_kernels::Error) -> Self {
        match error {
            aotload_kernels::Error::OutOfMemory(bytes) => Self::OutOfMemory(bytes),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<libloading::Error> for Error {
    fn from(error: libloading::Error) -> Self {
        // The dynamic linker's own words are the source.
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Self::Link(cause.to_string())
    }
}
