//! The functions that an artifact imports, and the state behind them.

mod arguments;
mod binding;
mod constants;
mod cuda;
mod failure;
mod handles;
mod interposed;
mod openmp;
mod operators;
mod sleef;
mod table;
mod tensors;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

pub(crate) use constants::Loading;
pub(crate) use failure::print;
use handles::Handles;
use memmap2::MmapMut;

use crate::account::{Account, Charge};
use crate::system::{CapturedStream, OpenMp};
use crate::team::Team;
use crate::{Error, Gpu, Int4Packing, Libtorch, System, Tensor, WorkingMemory};

/// Who stands behind the functions that an artifact imports.
pub enum Supplier {
    /// Nobody. The artifact can describe itself, whatever it needs to compute, and no more.
    Survey {
        /// Whether it was compiled for CUDA.
        is_cuda: bool,
    },
    /// Our tensors and operators.
    Native,
    /// PyTorch's.
    Libtorch(Box<Libtorch>),
}

/// What the host functions must know about one artifact.
pub struct Settings {
    /// Who supplies the operators.
    pub supplier: Supplier,
    /// The artifact's weights as the file holds them, which must outlive the host.
    pub weights: *mut [u8],
    /// Whether they are a blob, which the artifact must be handed.
    pub weights_are_blob: bool,
    /// How its four-bit weights lie, if it has any.
    pub int4_packing: Int4Packing,
    /// Whether it was compiled for the `std::string` of before C++11.
    pub has_old_strings: bool,
    /// The size of the team.
    pub threads: usize,
    /// Whether it imports more of OpenMP than we have, so that its own kernels run on libgomp.
    pub needs_libgomp: bool,
    /// Whether the artifact is told to check its inputs.
    pub check_inputs: bool,
    /// The device of a CUDA artifact.
    pub gpu: Option<Gpu>,
}

/// One artifact's side of the host functions.
///
/// They get no model argument, so a thread-local names the host around each call into the
/// artifact. Helper threads have none.
pub struct Host {
    // Dropped before the settings' GPU, whose pool can then give back what they held.
    handles: Handles,
    account: Arc<Account>,
    team: Team,
    pub(crate) settings: Settings,
    pub(crate) system: &'static System,
    stderr: CapturedStream,
    /// The first failure of a host function in this call. The artifact only learns a status.
    failure: Cell<Option<Error>>,
    /// Whether a parallel region has failed in this call.
    is_stopped: Cell<bool>,
    /// Set while a container is being created.
    loading: RefCell<Option<Loading>>,
    /// How many more tensors' addresses a surveyed artifact may take.
    addresses_left: Cell<usize>,
    /// The address ranges that stand in for the container's copies of the weights.
    reservations: RefCell<Vec<MmapMut>>,
}

thread_local! {
    static CURRENT: Cell<*const Host> = const { Cell::new(ptr::null()) };
}

impl Host {
    /// A host that no artifact is bound to yet.
    pub fn new(system: &'static System, settings: Settings) -> Self {
        Self {
            handles: Handles::default(),
            account: Arc::default(),
            team: Team::new(settings.threads),
            settings,
            system,
            stderr: CapturedStream::new(&system.cxx),
            failure: Cell::new(None),
            is_stopped: Cell::new(false),
            loading: RefCell::new(None),
            addresses_left: Cell::new(0),
            reservations: RefCell::default(),
        }
    }

    pub(crate) fn working_memory(&self) -> WorkingMemory {
        WorkingMemory {
            held_bytes: self.account.held() as u64,
            peak_bytes: self.account.peak() as u64,
            live_tensors: self.handles.count(),
        }
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.settings.gpu.as_ref()
    }

    pub(crate) fn is_cuda(&self) -> bool {
        self.gpu().is_some() || matches!(self.settings.supplier, Supplier::Survey { is_cuda: true })
    }

    /// Lets a surveyed artifact check this many inputs, which takes the address of each once.
    pub(crate) fn allow_input_checks(&self, inputs: usize) {
        self.addresses_left.set(inputs);
    }

    fn note_failure(&self, error: Error) {
        self.failure.set(self.failure.take().or(Some(error)));
    }

    /// Ends the call as soon as the artifact lets us: its further regions are skipped, and it
    /// throws when its next host function fails, which is before its next kernel.
    fn stop(&self, reason: String) {
        self.note_failure(Error::Artifact(reason));
        self.is_stopped.set(true);
    }

    /// Outside its load, a surveyed artifact may only check its inputs, so it cannot get as far
    /// as a kernel.
    fn allows(&self, function: &str) -> bool {
        if !matches!(self.settings.supplier, Supplier::Survey { .. })
            || self.loading.borrow().is_some()
        {
            return !self.is_stopped.get();
        }
        match function.trim_start_matches("aoti_torch_get_") {
            "data_ptr" => {
                self.addresses_left.replace(self.addresses_left.get().saturating_sub(1)) > 0
            }
            name => matches!(name, "dtype" | "sizes" | "strides" | "device_type"),
        }
    }

