//! With `OMP_PROC_BIND`, `OMP_PLACES` or `GOMP_CPU_AFFINITY`, libgomp binds the thread that loads or
//! calls it to one core. That thread is the program's, and all that it starts would inherit the core.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Puts this thread's CPUs back when it is dropped.
pub(crate) struct KeptAffinity(Option<CpuSet>);

impl KeptAffinity {
    pub fn of_this_thread() -> Self {
        Self(sched_getaffinity(None).ok())
    }
}

impl Drop for KeptAffinity {
    fn drop(&mut self) {
        if let Some(cpus) = &self.0 {
            let _ = sched_setaffinity(None, cpus);
        }
    }
}
