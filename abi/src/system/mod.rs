//! The machine: the C++ and OpenMP runtimes, which we share with every artifact, and its memory.

mod cxx;
mod memory;
mod openmp;

use std::sync::OnceLock;

pub(crate) use cxx::{CapturedStream, Cxx};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
pub use memory::{ProcessMemory, available_host_memory};
pub(crate) use openmp::OpenMp;

use crate::Error;

/// The system libraries that artifacts link against. They are opened once and never closed.
pub struct System {
    libraries: [Library; 2],
    pub(crate) cxx: Cxx,
    pub(crate) openmp: OpenMp,
}

static SYSTEM: OnceLock<System> = OnceLock::new();

impl System {
    /// Opens the libraries, unless that has been done.
    pub fn get() -> Result<&'static Self, Error> {
        if let Some(system) = Self::opened() {
            return Ok(system);
        }
        let (libstdcxx, libgomp) = (open("libstdc++.so.6")?, open("libgomp.so.1")?);
        let (cxx, openmp) = (Cxx::find(&libstdcxx)?, OpenMp::find(&libgomp)?);
        Ok(SYSTEM.get_or_init(|| Self { libraries: [libstdcxx, libgomp], cxx, openmp }))
    }

    pub(crate) fn opened() -> Option<&'static Self> {
        SYSTEM.get()
    }

    /// Whether these libraries, or the C library under them, define `symbol`.
    pub fn defines(&self, symbol: &str) -> bool {
        // SAFETY: the address is not used.
        self.libraries.iter().any(|library| unsafe { library.get::<*const ()>(symbol) }.is_ok())
    }

    /// The number of threads that OpenMP would use on this thread, given its environment.
    pub fn default_threads(&self) -> usize {
        self.openmp.max_threads()
    }
}

fn open(name: &str) -> Result<Library, Error> {
    // Unloading libgomp under its idle threads would crash them.
    // SAFETY: the initializers of these two libraries ask nothing of the caller.
    Ok(unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) }?)
}

/// The function called `name`.
///
/// # Safety
/// `F` must be its type, and the result must not be called once `library` is unloaded.
pub(crate) unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F, Error> {
    // SAFETY: the caller vouches for the type.
    Ok(*unsafe { library.get::<F>(name) }?)
}
