//! Whether this thread is capturing a CUDA graph, and what would keep a call out of one.

use std::cell::Cell;

use cudarc::driver::sys::CUstream;

use crate::Error;

thread_local! {
    /// Where this thread's work goes while it captures. The model's own stream stays as it is,
    /// for other threads to use meanwhile.
    pub(crate) static CAPTURING: Cell<Option<CUstream>> = const { Cell::new(None) };
    static HOST_WORK: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Whether this thread's work is being captured, and not carried out.
pub fn is_capturing() -> bool {
    CAPTURING.get().is_some()
}

/// Announces something that a graph would not repeat. During a capture, that is an error.
pub fn note_host_work(what: &'static str) -> Result<(), Error> {
    HOST_WORK.set(HOST_WORK.get().or(Some(what)));
    if is_capturing() { Err(Error::Invalid(what)) } else { Ok(()) }
}

/// Also gives the first thing in `work` that a graph would not repeat.
pub fn watch_for_host_work<T>(work: impl FnOnce() -> T) -> (T, Option<&'static str>) {
    HOST_WORK.set(None);
    (work(), HOST_WORK.take())
}