    fn libtorch(&self) -> Option<&Libtorch> {
        match &self.settings.supplier {
            Supplier::Libtorch(libtorch) => Some(libtorch),
            _ => None,
        }
    }

    /// The runtime of those kernels that are not on our team.
    fn openmp(&self) -> &OpenMp {
        self.libtorch().map_or(&self.system.openmp, |libtorch| &libtorch.openmp)
    }

    /// A handle for the artifact to own. The caller must keep `tensor` for as long.
    pub(crate) fn give(&self, tensor: &Tensor) -> Result<*mut c_void, Error> {
        match self.libtorch() {
            Some(libtorch) => libtorch.view_of(tensor, None, self.gpu()),
            None => Ok(self.handles.give(tensor.clone()).cast()),
        }
    }

    /// The values of a handle that the artifact gives up, in storage that outlives the model.
    ///
    /// # Safety
    /// It must be null or live, and is not used again.
    pub(crate) unsafe fn take(&self, handle: *mut c_void) -> Result<Tensor, Error> {
        let tensor = match self.libtorch() {
            // SAFETY: the caller's promise.
            Some(libtorch) => unsafe { libtorch.take(handle, self.gpu()) }?,
            None => self.handles.take(handle.cast()),
        };
        match tensor {
            Some(tensor) if tensor.storage().is_borrowed() => tensor.copy_dense(),
            Some(tensor) => Ok(tensor),
            None => Ok(Tensor::none()),
        }
    }

    /// # Safety
    /// As for [`Host::take`].
    pub(crate) unsafe fn discard(&self, handle: *mut c_void) {
        match self.libtorch() {
            // SAFETY: the caller's promise.
            Some(libtorch) => unsafe { libtorch.delete(handle) },
            None => drop(self.handles.take(handle.cast())),
        }
    }

    /// Calls into the artifact, with this as the current host.
    pub(crate) fn enter<T>(&self, call: impl FnOnce() -> T) -> T {
        let _team = self.libtorch().map(|libtorch| libtorch.size_team(self.settings.threads));
        let openmp = self.openmp();
        let (outer_host, outer_threads) = (CURRENT.replace(self), openmp.max_threads());
        openmp.set_threads(self.settings.threads);
        let result = call();
        openmp.set_threads(outer_threads);
        CURRENT.set(outer_host);
        result
    }

    /// Like [`Host::enter`], for a call that returns a status. What it prints is passed on.
    pub(crate) fn call(&self, call: impl FnOnce() -> i32) -> Result<(), Error> {
        self.call_quietly(call).map(|printed| print(&printed))
    }

    /// Like [`Host::call`], and gives what the artifact printed.
    pub(crate) fn call_quietly(&self, call: impl FnOnce() -> i32) -> Result<String, Error> {
        let status = self.enter(call);
        let (failure, printed) = (self.failure.take(), self.stderr.take_text());
        if !self.is_stopped.take() && status == 0 {
            return Ok(printed);
        }
        let reason = printed.trim().trim_start_matches("Error: ");
        let reason = if reason.is_empty() { "it gave no reason" } else { reason };
        Err(failure.unwrap_or_else(|| Error::Artifact(reason.into())))
    }

    /// Like [`Host::call`], for a call in which a container loads its constants.
    pub(crate) fn call_loading(
        &self,
        loading: &mut Loading,
        call: impl FnOnce() -> i32,
    ) -> Result<(), Error> {
        self.loading.replace(Some(std::mem::take(loading)));
        let outcome = self.call(call);
        *loading = self.loading.take().unwrap_or_default();
        outcome
    }
}

fn with_host<T>(use_host: impl FnOnce(Option<&Host>) -> T) -> T {
    // SAFETY: only `Host::enter` sets the pointer, for a time in which it borrows the host.
    use_host(unsafe { CURRENT.get().as_ref() })
}

fn with_current<T>(use_host: impl FnOnce(&Host) -> T) -> Option<T> {
    with_host(|host| host.map(use_host))
}

/// Counts bytes against the model whose call this thread is in, if it is in one.
pub(crate) fn charge(bytes: usize) -> Option<Charge> {
    with_current(|host| host.account.charge(bytes))
}

/// `None` unless a container is being created on this thread.
fn while_loading<T>(action: impl FnOnce(&Host, &mut Loading) -> T) -> Option<T> {
    with_current(|host| Some(action(host, host.loading.try_borrow_mut().ok()?.as_mut()?)))?
}

fn with_gpu<T>(use_gpu: impl FnOnce(&Gpu) -> Result<T, Error>) -> Result<T, Error> {
    let outcome = with_current(|host| host.gpu().map(use_gpu)).flatten();
    outcome.unwrap_or_else(|| Err(Error::Unsupported("using a GPU in a CPU artifact".into())))
}
