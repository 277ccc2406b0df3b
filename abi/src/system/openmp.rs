//! libgomp, on which libtorch's kernels run, and those of an artifact that our team cannot serve.

use std::ffi::c_int;

use libloading::os::unix::Library;

use super::function;
use crate::Error;

pub(crate) struct OpenMp {
    get_max_threads: extern "C" fn() -> c_int,
    set_num_threads: extern "C" fn(c_int),
    get_level: extern "C" fn() -> c_int,
}

impl OpenMp {
    pub(crate) fn find(libgomp: &Library) -> Result<Self, Error> {
        // SAFETY: these are the types in libgomp's ABI, and it is never unloaded.
        unsafe {
            Ok(Self {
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
