//! What a model or an engine is loaded from: a path, or bytes in the caller's memory.

use std::ffi::c_void;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::slice;

use aotload::ByteSize;
use aotload_bindings::shared::Shared;

use crate::arguments::Text;
use crate::error::{Error, Kind, Result};

/// How messages call bytes, in place of a path.
const IN_MEMORY: &str = "the artifact in memory";

pub enum ArtifactSource {
    Path(Text),
    Bytes(*const c_void, usize),
}

/// A model or an engine, which threads share.
pub struct Guarded<T> {
    shared: Shared<T>,
    /// The path under which bytes were loaded. It means nothing to the caller.
    made_up_path: Option<String>,
}

impl ArtifactSource {
    pub fn load<T>(&self, load: impl FnOnce(&Path) -> Result<T>) -> Result<Guarded<T>> {
        let (loaded, made_up_path) = match *self {
            Self::Path(path) => (load(path.path("path")?)?, None),
            Self::Bytes(bytes, size) => {
                // The model opens the file for itself, so this descriptor can be closed.
                let file = copy_of(bytes, size)?;
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                (load(path.as_ref()).map_err(|it| it.replacing(&path, IN_MEMORY))?, Some(path))
            }
        };
        Ok(Guarded { shared: Shared::new(loaded), made_up_path })
    }
}

/// A load maps and streams files, and a model may write to its own view of the weights.
fn copy_of(bytes: *const c_void, size: usize) -> Result<impl AsRawFd> {
    if bytes.is_null() {
        return Err(Error::null("bytes"));
    }
    let no_room = |reason: String| {
        let size = ByteSize(size as u64);
        Error::new(
            Kind::OutOfMemory,
            format!("{IN_MEMORY} has {size}, and cannot be copied: {reason}"),
        )
    };
    let available = aotload::available_host_memory().unwrap_or(i64::MAX as u64);
    if size as u64 > available {
        return Err(no_room(format!("only {} is available", ByteSize(available))));
    }
    // SAFETY: the caller passes so many bytes, which last for the call.
    let bytes = unsafe { slice::from_raw_parts(bytes.cast::<u8>(), size) };
    let file = aotload::memory_file(c"aotload-bytes", size as u64);
    file.and_then(|mut file| file.write_all(bytes).map(|()| file))
        .map_err(|it| no_room(it.to_string()))
}

impl<T> Guarded<T> {
    /// Beside other readers.
    pub fn read<R>(&self, work: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        self.shared.read(work)?.map_err(|error| self.reworded(error))
    }

    /// Once the calls that are under way have ended.
    pub fn write<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        self.shared.write(work)?.map_err(|error| self.reworded(error))
    }

    fn reworded(&self, error: Error) -> Error {
        self.made_up_path.iter().fold(error, |error, path| error.replacing(path, IN_MEMORY))
    }
}
