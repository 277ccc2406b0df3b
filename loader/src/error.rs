//! Errors that name the file, what was found, and what to do.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use aotload_abi::{Error as Abi, GpuError, TensorError};

use crate::{ByteSize, Device, GpuProblem, Shortfall, mistakes};

/// Why a load or a run failed.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// let error = aotload::LoadOptions::new().inspect("fixtures/demo/tokenizer.json").unwrap_err();
/// assert!(matches!(error.kind(), aotload::ErrorKind::NotAnArtifact(_)));
/// assert!(error.help().is_some_and(|help| help.contains("aoti_compile_and_package")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    /// The package's model that was asked for.
    model: Option<Box<str>>,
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
    /// The package was exported by a later aotload.
    #[error("has {0}, which this aotload cannot read")]
    UnknownFormat(String),
    /// The native backend has an operator, but not for such arguments as the text describes.
    #[error("cannot be run: {0} is not supported")]
    UnsupportedCall(String),
    /// A part of the file is larger than any export's.
    #[error("is over a limit: {0}")]
    OverLimit(String),
    /// The package holds these models, and none of them was asked for.
    #[error("holds several models, and none of them was chosen: {}", .0.join(", "))]
    ModelNotChosen(Vec<String>),
    /// The package is compressed, and the temporary folder cannot take it.
    #[error("is compressed, and {} of it cannot be put in {}: {reason}", ByteSize(*.needed_bytes), std::env::temp_dir().display())]
    #[non_exhaustive]
    NoRoomToInflate {
        /// The size of the member.
        needed_bytes: u64,
        /// What stands in the way.
        reason: String,
    },
    /// The artifact's code uses these extensions of x86-64, and this CPU lacks them.
    #[error("uses instructions that this CPU lacks: {}", .0.join(", "))]
    InstructionsMissing(Vec<String>),
    /// The artifact needs the library with this name, and it is not installed.
    #[error("needs the library {0}, which was not found")]
    LibraryMissing(String),
    /// The native backend was asked for, and lacks these functions that the artifact calls.
    #[error("imports functions that the native backend lacks: {}", .0.join(", "))]
    UnsupportedImports(Vec<String>),
    /// One of aotload's own kernels gives wrong results on this GPU.
    #[error("is not run, since aotload's kernels fail their check of {0}")]
    WrongKernel(String),
    /// Neither libtorch nor an operator library has these functions that the artifact calls.
    #[error("imports functions that neither aotload nor libtorch has: {}", .0.join(", "))]
    UnknownImports(Vec<String>),
    /// The artifact needs libtorch, and none that suits it was found.
    #[error("needs libtorch {versions}{}{}: {reason}", if .needed_for.is_empty() { "" } else { " for " }, .needed_for.join(", "))]
    #[non_exhaustive]
    NoLibtorch {
        /// Those that would suit it.
        versions: String,
        /// What the native backend lacks.
        needed_for: Vec<String>,
        /// What was found instead.
        reason: String,
    },
    /// An operator that has no C entry cannot be called through libtorch's dispatcher.
    #[error("cannot be run: its operator {name} {reason}")]
    #[non_exhaustive]
    OperatorRefused {
        /// Such as `aten::add.Tensor`.
        name: String,
        /// What stands in the way.
        reason: String,
    },
    /// The weights that were given cannot be read, or are not this artifact's.
    #[error("cannot take these weights: {0}")]
    WrongWeights(String),
    /// The artifact was exported without its weights.
    #[error("does not hold its weights")]
    WeightsAbsent,
    /// The artifact's weights were deferred, and the constants with these names still have none.
    #[error("has not been given {}", some_of(.0))]
    ConstantsMissing(Vec<String>),
    /// The system could not load the artifact's code, or a library that it needs.
    #[error("cannot be linked: {0}")]
    Link(String),
    /// The artifact was compiled for another kind of device than this one, which was asked for.
    #[error("was compiled for {}, and cannot run on {}", if *.0 == Device::Cpu { "CUDA" } else { "the CPU" }, .0)]
    WrongDevice(Device),
    /// The artifact was compiled for CUDA, and this machine cannot run that.
    #[error("cannot use a GPU: {0}")]
    NoGpu(GpuProblem),
    /// The files with these names hold the artifact's GPU kernels, and were not found.
    #[error("lacks {} of its GPU kernels, such as {}", .0.len(), .0.first().map_or("", |name| name))]
    CubinsMissing(Vec<String>),
    /// The driver refuses the code of a GPU kernel, usually as it is for another architecture.
    #[error("cannot run on this GPU: {0}")]
    CubinRejected(String),
    /// The weights and the reserve do not fit on the GPU. No weights have been read.
    #[error("{0}")]
    DoesNotFit(Shortfall),
    /// [`LoadOptions::memory`](crate::LoadOptions::memory) is too little for one call, even with
    /// every matrix read from storage.
    #[error("needs at least {} MiB of memory, and --memory allows {}", .least_bytes.div_ceil(1 << 20), ByteSize(*.budget_bytes))]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The least that would do.
        least_bytes: u64,
        /// What was given.
        budget_bytes: u64,
    },
    /// The host lacks the memory for the offloaded weights and the ring. None have been read.
    #[error("needs {} of pinned host memory, and this process has {} available", ByteSize(*.needed_bytes), ByteSize(*.available_bytes))]
    #[non_exhaustive]
    NoRoomToPin {
        /// What would be pinned.
        needed_bytes: u64,
        /// What the machine and the process's control groups have left.
        available_bytes: u64,
    },
    /// [`LoadMode::Direct`](crate::LoadMode::Direct) was asked for, and the file system lacks it.
    #[error("cannot be read with O_DIRECT: {0}")]
    NoDirectReads(io::Error),
    /// The observer of the progress ended the load.
    #[error("was not loaded: the load was cancelled")]
    Cancelled,
    /// The file was written to while it was loaded, so its weights cannot be trusted.
    #[error("was changed, or became unreadable, while it was loaded")]
    FileChanged,
    /// An argument was wrong.
    #[error("{0}")]
    InvalidInput(String),
    /// An allocation failed. After a run that ends so, the model can run again.
    #[error(fmt = out_of_memory)]
    #[non_exhaustive]
    OutOfMemory {
        /// What was asked for, or 0 if the driver or cuBLAS asked for itself, as to load a kernel.
        asked_bytes: u64,
        /// The model's working memory at that moment.
        held_bytes: u64,
        /// What was left to it on the GPU, or `None` if the allocation was on the host.
        free_device_bytes: Option<u64>,
    },
    /// A GPU kernel has faulted or failed an assertion. CUDA then fails every later call on that
    /// device, for every model, until the process ends.
    #[error("cannot use the GPU any more, because a fault has poisoned its CUDA context: {0}")]
    GpuPoisoned(String),
    /// The artifact's code, or an operator or a driver that it called, reported a failure.
    #[error("failed: {0}")]
    Execution(String),
}

