//! What keeps a call from ending the host's process, whatever state its thread is in.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Kind, Result};

/// A panic becomes an error.
pub fn protected<T>(work: impl FnOnce() -> T) -> Result<T> {
    let _state = ThreadState::reset();
    stay_loaded();
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default();
        Error::new(Kind::Internal, format!("an internal check of aotload failed: {text}"))
    })
}

/// glibc's `fenv_t` for x86-64.
type FloatEnvironment = [u32; 8];
const FE_DFL_ENV: *const FloatEnvironment = ptr::without_provenance(usize::MAX);
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn fegetenv(environment: *mut FloatEnvironment) -> c_int;
    fn fesetenv(environment: *const FloatEnvironment) -> c_int;
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// The host's settings for this thread, which come back when it is dropped.
///
/// Simulation codes often trap invalid operations, which kernels make in the lanes that they
/// discard. A cancelled thread would unwind through us at its next `open` or `read`.
struct ThreadState {
    floats: FloatEnvironment,
    cancellation: c_int,
}

impl ThreadState {
    fn reset() -> Self {
        let mut host = Self { floats: FloatEnvironment::default(), cancellation: 0 };
        // SAFETY: each writes only its argument, and Rust expects the default environment.
        unsafe {
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut host.cancellation);
            fegetenv(&mut host.floats);
            fesetenv(FE_DFL_ENV);
        }
        host
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: these are the values that the thread had.
        unsafe {
            fesetenv(&self.floats);
            pthread_setcancelstate(self.cancellation, &mut 0);
        }
    }
}

/// Makes `dlclose` leave our code mapped, for the `SIGBUS` handler, a live model's threads and the
/// deleters of tensors. A linker flag would not cover a plugin that has the static library in it.
fn stay_loaded() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.load(Ordering::Relaxed) {
        return;
    }
    let mut own = MaybeUninit::<libc::Dl_info>::uninit();
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    // SAFETY: `dladdr` fills `own` if it succeeds, and with RTLD_NOLOAD no code runs.
    unsafe {
        if libc::dladdr(stay_loaded as *const c_void, own.as_mut_ptr()) != 0
            && libc::dlopen(own.assume_init().dli_fname, flags).is_null()
        {
            // We are part of the main program. The host must not find this as an error of its own.
            libc::dlerror();
        }
    }
    IS_DONE.store(true, Ordering::Relaxed);
}
