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

/// Whether an artifact with these imports uses more of OpenMP than our team has, so that libgomp
/// must run its kernels.
pub fn needs_libgomp<'a>(mut imports: impl Iterator<Item = &'a str>) -> bool {
    imports.any(|it| is_openmp(it) && find(it).is_none())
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
    // SAFETY: the members are a kernel's loops, which rely on no destructor.
    let outcome = with_host(|host| unsafe {
        let Some(host) = host else {
            return team::Team::new(1).run_region(size.max(1) as usize, &body);
        };
        let size = match size {
            0 if host.has_small_result.get() => 1,
            0 => host.settings.kernel_threads,
            size => size as usize,
        };
        // libtorch's threads spin between its operators, and would fight ours for the cores.
        match host.backend().openmp() {
            Some(libtorchs) => host.team.run_region_on(libtorchs, size, &body),
            None => host.team.run_region(size, &body),
        }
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
