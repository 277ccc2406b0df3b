//! What the server asks of the command, which has the flags and vouches for the artifacts.

use std::path::Path;

use aotload::{ErrorKind, Inspection, Model, Survey};
use aotload_engine::Engine;

pub trait Loader: Send + Sync {
    fn examine(&self, artifact: &Path) -> Result<Examination, Failure>;

    /// With its tokenizer and its chat template.
    fn load_engine(&self, artifact: &Path, limits: &Limits) -> Result<Engine, Failure>;

    /// With its input checks on.
    fn load_model(&self, artifact: &Path, limits: &Limits) -> Result<Model, Failure>;

    /// Gives the memory of a model that was dropped back to the system.
    fn release_memory(&self);
}

/// What can be known of an artifact without loading it.
pub struct Examination {
    pub inspection: Inspection,
    pub survey: Survey,
    /// The size of its tokenizer's file, or 0.
    pub tokenizer_bytes: u64,
    /// What a load pins, if it is to a GPU.
    pub ring_bytes: u64,
}

/// What one load may take, in bytes. `None` is the loader's or the engine's own default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub kv_memory: Option<u64>,
    /// For a model on the CPU.
    pub working_memory: Option<u64>,
    /// These three are for one on a GPU.
    pub device_memory: Option<u64>,
    pub reserve: Option<u64>,
    pub offload: bool,
}

/// Why a model cannot be served.
#[derive(Clone, Debug)]
pub struct Failure {
    pub problem: String,
    pub help: Option<String>,
    /// What other models would have to free on the GPU, or `u64::MAX` if all of it is too little.
    pub(crate) lacking_device_bytes: Option<u64>,
    /// Whether the same load could work a moment later.
    pub(crate) is_passing: bool,
}

impl Failure {
    pub fn new(problem: impl Into<String>) -> Self {
        Self { problem: problem.into(), help: None, lacking_device_bytes: None, is_passing: false }
    }

    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Notes what the loader's error was.
    pub fn caused_by(self, kind: &ErrorKind) -> Self {
        let lacking_device_bytes = match *kind {
            ErrorKind::DoesNotFit(ref it) => {
                let least = it.weight_bytes.saturating_add(it.reserve_bytes);
                let could_fit = least <= it.budget_bytes.unwrap_or(it.total_bytes);
                Some(if could_fit { it.missing_bytes } else { u64::MAX })
            }
            ErrorKind::OutOfMemory { asked_bytes, free_device_bytes: Some(free), .. } => {
                Some(asked_bytes.saturating_sub(free).max(1))
            }
            _ => None,
        };
        let is_passing = lacking_device_bytes.is_some_and(|it| it < u64::MAX)
            || matches!(kind, ErrorKind::OutOfMemory { .. } | ErrorKind::NoRoomToPin { .. });
        Self { lacking_device_bytes, is_passing, ..self }
    }
}

impl From<&aotload::Error> for Failure {
    fn from(error: &aotload::Error) -> Self {
        Self { help: error.help(), ..Self::new(error.to_string()) }.caused_by(error.kind())
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.problem)?;
        self.help.as_ref().map_or(Ok(()), |help| write!(formatter, " (help: {help})"))
    }
}
