//! libgomp, which runs libtorch's operators, and the kernels of an artifact that our team cannot serve.

use std::ffi::{c_int, c_uint, c_void};

use aotload_team::ThreadPool;
use libloading::os::unix::Library;

use super::function;
use crate::Error;

/// One copy of libgomp.
pub struct OpenMp {
    get_max_threads: extern "C" fn() -> c_int,
    set_num_threads: extern "C" fn(c_int),
    get_level: extern "C" fn() -> c_int,
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    /// libtorch's first call on a thread sets the size to its own default, so it must come first.
    start_libtorch: Option<extern "C" fn() -> c_int>,
    /// It gives the size before.
    set_mkl_threads: Option<extern "C" fn(c_int) -> c_int>,
}

/// Puts the sizes of a thread's teams back when it is dropped.
pub(crate) struct TeamSize<'a> {
    openmp: &'a OpenMp,
    outer: c_int,
    outer_of_mkl: Option<c_int>,
}

impl OpenMp {
    pub(crate) fn find(libgomp: &Library) -> Result<Self, Error> {
        // SAFETY: these are the types in libgomp's ABI, and it is never unloaded.
        unsafe {
            Ok(Self {
                get_max_threads: function(libgomp, "omp_get_max_threads")?,
                set_num_threads: function(libgomp, "omp_set_num_threads")?,
                get_level: function(libgomp, "omp_get_level")?,
                parallel: function(libgomp, "GOMP_parallel")?,
                start_libtorch: None,
                set_mkl_threads: None,
            })
        }
    }

    pub(crate) fn of_libtorch(libtorch: &Library) -> Result<Self, Error> {
        // SAFETY: these are the types in torch's and MKL's headers, and neither is ever unloaded.
        unsafe {
            Ok(Self {
                start_libtorch: Some(function(libtorch, "_ZN2at15get_num_threadsEv")?),
                set_mkl_threads: function(libtorch, "MKL_Set_Num_Threads_Local").ok(),
                ..Self::find(libtorch)?
            })
        }
    }

    /// The size of the teams that this thread starts.
    pub(crate) fn max_threads(&self) -> usize {
        (self.get_max_threads)().max(1) as usize
    }

    /// For this thread alone. `at::set_num_threads` would change every thread, and empty oneDNN's cache.
    pub(crate) fn size_teams(&self, threads: usize) -> TeamSize<'_> {
        let threads = threads.try_into().unwrap_or(c_int::MAX);
        self.start_libtorch.map(|start| start());
        let outer_of_mkl = self.set_mkl_threads.map(|set| set(threads));
        let outer = (self.get_max_threads)().max(1);
        (self.set_num_threads)(threads);
        TeamSize { openmp: self, outer, outer_of_mkl }
    }

    /// How many parallel regions this thread is inside, even those with a single thread.
    pub(crate) fn level(&self) -> c_int {
        (self.get_level)()
    }
}

impl ThreadPool for OpenMp {
    fn threads(&self) -> usize {
        self.max_threads()
    }

    fn run(&self, mut worker: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn call(worker: *mut c_void) {
            // SAFETY: it is the reference below, which outlives the region.
            unsafe { (*worker.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: the worker may run on several threads, and the call waits for them all.
        unsafe { (self.parallel)(call, (&raw mut worker).cast(), 0, 0) }
    }
}

impl Drop for TeamSize<'_> {
    fn drop(&mut self) {
        (self.openmp.set_num_threads)(self.outer);
        self.openmp.set_mkl_threads.zip(self.outer_of_mkl).map(|(set, outer)| set(outer));
    }
}