fn out_of_memory(
    asked: &u64,
    held: &u64,
    free: &Option<u64>,
    out: &mut fmt::Formatter,
) -> fmt::Result {
    write!(out, "ran out of {} memory", free.map_or("host", |_| "GPU"))?;
    match *asked {
        0 => write!(out, " in the driver or cuBLAS")?,
        asked => write!(out, ", asking for {}", ByteSize(asked))?,
    }
    write!(out, " while its calls held {}", ByteSize(*held))?;
    free.map_or(Ok(()), |free| write!(out, " and {} was left", ByteSize(free)))
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// What the user can do about it, if anything.
    pub fn help(&self) -> Option<String> {
        let help = match &self.kind {
            ErrorKind::NotAnArtifact(description) => mistakes::help_for(description),
            ErrorKind::Damaged(_) => "copy, download or export it again",
            ErrorKind::UnknownFormat(_) => "install a later aotload",
            ErrorKind::OverLimit(_) => "no export is like that; copy, download or export it again",
            ErrorKind::ModelNotChosen(_) => "name one of its models with --model",
            ErrorKind::NoRoomToInflate { .. } => {
                "set TMPDIR to a folder with room, or unzip it and give the folder"
            }
            ErrorKind::InstructionsMissing(_) => {
                "an export is compiled for its own machine's CPU; export it on this one, or on an older one"
            }
            ErrorKind::LibraryMissing(_) => {
                "install it or add its folder to LD_LIBRARY_PATH; give a library of custom operators with --op-library"
            }
            ErrorKind::UnsupportedImports(_) => "--backend auto runs it through libtorch",
            ErrorKind::WrongKernel(_) => {
                "report this with the output of `aotload doctor`; --backend libtorch avoids these kernels, except in format 2"
            }
            ErrorKind::UnsupportedCall(_) => "--backend libtorch has all of PyTorch's operators",
            ErrorKind::UnknownImports(_) => {
                "give the PyTorch that exported it with --libtorch, and a library of custom operators with --op-library"
            }
            ErrorKind::NoLibtorch { .. } => {
                "pip install such a torch, and activate its environment or give that folder with --libtorch"
            }
            ErrorKind::OperatorRefused { .. } => {
                "give a C++ operator's library with --op-library; one in Python needs aotload's Python package, and any other PyTorch's own loader or an export without it"
            }
            ErrorKind::WrongWeights(_) => {
                "save the exported module's parameters and buffers under the names that `aotload inspect --constants` lists"
            }
            ErrorKind::WeightsAbsent => {
                "give them with --weights FILE.safetensors, or keep the export's _weights.blob beside it"
            }
            ErrorKind::Link(_) => {
                "an artifact needs libgomp, and a glibc and libstdc++ as new as where it was exported"
            }
            ErrorKind::WrongDevice(_) => {
                "an artifact runs only on the kind of device that it was exported for; --device auto picks that"
            }
            ErrorKind::NoGpu(GpuProblem::NoDriver(_)) => {
                "install NVIDIA's driver, start a container with --gpus, or export the model for the CPU"
            }
            ErrorKind::NoGpu(GpuProblem::DriverTooOld(_)) => "install NVIDIA's driver 525 or later",
            ErrorKind::NoGpu(GpuProblem::NoSuchDevice { .. }) => {
                "devices count from cuda:0, among those that CUDA_VISIBLE_DEVICES leaves"
            }
            ErrorKind::NoGpu(GpuProblem::NoCompiler(_)) => {
                "install the driver's libnvidia-ptxjitcompiler, or, unless the package has format 2, give --backend libtorch"
            }
            ErrorKind::NoGpu(GpuProblem::NoCublas(_)) => {
                "activate an environment that has pip's nvidia-cublas (13) or nvidia-cublas-cu12, or set AOTLOAD_CUBLAS to the library"
            }
            ErrorKind::CubinsMissing(_) => {
                "copy the export's .cubin files into the artifact's folder, or export a .pt2, which holds them"
            }
            ErrorKind::CubinRejected(_) => {
                "export it on this kind of GPU, with a PyTorch whose CUDA is no newer than the driver's"
            }
            ErrorKind::DoesNotFit(shortfall) => return Some(shortfall.help()),
            ErrorKind::NoRoomToPin { .. } => {
                "free host memory, raise the container's limit, or use fewer --readers"
            }
            ErrorKind::OutOfMemory { free_device_bytes: Some(_), .. } => {
                "leave more of the GPU to work in: raise --device-memory, or --reserve with --offload"
            }
            ErrorKind::OutOfMemory { .. } => {
                "under --memory, --reserve is what a call can count on"
            }
            ErrorKind::BudgetTooSmall { .. } => {
                "raise --memory; the more it has, the less each call reads"
            }
            ErrorKind::NoDirectReads(_) => "use --load-mode read on this file system",
            ErrorKind::GpuPoisoned(_) => {
                "restart the process; an index out of range among the inputs is the usual cause"
            }
            ErrorKind::FileChanged => {
                "load it again; to replace a file that is in use, rename a new one over it"
            }
            _ => return None,
        };
        Some(help.into())
    }

    pub(crate) fn with_path(path: &Path, kind: ErrorKind) -> Self {
        Self { path: Some(path.into()), model: None, kind }
    }

    /// For a file in which `model` was asked for.
    pub(crate) fn of_opening(path: &Path, model: Option<&str>, kind: ErrorKind) -> Self {
        Self { model: model.map(Box::from), ..Self::with_path(path, kind) }
    }

    /// For a tensor operation, in which a call that makes no sense is the caller's.
    pub(crate) fn of_tensor(error: TensorError) -> Self {
        match error {
            TensorError::Invalid(_) | TensorError::Unsupported(_) => {
                Self::of_argument(error.to_string())
            }
            other => Self { path: None, model: None, kind: other.into() },
        }
    }

    pub(crate) fn of_argument(problem: String) -> Self {
        Self { path: None, model: None, kind: ErrorKind::InvalidInput(problem) }
    }
}

