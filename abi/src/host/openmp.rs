//! The part of libgomp that Inductor's kernels use, on the model's own team.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use aotload_kernels::{Pool, Serial};

use super::{with_current, with_host};
use crate::team;

pub(super) fn find(symbol: &str) -> Option<*const ()> {
    Some(match symbol {
        "GOMP_parallel" => parallel as *const (),
        "GOMP_barrier" => team::barrier as *const (),
        "GOMP_single_start" => team::single_start as *const (),
        "omp_get_thread_num" => team::member_number as *const (),
        "omp_get_num_threads" => team::member_count as *const (),
        "omp_get_max_threads" => max_threads as *const (),
        _ => return None,
    })
}

pub(super) fn is_openmp(symbol: &str) -> bool {
    symbol.starts_with("GOMP_") || symbol.starts_with("omp_")
}

/// With the current model's team, or else with this thread alone.
pub(super) fn with_pool<T>(work: impl FnOnce(&dyn Pool) -> T) -> T {
    with_host(|host| work(host.map_or(&Serial, |host| &host.team)))
}

unsafe extern "C" fn parallel(
    body: unsafe extern "C" fn(*mut c_void),
    data: *mut c_void,
    size: c_uint,
) {
    if with_current(|host| host.is_stopped.get()) == Some(true) {
        return;
    }
    let data = AtomicPtr::new(data);
    // SAFETY: the artifact's own call, whose body is made to run on several threads.
    let body = || unsafe { body(data.load(Ordering::Relaxed)) };
    let outcome = with_pool(|pool| {
        team::run_region(pool, if size == 0 { pool.threads() } else { size as usize }, &body)
    });
    match outcome {
        Ok(()) => {}
        Err(reason) if team::is_in_region() => team::fail_region(reason),
        // The compiler takes it that this call never throws.
        Err(reason) => _ = with_current(|host| host.stop(reason)),
    }
}

extern "C" fn max_threads() -> i32 {
    with_pool(|pool| pool.threads() as i32).max(team::member_count())
}
