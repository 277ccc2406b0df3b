//! Forks. Only the thread that forks exists in the child, so the locks of the others stay taken.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_micros(100);
/// A library's initializer may be waiting for the thread that forks, as for Python's GIL.
const LONGEST_DELAY: Duration = Duration::from_secs(30);

static FORKS: AtomicUsize = AtomicUsize::new(0);
static FORKS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static DELAYS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static OWN_DELAYS: Cell<usize> = const { Cell::new(0) };
}

/// A number that differs in a child that is forked after this call. It costs no system call.
pub fn fork_count() -> usize {
    watch();
    FORKS.load(SeqCst)
}

/// Makes a fork wait until it is dropped. Whatever takes a lock of the whole process needs one.
///
/// That includes `dlopen` and `dlclose`, since glibc frees only some of the dynamic linker's locks
/// in a child, and the first use of a value that is made once.
pub struct ForkDelay(PhantomData<*const ()>);

impl ForkDelay {
    /// Lets a fork that has begun go first, unless that is waiting for this thread.
    pub fn begin() -> Self {
        watch();
        loop {
            let is_nested = OWN_DELAYS.replace(OWN_DELAYS.get() + 1) > 0;
            DELAYS.fetch_add(1, SeqCst);
            let delay = Self(PhantomData);
            if is_nested || FORKS_UNDER_WAY.load(SeqCst) == 0 {
                return delay;
            }
            drop(delay);
            sleep(POLL);
        }
    }
}

impl Drop for ForkDelay {
    fn drop(&mut self) {
        OWN_DELAYS.set(OWN_DELAYS.get() - 1);
        DELAYS.fetch_sub(1, SeqCst);
    }
}

/// Like `fork`, except that the parent's other code does not notice: there is no `SIGCHLD`, only a
/// wait with `__WALL` finds the child, and no other library's handlers run. OpenBLAS's would stop
/// threads that are in use.
///
/// # Safety
/// The child must end with `_exit`, and may wait for ever for any lock, even the allocator's.
pub unsafe fn fork_unnoticed() -> io::Result<libc::pid_t> {
    before();
    // SAFETY: with no flags the child gets a copy of everything, and the caller vouches for the rest.
    let child = unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) };
    let outcome = if child < 0 { Err(io::Error::last_os_error()) } else { Ok(child as _) };
    if child == 0 {
        in_child()
    } else {
        in_parent()
    }
    outcome
}

extern "C" fn before() {
    FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    let started = Instant::now();
    while DELAYS.load(SeqCst) > OWN_DELAYS.get() && started.elapsed() < LONGEST_DELAY {
        sleep(POLL);
    }
}

extern "C" fn in_parent() {
    FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    FORKS_UNDER_WAY.store(0, SeqCst);
    DELAYS.store(OWN_DELAYS.get(), SeqCst);
}

fn watch() {
    // Not a `Once`, which a fork could leave begun for ever. A second set of handlers does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(SeqCst) {
        // SAFETY: the child's handler only writes atomics, and the others also read the clock
        // and sleep, all of which is safe around a fork.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        IS_WATCHING.store(status == 0, SeqCst);
    }
}
