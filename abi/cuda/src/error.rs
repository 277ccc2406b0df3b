//! What can go wrong on a GPU.

use std::borrow::Cow;

use cudarc::driver::sys::CUresult;

/// A failure of the driver or of cuBLAS, or a refusal to call them.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A call made no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// An allocation failed.
    #[error(transparent)]
    OutOfMemory(Shortage),
    /// No GPU can be used.
    #[error(transparent)]
    NoGpu(#[from] GpuProblem),
    /// A call into the CUDA driver failed.
    #[error("{call}: {text} (CUDA error {code})")]
    #[allow(missing_docs)]
    Driver { call: &'static str, code: u32, text: Cow<'static, str> },
    /// A call into cuBLAS failed.
    #[error("{call}: {text}")]
    #[allow(missing_docs)]
    Cublas { call: &'static str, text: Cow<'static, str> },
}

/// The bytes around an allocation that failed.
#[derive(Debug, thiserror::Error)]
#[error("out of memory for {asked} bytes")]
pub struct Shortage {
    /// What was asked for, or 0 if the driver or cuBLAS asked for itself.
    pub asked: usize,
    /// The model's working memory at that moment.
    pub held: usize,
    /// What was left to it on the device, if that is where the allocation was.
    pub free_on_device: Option<usize>,
}

impl Shortage {
    /// Of host memory.
    pub fn on_host(asked: usize) -> Self {
        Self { asked, held: 0, free_on_device: None }
    }
}

/// Why a CUDA artifact cannot use a GPU on this machine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GpuProblem {
    /// The driver is absent or does not start, for the reason in the text.
    #[error("no working CUDA driver was found: {0}")]
    NoDriver(String),
    /// The driver supports only this version of CUDA.
    #[error("the driver supports only CUDA {0}, and 12.0 or later is needed")]
    DriverTooOld(String),
    /// The device that was asked for does not exist.
    #[error("there is no cuda:{index}: the driver shows {count} device{}", if *.count == 1 { "" } else { "s" })]
    NoSuchDevice {
        /// What was asked for.
        index: usize,
        /// How many there are.
        count: usize,
    },
    /// No cuBLAS suits the driver and the device, for the reason in the text.
    #[error("it needs cuBLAS, and {0}")]
    NoCublas(String),
    /// The driver refuses the PTX of aotload's own kernels, for the reason in the text.
    #[error("the driver cannot compile aotload's own GPU kernels: {0}")]
    NoCompiler(String),
}

impl Error {
    pub(crate) fn out_of_memory(asked: usize) -> Self {
        Self::OutOfMemory(Shortage::on_host(asked))
    }

    pub(crate) fn out_of_device_memory(asked: usize, free: usize) -> Self {
        Self::OutOfMemory(Shortage { asked, held: 0, free_on_device: Some(free) })
    }

    /// For a shortage that the driver met in an allocation whose size we know.
    pub(crate) fn asking_for(self, asked: usize) -> Self {
        match self {
            Self::OutOfMemory(shortage) => Self::OutOfMemory(Shortage { asked, ..shortage }),
            other => other,
        }
    }

    /// Whether memory ran out, on the device or on the host.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory(_))
    }

    pub(crate) fn is(&self, result: CUresult) -> bool {
        matches!(self, Self::Driver { code, .. } if *code == result as u32)
    }

    /// Whether `cuda.h` calls the code fatal, so that every later call in the process fails.
    pub fn poisons_context(&self) -> bool {
        matches!(
            self,
            Self::Driver { code: 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911, .. }
        )
    }

    /// Whether the driver refuses a kernel's code for this device.
    pub fn rejects_image(&self) -> bool {
        matches!(self, Self::Driver { code: 200 | 209 | 218 | 221 | 222 | 300, .. })
    }
}
