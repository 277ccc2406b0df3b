//! The libtorch backend: PyTorch's own libraries, opened at run time.

mod preload;
mod proxy;
mod tensors;

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::os::unix::{Library, RTLD_LAZY};
use proxy::Proxy;
pub use proxy::ProxyNodes;
use tensors::Shim;
pub(crate) use tensors::{LAYOUT_STRIDED, Opaque};

use crate::Error;
use crate::system::{OpenMp, function, open};

const CPU_LIBRARY: &str = "libtorch_cpu.so";

/// What one model uses of libtorch. The libraries stay loaded after it.
pub struct Libtorch {
    /// Operator libraries first, then libtorch's own.
    libraries: Vec<Library>,
    shim: Shim,
    proxy: Option<Proxy>,
    pub(crate) openmp: OpenMp,
    start_threads: extern "C" fn() -> c_int,
    set_mkl_threads: Option<extern "C" fn(c_int) -> c_int>,
}

impl Libtorch {
    /// The folder of the libtorch that this process has loaded. It cannot have a second one.
    pub fn loaded() -> Option<PathBuf> {
        // SAFETY: with this flag nothing is loaded. `dladdr` fills in `info` if it succeeds, with
        // a name that lives as long as the library.
        unsafe {
            let library = Library::open(Some(CPU_LIBRARY), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            let address: *const c_void = function(&library, "aoti_torch_device_type_cpu").ok()?;
            let mut info = MaybeUninit::uninit();
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then_some(())?;
            let name = CStr::from_ptr(info.assume_init().dli_fname);
            Path::new(OsStr::from_bytes(name.to_bytes())).parent()?.canonicalize().ok()
        }
    }

    /// Opens the libraries in `folder`, whose path has no links, and then those of operators.
    /// Checks that each of `nodes` can be called.
    ///
    /// # Safety
    /// All of them are code, which this runs.
    pub unsafe fn open(
        folder: &Path,
        with_cuda: bool,
        operator_libraries: &[PathBuf],
        nodes: Option<&ProxyNodes>,
    ) -> Result<Self, Error> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _alone = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(other) = Self::loaded().filter(|loaded| loaded != folder) {
            return Err(Error::Link(format!(
                "this process has the libtorch in {}",
                other.display()
            )));
        }
        // SAFETY: the caller's promise.
        let open = |path: &Path| unsafe { open(path) };
        if with_cuda {
            // As in torch, one that does not open is left to whatever turns out to need it.
            preload::libraries_for(folder).iter().for_each(|library| drop(open(library)));
        }
        let cpu = open(&folder.join(CPU_LIBRARY))?;
        let cuda = with_cuda.then(|| open(&folder.join("libtorch_cuda.so"))).transpose()?;
        // Most link against all of libtorch, whose GPU half is slow to load.
        let with_the_rest = |path| open(&folder.join("libtorch.so")).and_then(|_| open(path));
        let operators = operator_libraries.iter().map(|it| open(it).or_else(|_| with_the_rest(it)));
        let mut libraries: Vec<Library> = operators.collect::<Result<_, _>>()?;
        // SAFETY: these are the types in torch's and MKL's headers, and neither is ever unloaded.
        let (start_threads, set_mkl_threads) = unsafe {
            (
                function(&cpu, "_ZN2at15get_num_threadsEv")?,
                function(&cpu, "MKL_Set_Num_Threads_Local").ok(),
            )
        };
        let (shim, openmp) = (Shim::find(&cpu)?, OpenMp::find(&cpu)?);
        let proxy = nodes.map(|nodes| Proxy::new(&cpu, nodes)).transpose()?;
        libraries.extend([cpu].into_iter().chain(cuda));
        Ok(Self { libraries, shim, proxy, openmp, start_threads, set_mkl_threads })
    }

    /// The address of a function or variable in these libraries, or in what they depend on.
    pub(crate) fn symbol(&self, name: &str) -> Option<*const ()> {
        // SAFETY: only the address is taken.
        self.libraries.iter().find_map(|library| unsafe { function(library, name) }.ok())
    }

    /// Lets the next change of OpenMP's team size hold for libtorch too, until the result is
    /// dropped. `at::set_num_threads` would change every thread, and empty oneDNN's cache.
    pub(crate) fn size_team(&self, threads: usize) -> impl Drop {
        struct Restore(Option<(extern "C" fn(c_int) -> c_int, c_int)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.map(|(set, before)| set(before));
            }
        }
        // The first call on a thread sets the size to libtorch's default.
        (self.start_threads)();
        Restore(self.set_mkl_threads.map(|set| (set, set(threads as c_int))))
    }

    /// Runs one of the nodes that it was opened with.
    ///
    /// # Safety
    /// The handles must be live.
    pub(crate) unsafe fn call_node(
        &self,
        node: i32,
        ints: &[i64],
        tensors: &[*mut c_void],
    ) -> Result<(), Error> {
        let proxy =
            self.proxy.as_ref().ok_or_else(|| Error::Invalid("it lists no operators".into()))?;
        // SAFETY: the caller's promise.
        unsafe { proxy.call(&self.shim, node, ints, tensors) }
    }
}
