//! How failures cross the C boundary.

use std::ffi::{CStr, c_void};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};

use aotload_team::RegionFailure;

use super::arguments::{List, Text};
use super::{on_callers_thread, with_current};
use crate::Error;

/// Runs a host function and gives the status that the artifact expects. No panic gets past.
pub(crate) fn status(name: &str, body: impl FnOnce() -> Result<(), Error>) -> i32 {
    if with_current(|host| host.admits(name)) == Some(false) {
        return 1;
    }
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
        host.note_failure(error);
        // Before torch 2.16, an artifact does not look whether a scatter has failed.
        host.is_stopped.set(host.loading.try_borrow().is_ok_and(|it| it.is_none()));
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
    if !holds {
        throw(message.as_c_str());
    }
}

/// `c10::detail::torchCheckFail`
pub(crate) extern "C-unwind" fn check_failed(
    _function: Text,
    _file: Text,
    _line: u32,
    message: Text,
) {
    throw(message.as_c_str());
}

pub(crate) const PROXY: &str = "aoti_torch_proxy_executor_call_function";

/// Most versions ignore its status.
pub(crate) unsafe extern "C-unwind" fn proxy(
    _executor: *mut c_void,
    node: i32,
    int_count: i32,
    ints: List<i64>,
    tensor_count: i32,
    tensors: List<*mut c_void>,
) -> i32 {
    let call = || {
        // SAFETY: the artifact passes each list with its count.
        let (ints, tensors) =
            unsafe { (ints.read(int_count.into())?, tensors.read(tensor_count.into())?) };
        // SAFETY: the artifact passes live handles.
        on_callers_thread("an operator", |host| unsafe {
            host.backend().call_node(node, ints, tensors)
        })
    };
    if status("the proxy executor", call) == 0 { 0 } else { throw(c"an operator failed") }
}

pub(super) fn throw(message: &CStr) -> ! {
    aotload_team::fail_region(RegionFailure::Failed(message.to_string_lossy().into_owned()));
    // One of libgomp's workers has no host.
    if let Some((system, false)) = with_current(|host| (host.system, host.is_in_libgomp_region())) {
        // SAFETY: the message is a C string. This frame and its caller have nothing to drop, and
        // the artifact's entry point catches the exception before it can reach another of ours.
        unsafe { (system.cxx.throw_runtime_error)(message.as_ptr()) }
    }
    // Nothing can leave one of libgomp's regions. The lock keeps other threads from repeating this.
    let (mut stderr, message) = (io::stderr().lock(), message.to_string_lossy());
    let _ =
        writeln!(stderr, "error: a check failed in a parallel kernel of the artifact: {message}");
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
