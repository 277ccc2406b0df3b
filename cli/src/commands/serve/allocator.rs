//! glibc's allocator keeps what is freed, in an arena for each thread. The kernel would go on
//! counting a model that has been unloaded.

#![expect(unsafe_code, reason = "only glibc's own functions tune its allocator")]

/// Makes large blocks go back to Linux when they are freed. By default the threshold rises with
/// each one, to 32 MiB, and an arena keeps twice that.
pub fn keep_little() {
    // SAFETY: both only set a parameter, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 512 << 10);
    }
}

pub fn release_free_pages() {
    // SAFETY: it touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}
