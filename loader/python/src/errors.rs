//! The library's errors as exceptions.

use aotload::ErrorKind;
use pyo3::exceptions::PyOSError;
use pyo3::{PyErr, import_exception};

import_exception!(aotload, Error);
import_exception!(aotload, InputError);
import_exception!(aotload, OutOfMemoryError);

/// The library's advice names the command's flags.
const FLAGS_AS_ARGUMENTS: [(&str, &str); 12] = [
    ("--backend auto", "backend=None"),
    ("--backend libtorch", "backend=\"libtorch\""),
    ("--device auto", "device=None"),
    ("--device-memory", "device_memory"),
    ("--libtorch", "libtorch="),
    ("--load-mode read", "load_mode=\"read\""),
    ("--model", "model_name="),
    ("--offload", "offload=True"),
    ("--op-library", "op_libraries="),
    ("--readers", "readers"),
    ("--reserve", "reserve"),
    ("--weights FILE.safetensors", "weights= or load_constants()"),
];

pub fn exception(error: aotload::Error) -> PyErr {
    let help = error.help().map(|help| format!("\nhelp: {help}")).unwrap_or_default();
    // The space spares paths, such as `models--org--model` in Hugging Face's cache.
    let text =
        FLAGS_AS_ARGUMENTS.iter().fold(format!("{error}{help}"), |text, (flag, argument)| {
            text.replace(&format!(" {flag}"), &format!(" {argument}"))
        });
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
        | ErrorKind::NoRoomToPin { .. } => OutOfMemoryError::new_err(text),
        _ => Error::new_err(text),
    }
}
