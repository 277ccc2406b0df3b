//! The C++ and OpenMP runtimes, which we share with every artifact.

mod affinity;
mod child;
mod cxx;
mod openmp;
mod pages;
mod stl;

use std::ffi::{CString, OsStr};
use std::sync::OnceLock;

pub(crate) use affinity::KeptAffinity;
use aotload_team::ForkDelay;
pub(crate) use child::{Ending, in_child};
pub(crate) use cxx::{CapturedStream, Cxx};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
pub use openmp::OpenMp;
pub use pages::Page;
pub(crate) use stl::{Name, StringView, with_string_map};

use crate::Error;

/// The system libraries that artifacts link against. They are opened once and never closed.
pub struct System {
    handles: [usize; 2],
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
        let _delay = ForkDelay::begin();
        // SAFETY: the initializers of these two libraries ask nothing of the caller.
        let (libstdcxx, libgomp) = unsafe { (open("libstdc++.so.6")?, open("libgomp.so.1")?) };
        let (cxx, openmp) = (Cxx::find(&libstdcxx)?, OpenMp::find(&libgomp)?);
        let handles = [libstdcxx, libgomp].map(|it| it.into_raw().expose_provenance());
        Ok(SYSTEM.get_or_init(|| Self { handles, cxx, openmp }))
    }

    pub(crate) fn opened() -> Option<&'static Self> {
        SYSTEM.get()
    }

    /// Whether these libraries, or the C library under them, define `symbol` at `version`.
    pub fn defines(&self, symbol: &str, version: Option<&str>) -> bool {
        let (Ok(symbol), Ok(version)) =
            (CString::new(symbol), version.map(CString::new).transpose())
        else {
            return false;
        };
        let mut handles = self.handles.into_iter().map(std::ptr::with_exposed_provenance_mut);
        // SAFETY: the handles are never closed, and the names are C strings.
        handles.any(|handle| unsafe {
            match &version {
                Some(version) => !libc::dlvsym(handle, symbol.as_ptr(), version.as_ptr()).is_null(),
                None => !libc::dlsym(handle, symbol.as_ptr()).is_null(),
            }
        })
    }

    /// The number of threads that OpenMP would use on this thread, given its environment.
    pub fn default_threads(&self) -> usize {
        self.openmp.max_threads()
    }
}

/// Opens a library for good. Unloading libgomp under its idle threads would crash them, and
/// libtorch keeps pointers into whatever has registered an operator.
///
/// # Safety
/// Its initializers run.
pub(crate) unsafe fn open(name: impl AsRef<OsStr>) -> Result<Library, Error> {
    let (name, _cpus) = (name.as_ref(), KeptAffinity::of_this_thread());
    // SAFETY: the caller's promise.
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
