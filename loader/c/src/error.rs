//! What an `aotload_error` holds.

use std::ffi::CString;
use std::fmt::Display;

use aotload::ErrorKind;
use aotload_bindings::dlpack;
use aotload_bindings::shared::Unavailable;

pub type Result<T> = std::result::Result<T, Error>;

pub struct Error {
    pub kind: Kind,
    pub message: CString,
}

#[derive(Clone, Copy)]
pub enum Kind {
    InvalidArgument = 1,
    Io = 2,
    BadArtifact = 3,
    Unsupported = 4,
    OutOfMemory = 5,
    FileChanged = 6,
    GpuPoisoned = 7,
    Failed = 8,
    Internal = 9,
}

impl Error {
    pub fn new(kind: Kind, message: String) -> Self {
        Self { kind, message: c_string(message) }
    }

    pub fn argument(problem: impl Display) -> Self {
        Self::new(Kind::InvalidArgument, problem.to_string())
    }

    pub fn null(name: &str) -> Self {
        Self::argument(format!("{name} is NULL"))
    }

    pub fn replacing(self, words: &str, others: &str) -> Self {
        Self::new(self.kind, self.message.to_string_lossy().replace(words, others))
    }

    fn with_help(kind: Kind, problem: impl Display, help: Option<String>) -> Self {
        let help = help.map(|help| format!("\nhelp: {}", flags_as_options(&help)));
        Self::new(kind, format!("{problem}{}", help.unwrap_or_default()))
    }
}

/// A NUL would cut the string short, so it becomes U+FFFD.
pub fn c_string(text: impl AsRef<[u8]>) -> CString {
    let parts = Vec::from_iter(text.as_ref().split(|&byte| byte == 0));
    CString::new(parts.join("\u{FFFD}".as_bytes())).unwrap_or_default()
}

/// The library's advice names the command's flags, most of which are options here.
fn flags_as_options(help: &str) -> String {
    const OF_OTHER_COMMANDS: [&str; 3] = ["--constants", "--gpus", "--max-seq-length"];
    let reworded = |word: &str| match word.strip_prefix("--") {
        Some(name) if !OF_OTHER_COMMANDS.iter().any(|it| word.starts_with(it)) => {
            format!("the option {}", name.replace("-path", "").replace('-', "_"))
        }
        _ => word.into(),
    };
    let help = help.replace(", or token ids with --prompt-ids", "");
    Vec::from_iter(help.split(' ').map(reworded)).join(" ")
}

fn kind_of(error: &aotload::Error) -> Kind {
    use ErrorKind::*;
    match error.kind() {
        InvalidInput(_) | WrongWeights(_) | WrongDevice(_) | ModelNotChosen(_) => {
            Kind::InvalidArgument
        }
        WeightsAbsent | ConstantsMissing(_) => Kind::InvalidArgument,
        Io(_) | NoDirectReads(_) | NoRoomToInflate { .. } => Kind::Io,
        NotAnArtifact(_) | Damaged(_) | OverLimit(_) | CubinsMissing(_) => Kind::BadArtifact,
        Unsupported(_) | UnsupportedCall(_) | UnsupportedImports(_) | UnknownImports(_) => {
            Kind::Unsupported
        }
        InstructionsMissing(_) | LibraryMissing(_) | Link(_) | NoGpu(_) | CubinRejected(_) => {
            Kind::Unsupported
        }
        NoLibtorch { .. } | OperatorRefused { .. } | UnknownFormat(_) => Kind::Unsupported,
        OutOfMemory { .. } | DoesNotFit(_) | BudgetTooSmall { .. } | NoRoomToPin { .. } => {
            Kind::OutOfMemory
        }
        FileChanged => Kind::FileChanged,
        GpuPoisoned(_) => Kind::GpuPoisoned,
        _ => Kind::Failed,
    }
}

impl From<aotload::Error> for Error {
    fn from(error: aotload::Error) -> Self {
        Self::with_help(kind_of(&error), &error, error.help())
    }
}

impl From<aotload_engine::Error> for Error {
    fn from(error: aotload_engine::Error) -> Self {
        use aotload_engine::Error::*;
        let kind = match &error {
            Model(error) => kind_of(error),
            NotALanguageModel { .. } => Kind::Unsupported,
            BadGenerationConfig { .. } => Kind::BadArtifact,
            NoLogits { .. } | LogitsNotFinite => Kind::Failed,
            _ => Kind::InvalidArgument,
        };
        Self::with_help(kind, &error, error.help())
    }
}

impl From<Unavailable> for Error {
    fn from(reason: Unavailable) -> Self {
        Self::argument(reason)
    }
}

impl From<dlpack::Error> for Error {
    fn from(problem: dlpack::Error) -> Self {
        Self::argument(problem)
    }
}
