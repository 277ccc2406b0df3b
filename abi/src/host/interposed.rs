//! Our versions of C library functions, through which an artifact would copy its weights or
//! keep itself loaded. Only the artifact is bound to them.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use memmap2::MmapOptions;

use super::arguments::Text;
use super::{Host, while_loading, with_current};

/// Addresses for the container's copy of the weights. They stay untouched, so they count against
/// no limit of memory.
pub(super) fn reserve(host: &Host, len: usize) -> Option<*mut c_void> {
    let mut range = MmapOptions::new().len(len).no_reserve_swap().map_anon().ok()?;
    let start = range.as_mut_ptr();
    host.reservations.borrow_mut().push(range);
    Some(start.cast())
}

/// Whether `start` came from [`reserve`], in which case it is given back.
pub(super) fn release(host: &Host, start: *mut c_void) -> bool {
    let mut reservations = host.reservations.borrow_mut();
    let index = reservations.iter().position(|range| ptr::addr_eq(range.as_ptr(), start));
    index.map(|index| reservations.swap_remove(index)).is_some()
}

pub(super) unsafe extern "C" fn memcpy(
    target: *mut c_void,
    source: *const c_void,
    len: usize,
) -> *mut c_void {
    if while_loading(|_, loading| loading.skips_copy(target.cast(), source.cast())) == Some(true) {
        return target;
    }
    // SAFETY: the artifact's own call.
    unsafe { libc::memcpy(target, source, len) }
}

/// The container's one large allocation is for its copy of the weights.
pub(super) unsafe extern "C" fn malloc(len: usize) -> *mut c_void {
    const LARGE: usize = 1 << 16;
    let reserved =
        if len < LARGE { None } else { while_loading(|host, _| reserve(host, len)).flatten() };
    // SAFETY: the artifact's own call.
    reserved.unwrap_or_else(|| unsafe { libc::malloc(len) })
}

pub(super) unsafe extern "C" fn free(start: *mut c_void) {
    if with_current(|host| release(host, start)) != Some(true) {
        // SAFETY: the artifact's own call, on memory that is not ours.
        unsafe { libc::free(start) }
    }
}

/// An artifact with appended weights maps the tail of its own image, where we left a hole.
pub(super) unsafe extern "C" fn mmap(
    hint: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    match while_loading(|host, _| host.settings.weights) {
        Some(weights) if descriptor >= 0 && len == weights.len() => weights.cast(),
        // SAFETY: the artifact's own call.
        _ => unsafe { libc::mmap(hint, len, protection, flags, descriptor, offset) },
    }
}

/// From torch 2.16, a container unmaps the weights when it is deleted. They are ours.
pub(super) unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    if with_current(|host| ptr::addr_eq(host.settings.weights, start)) == Some(true) {
        return 0;
    }
    // SAFETY: the artifact's own call, on memory that is not ours.
    unsafe { libc::munmap(start, len) }
}

pub(super) extern "C" fn getenv(name: Text) -> *const c_char {
    let name = name.as_c_str();
    if name == c"AOTI_RUNTIME_CHECK_INPUTS" {
        let checked = with_current(|host| host.settings.check_inputs) == Some(true);
        return if checked { c"1".as_ptr() } else { ptr::null() };
    }
    // These make torch 2.16 split or bypass the copies that tell us where each constant lies.
    if [&b"AOTI_COPY_"[..], b"AOTI_CUDA_COPY_"].iter().any(|it| name.to_bytes().starts_with(it)) {
        return ptr::null();
    }
    // SAFETY: the artifact's own call.
    unsafe { libc::getenv(name.as_ptr()) }
}

/// Forgets the destructor of a `thread_local`. Registered, it would keep the image loaded until
/// the thread ends, and it cannot run once the image is gone.
pub(super) extern "C" fn thread_atexit(
    _destructor: *mut c_void,
    _object: *mut c_void,
    _image: *mut c_void,
) -> c_int {
    0
}