#[doc(hidden)]
impl From<Abi> for ErrorKind {
    fn from(error: Abi) -> Self {
        match error {
            Abi::Link(reason) => Self::Link(reason),
            Abi::OutOfMemory(shortage) => Self::OutOfMemory {
                asked_bytes: shortage.asked as u64,
                held_bytes: shortage.held as u64,
                free_device_bytes: shortage.free_on_device.map(|free| free as u64),
            },
            Abi::Unsupported(call) => Self::UnsupportedCall(call),
            Abi::Operator(name, reason) => Self::OperatorRefused { name, reason },
            Abi::Gpu(GpuError::NoGpu(problem)) => Self::NoGpu(problem),
            Abi::Gpu(error) if error.poisons_context() => Self::GpuPoisoned(error.to_string()),
            other => Self::Execution(other.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<GpuError> for ErrorKind {
    fn from(error: GpuError) -> Self {
        Abi::from(error).into()
    }
}

#[doc(hidden)]
impl From<TensorError> for ErrorKind {
    fn from(error: TensorError) -> Self {
        Abi::from(error).into()
    }
}

impl ErrorKind {
    pub(crate) fn damaged<Reason: fmt::Display>(reason: Reason) -> Self {
        Self::Damaged(reason.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let (Some(path), Some(model), ErrorKind::ModelNotChosen(models)) =
            (&self.path, &self.model, &self.kind)
        {
            let (path, models) = (path.display(), models.join("', '"));
            return write!(formatter, "{path} has no model called '{model}', only '{models}'");
        }
        match &self.path {
            Some(path) => write!(formatter, "{} {}", path.display(), self.kind),
            None if matches!(self.kind, ErrorKind::InvalidInput(_)) => self.kind.fmt(formatter),
            None => write!(formatter, "a tensor operation {}", self.kind),
        }
    }
}

impl std::error::Error for Error {}

/// The first few, for a message.
pub(crate) fn some_of(names: &[impl Borrow<str>]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ if names.is_empty() => "no tensors".into(),
        _ => names.join(", "),
    }
}
