//! The library's errors as exceptions.

use aotload::ErrorKind;
use pyo3::exceptions::PyOSError;
use pyo3::{PyErr, Python, import_exception};

import_exception!(aotload, Error);
import_exception!(aotload, InputError);
import_exception!(aotload, OutOfMemoryError);

/// The library's advice names the command's flags.
const FLAGS_AS_ARGUMENTS: [(&str, &str); 15] = [
    ("--allow-small-sizes", "allow_small_sizes=True"),
    ("--backend auto", "backend=None"),
    ("--backend libtorch", "backend=\"libtorch\""),
    ("--device auto", "device=None"),
    ("--device-memory", "device_memory"),
    ("--kv-memory", "kv_memory"),
    ("--libtorch", "libtorch="),
    ("--load-mode read", "load_mode=\"read\""),
    ("--model", "model_name="),
    ("--offload", "offload=True"),
    ("--op-library", "op_libraries="),
    ("--readers", "readers"),
    ("--reserve", "reserve"),
    ("--trust-inputs", "trust_inputs=True"),
    ("--weights FILE.safetensors", "weights= or load_constants()"),
];

fn explained(error: impl std::fmt::Display, help: Option<String>) -> String {
    let help = help.map(|help| format!("\nhelp: {help}")).unwrap_or_default();
    // The space spares paths, such as `models--org--model` in Hugging Face's cache.
    FLAGS_AS_ARGUMENTS.iter().fold(format!("{error}{help}"), |text, (flag, argument)| {
        text.replace(&format!(" {flag}"), &format!(" {argument}"))
    })
}

pub fn engine_exception(py: Python, error: &aotload_engine::Error) -> PyErr {
    use aotload_engine::Error::*;
    let text = explained(error, error.help());
    match error {
        Model(error) => exception_for(error),
        Mask(cause) => {
            cause.downcast_ref().map_or(Error::new_err(text), |it: &PyErr| it.clone_ref(py))
        }
        NotALanguageModel { .. }
        | BadGenerationConfig { .. }
        | NoLogits { .. }
        | LogitsNotFinite => Error::new_err(text),
        _ => InputError::new_err(text),
    }
}

pub fn exception(error: aotload::Error) -> PyErr {
    exception_for(&error)
}

fn exception_for(error: &aotload::Error) -> PyErr {
    let text = explained(error, error.help());
    match error.kind() {
        // Python picks the subclass, such as `FileNotFoundError`, by the number.
        ErrorKind::Io(cause) if cause.raw_os_error().is_some() => {
            PyOSError::new_err((cause.raw_os_error(), text))
        }
        ErrorKind::InvalidInput(_)
        | ErrorKind::WrongWeights(_)
        | ErrorKind::WrongDevice(_)
        | ErrorKind::ModelNotChosen(_) => InputError::new_err(text),
        ErrorKind::OutOfMemory { .. }
        | ErrorKind::DoesNotFit(_)
        | ErrorKind::BudgetTooSmall { .. }
        | ErrorKind::NoRoomToPin { .. } => OutOfMemoryError::new_err(text),
        _ => Error::new_err(text),
    }
}
