//! How failures cross the C boundary.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};

use super::arguments::Text;
use super::with_current;
use crate::{Error, System};

/// Runs a host function and gives the status that the artifact expects. No panic gets past.
pub(super) fn status(name: &str, body: impl FnOnce() -> Result<(), Error>) -> i32 {
    let mut error = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return 0,
        Ok(Err(Error::Invalid(problem))) => Error::Invalid(format!("{name}: {problem}")),
        Ok(Err(error)) => error,
        Err(_) => Error::Invalid(format!("{name} panicked, which is a bug in aotload")),
    };
    with_current(|host| {
        // Later, the artifact will have freed it.
        if let Error::OutOfMemory(shortage) = &mut error {
            shortage.held = host.account.held();
        }
        host.failure.set(host.failure.take().or(Some(error)));
    });
    1
}

/// `aoti_torch_check`, which must not return if the condition is false.
pub(super) extern "C-unwind" fn check(
    holds: bool,
    _function: Text,
    _file: Text,
    _line: u32,
    message: Text,
) {
    if holds {
        return;
    }
    if let Some(system) = System::opened().filter(|system| !system.openmp.in_region()) {
        // SAFETY: the message is a C string. This frame has nothing to drop, and the artifact's
        // entry point catches the exception before it can reach another Rust frame.
        unsafe { (system.cxx.throw_runtime_error)(message.as_c_str().as_ptr()) }
    }
    // An exception cannot leave a parallel region. The lock keeps other threads from repeating this.
    let mut stderr = io::stderr().lock();
    let _ = writeln!(
        stderr,
        "error: a check failed in one of the artifact's parallel kernels: {}",
        message.lossy()
    );
    // SAFETY: ending the process is always sound. Unlike `exit`, this runs no destructors under
    // the threads that are still computing.
    unsafe { libc::_exit(1) }
}

/// `aoti_torch_warn`
pub(super) extern "C" fn warn(_function: Text, _file: Text, _line: u32, message: Text) {
    print(&format!("warning: {}\n", message.lossy()));
}

/// Unlike `eprint!`, this cannot panic.
pub(crate) fn print(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
