//! Notices that the process has been forked. Only the thread that forks exists in the child.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// A number that differs in a child that is forked after this call. It costs no system call.
pub fn fork_count() -> usize {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, SeqCst);
    }
    // Not a `Once`, which a fork could leave begun for ever. A second handler does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(SeqCst) {
        // SAFETY: the handler only adds to an atomic, which is safe in a forked child.
        let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(status == 0, SeqCst);
    }
    FORKS.load(SeqCst)
}
