//! The libtorch backend: PyTorch's own libraries, opened at run time.

mod hooks;
mod preload;
mod proxy;
mod shim;

use std::cell::RefCell;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use aotload_team::ForkDelay;
use libloading::os::unix::{Library, RTLD_LAZY};
use proxy::Proxy;
use shim::Shim;

use crate::backend::{Backend, Handle, Opaque};
use crate::host::{failure, openmp, table};
use crate::nodes::{ProxyNodes, mismatch};
use crate::system::{OpenMp, function, open};
use crate::{Account, Error, Gpu, Tensor};

const CPU_LIBRARY: &str = "libtorch_cpu.so";

/// The part of torch's C interface that stays ours.
const ALWAYS_OURS: [&str; 3] = [
    "aoti_torch_check",
    "aoti_torch_create_tensor_from_blob",
    "aoti_torch_create_tensor_from_blob_v2",
];

/// What torch 2.5's kernels call when an index is out of range.
const CHECK_FAILED: &str = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_";

/// A process has one libtorch.
static SHIM: OnceLock<Shim> = OnceLock::new();

/// What one model uses of libtorch. The libraries stay loaded after it.
pub struct Libtorch {
    /// Operator libraries first, then libtorch's own.
    libraries: Vec<Library>,
    shim: &'static Shim,
    proxy: Option<Proxy>,
    openmp: OpenMp,
    needs_libgomp: bool,
    /// In a trial, the tensors that are not to be moved.
    fenced: RefCell<Option<Vec<Tensor>>>,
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
        needs_libgomp: bool,
    ) -> Result<Self, Error> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _delay = ForkDelay::begin();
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
        let (shim, openmp) = (Shim::find(&cpu)?, OpenMp::of_libtorch(&cpu)?);
        let proxy = nodes.map(|nodes| Proxy::new(&cpu, nodes)).transpose()?;
        libraries.extend([cpu].into_iter().chain(cuda));
        let shim = SHIM.get_or_init(|| shim);
        Ok(Self { libraries, shim, proxy, openmp, needs_libgomp, fenced: None.into() })
    }

    /// The address of a function or variable in these libraries, or in what they depend on.
    fn symbol(&self, name: &str) -> Option<*const ()> {
        // SAFETY: only the address is taken.
        self.libraries.iter().find_map(|library| unsafe { function(library, name) }.ok())
    }
}

impl Backend for Libtorch {
    fn bind(&self, symbol: &str, is_torchs: bool) -> Option<*const ()> {
        if symbol == failure::PROXY {
            return Some(failure::proxy as *const ());
        }
        if symbol == CHECK_FAILED {
            return Some(failure::check_failed as *const ());
        }
        let teams = openmp::find(symbol).filter(|_| !self.needs_libgomp);
        let is_ours = !symbol.starts_with("aoti_torch_") || ALWAYS_OURS.contains(&symbol);
        // Its own copy of libgomp may have another name, and two teams would fight.
        let theirs = || self.symbol(symbol).filter(|_| is_torchs || openmp::is_openmp(symbol));
        let watched = || theirs().map(|it| hooks::find(symbol, it).unwrap_or(it));
        teams.or(table::find(symbol).filter(|_| is_ours)).or_else(watched)
    }

    /// Only the dynamic linker can bind their thread-local variables.
    fn keeps_dependency(&self, library: &str) -> bool {
        matches!(library, "libc10.so" | CPU_LIBRARY)
    }

    fn give(
        &self,
        tensor: Tensor,
        opaque: Option<Opaque>,
        gpu: Option<&Gpu>,
    ) -> Result<Handle, Error> {
        self.shim.view_of(&tensor, opaque, gpu)
    }

    /// A copy, since the handle may be a view of an input or a constant.
    unsafe fn take(&self, handle: Handle, gpu: Option<&Gpu>) -> Result<Option<Tensor>, Error> {
        // SAFETY: the handle is live until the copy has been made.
        let copy =
            (!handle.is_null()).then(|| unsafe { self.shim.copy_of(handle, gpu) }).transpose();
        // SAFETY: the caller's promise.
        unsafe { self.discard(handle) };
        copy
    }

    unsafe fn discard(&self, handle: Handle) {
        // SAFETY: the caller's promise. Null is deleted as nothing.
        unsafe { (self.shim.delete_tensor_object)(handle) };
    }

    fn uses_libgomp(&self) -> bool {
        true
    }

    fn openmp(&self) -> Option<&OpenMp> {
        Some(&self.openmp)
    }

    fn fence_own_tensors(&self, given: Vec<Tensor>) {
        self.fenced.replace(Some(given));
    }

    unsafe fn before_use(&self, handle: Handle, account: &Account) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.fence(handle, account) }
    }

    fn seed(&self, seed: u64) {
        let default = self.symbol("_ZN2at6detail22getDefaultCPUGeneratorEv");
        let set = self.symbol("_ZN2at16CPUGeneratorImpl16set_current_seedEm");
        if let Some((default, set)) = default.zip(set) {
            // SAFETY: these are their types in torch's headers, and a `Generator` is one pointer.
            unsafe {
                let default: extern "C" fn() -> *const Handle = mem::transmute(default);
                mem::transmute::<*const (), extern "C" fn(Handle, u64)>(set)(*default(), seed);
            }
        }
    }

    unsafe fn call_node(&self, node: i32, ints: &[i64], tensors: &[Handle]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.proxy.as_ref().ok_or_else(mismatch)?.call(self.shim, node, ints, tensors) }
    }
}
