//! The part of libgomp that Inductor's kernels use, on the model's own team.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use aotload_team as team;

use super::{with_context, with_current, with_host};

pub(crate) fn find(symbol: &str) -> Option<*const ()> {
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

pub(crate) fn is_openmp(symbol: &str) -> bool {
    symbol.starts_with("GOMP_") || symbol.starts_with("omp_")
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
    let outcome = with_host(|host| match host {
        Some(host) if size == 0 && host.has_small_result.get() => host.team.run_region(1, &body),
        Some(host) if size == 0 => host.team.run_region(host.settings.kernel_threads, &body),
        Some(host) => host.team.run_region(size as usize, &body),
        None => team::Team::new(1).run_region(size.max(1) as usize, &body),
    });
    match outcome {
        Ok(()) => {}
        Err(reason) if team::is_in_region() => team::fail_region(reason),
        // The compiler takes it that this call never throws.
        Err(reason) => _ = with_current(|host| host.stop(reason)),
    }
}

extern "C" fn max_threads() -> i32 {
    with_context(|cx| cx.threads.threads() as i32).max(team::member_count())
}
