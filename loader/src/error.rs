//! Errors that name the file, what was found, and what to do.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Why a load or a run failed.
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    kind: ErrorKind,
}

/// What went wrong. The texts inside are for people, and may change.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file could not be opened or mapped.
    #[error("cannot be read: {0}")]
    Io(io::Error),
    /// The file is something else, which the text describes.
    #[error("is not an AOTInductor artifact: it is {0}")]
    NotAnArtifact(String),
    /// The file starts like an artifact, but is cut short or corrupt.
    #[error("is truncated or damaged: {0}")]
    Damaged(String),
    /// The file is an artifact of a kind that aotload cannot run.
    #[error("cannot be run: {0}")]
    Unsupported(String),
    /// The artifact calls these functions, and aotload does not supply them.
    #[error("imports functions that aotload lacks: {}", .0.join(", "))]
    UnsupportedImports(Vec<String>),
    /// The artifact was exported without its weights.
    #[error("does not hold its weights")]
    WeightsAbsent,
    /// The system could not load the artifact's code, or a library that it needs.
    #[error("cannot be linked: {0}")]
    Link(String),
    /// The file was written to while it was loaded, so its weights cannot be trusted.
    #[error("was changed, or became unreadable, while it was loaded")]
    FileChanged,
    /// An argument was wrong.
    #[error("{0}")]
    InvalidInput(String),
    /// An allocation of this many bytes failed.
    #[error("ran out of memory, asking for {0} bytes")]
    OutOfMemory(usize),
    /// The artifact's code, or an operator that it called, reported a failure.
    #[error("failed: {0}")]
    Execution(String),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// What the user can do about it, if anything.
    pub fn help(&self) -> Option<&'static str> {
        Some(match &self.kind {
            ErrorKind::NotAnArtifact(_) => {
                "give the .pt2 of torch._inductor.aoti_compile_and_package, or the .so of aot_compile"
            }
            ErrorKind::Damaged(_) => "copy, download or export it again",
            ErrorKind::UnsupportedImports(names)
                if names.iter().any(|name| name.starts_with("_Z")) =>
            {
                "it uses libtorch's C++ interface; export it with torch 2.6 or later, without freezing"
            }
            ErrorKind::UnsupportedImports(_) => {
                "aotload supplies the operators of language models; PyTorch's own loader runs the rest"
            }
            ErrorKind::WeightsAbsent => {
                "export it with aot_inductor.package_constants_in_so left on"
            }
            ErrorKind::Link(_) => {
                "an artifact needs libgomp, and a glibc and libstdc++ as new as where it was exported"
            }
            ErrorKind::FileChanged => {
                "load it again; to replace a file that is in use, rename a new one over it"
            }
            _ => return None,
        })
    }

    pub(crate) fn about(path: &Path, kind: ErrorKind) -> Self {
        Self { path: Some(path.into()), kind }
    }

    /// For a tensor operation, in which only the caller can be at fault.
    pub(crate) fn of_tensor(error: aotload_abi::Error) -> Self {
        let kind = match error {
            aotload_abi::Error::OutOfMemory(bytes) => ErrorKind::OutOfMemory(bytes),
            other => ErrorKind::InvalidInput(other.to_string()),
        };
        Self { path: None, kind }
    }
}

impl ErrorKind {
    pub(crate) fn of_abi(error: aotload_abi::Error) -> Self {
        match error {
            aotload_abi::Error::Link(reason) => Self::Link(reason),
            aotload_abi::Error::OutOfMemory(bytes) => Self::OutOfMemory(bytes),
            aotload_abi::Error::Unsupported(_) => Self::Unsupported(error.to_string()),
            other => Self::Execution(other.to_string()),
        }
    }

    pub(crate) fn damaged(reason: impl fmt::Display) -> Self {
        Self::Damaged(reason.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.path {
            Some(path) => write!(formatter, "{} {}", path.display(), self.kind),
            None => self.kind.fmt(formatter),
        }
    }
}

impl std::error::Error for Error {}
