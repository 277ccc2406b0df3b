//! Why a model cannot be served.

use std::path::Path;

use aotload::ErrorKind;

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

    pub(crate) fn contradiction(artifact: &Path, problem: String) -> Self {
        Self::new(format!("config.pbtxt does not fit {}: {problem}", artifact.display()))
    }

    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Notes what the loader's error was.
    fn caused_by(self, kind: &ErrorKind) -> Self {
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

impl From<aotload_engine::Error> for Failure {
    fn from(error: aotload_engine::Error) -> Self {
        let failure = Self { help: error.help(), ..Self::new(error.to_string()) };
        error.model_failure().into_iter().fold(failure, Self::caused_by)
    }
}

impl From<&aotload::Error> for Failure {
    fn from(error: &aotload::Error) -> Self {
        Self { help: error.help(), ..Self::new(error.to_string()) }.caused_by(error.kind())
    }
}

impl From<aotload::Error> for Failure {
    fn from(error: aotload::Error) -> Self {
        Self::from(&error)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.problem)?;
        self.help.as_ref().map_or(Ok(()), |help| write!(formatter, " (help: {help})"))
    }
}
