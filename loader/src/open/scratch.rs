//! Unnamed files of our own, which are gone once they are closed.

use std::ffi::CStr;
use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::ByteSize;

/// One in the temporary folder, or in memory if that cannot be written.
pub(crate) fn scratch_file() -> io::Result<File> {
    tempfile::tempfile().or_else(|_| tempfile::tempfile_in("/dev/shm"))
}

/// One of `len` zeros, which take memory only as they are written. `name` shows in `/proc`.
pub fn memory_file(name: &CStr, len: u64) -> io::Result<File> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    set_len(&file, len).map(|()| file)
}

/// Past the process's limit on the size of files, Linux would end it with `SIGXFSZ`.
pub(crate) fn set_len(file: &File, len: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it only writes `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if len > limit.rlim_cur {
        let (len, limit) = (ByteSize(len), ByteSize(limit.rlim_cur));
        let problem = format!("it needs a file of {len}, and `ulimit -f` allows {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    file.set_len(len)
}
