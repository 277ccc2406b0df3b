//! Runs our kernels on the OpenMP team that the artifact's own kernels use. A second pool would
//! fight it for the cores.

use std::any::Any;
use std::ffi::{c_int, c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use aotload_kernels::Pool;
use libloading::os::unix::Library;

use super::function;
use crate::Error;

pub(crate) struct OpenMp {
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    get_max_threads: extern "C" fn() -> c_int,
    set_num_threads: extern "C" fn(c_int),
    get_level: extern "C" fn() -> c_int,
}

impl OpenMp {
    pub(crate) fn find(libgomp: &Library) -> Result<Self, Error> {
        // SAFETY: these are the types in libgomp's ABI, and it is never unloaded.
        unsafe {
            Ok(Self {
                parallel: function(libgomp, "GOMP_parallel")?,
                get_max_threads: function(libgomp, "omp_get_max_threads")?,
                set_num_threads: function(libgomp, "omp_set_num_threads")?,
                get_level: function(libgomp, "omp_get_level")?,
            })
        }
    }

    /// The size of the teams that this thread starts.
    pub(crate) fn max_threads(&self) -> usize {
        (self.get_max_threads)().max(1) as usize
    }

    pub(crate) fn set_threads(&self, threads: usize) {
        (self.set_num_threads)(threads.try_into().unwrap_or(c_int::MAX));
    }

    /// Whether this thread is inside a parallel region, even one with a single thread.
    pub(crate) fn in_region(&self) -> bool {
        (self.get_level)() > 0
    }
}

struct Job<'a> {
    worker: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

unsafe extern "C" fn run_job(job: *mut c_void) {
    // SAFETY: `run` passes a `Job` that outlives the region.
    let job = unsafe { &*job.cast::<Job>() };
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(job.worker)) {
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
    }
}

impl Pool for OpenMp {
    fn threads(&self) -> usize {
        self.max_threads()
    }

    fn run(&self, worker: &(dyn Fn() + Sync)) {
        let job = Job { worker, panic: Mutex::new(None) };
        // SAFETY: `run_job` gets the type that it expects, which is `Sync`, and the call returns
        // only when every thread has finished with it.
        unsafe { (self.parallel)(run_job, (&raw const job).cast_mut().cast(), 0, 0) };
        if let Ok(Some(payload)) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }
}
