//! The functions that an artifact imports, and the state behind them.

mod arguments;
mod constants;
mod cuda;
mod failure;
mod handles;
mod interposed;
mod operators;
mod sleef;
mod table;
mod tensors;

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;

pub use constants::ConstantRecord;
pub(crate) use constants::Loading;
pub(crate) use failure::print;
use handles::Handles;
use memmap2::MmapMut;

use crate::account::{Account, Charge};
use crate::system::CapturedStream;
use crate::{Backend, Error, Gpu, System, WorkingMemory};

/// What the host functions must know about one artifact.
pub struct Settings {
    /// Who supplies the operators.
    pub backend: Backend,
    /// The artifact's weights as the file holds them, which must outlive the host.
    pub weights: *mut [u8],
    /// The size of the OpenMP team.
    pub threads: usize,
    /// Whether the artifact is told to check its inputs.
    pub check_inputs: bool,
    /// The device of a CUDA artifact.
    pub gpu: Option<Gpu>,
}

/// One artifact's side of the host functions.
///
/// They get no model argument, so a thread-local names the host around each call into the
/// artifact. OpenMP workers have none.
pub struct Host {
    // Dropped before the settings' GPU, whose pool can then give back what they held.
    pub(crate) handles: Handles,
    account: Arc<Account>,
    settings: Settings,
    system: &'static System,
    stderr: CapturedStream,
    /// The first failure of a host function in this call. The artifact only learns a status.
    failure: Cell<Option<Error>>,
    /// Set while a container is being created.
    loading: RefCell<Option<Loading>>,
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
            settings,
            system,
            stderr: CapturedStream::new(&system.cxx),
            failure: Cell::new(None),
            loading: RefCell::new(None),
            reservations: RefCell::default(),
        }
    }

    /// Whether `backend` has the function called `symbol`, and this CPU can run it.
    pub fn supplies(backend: Backend, symbol: &str) -> bool {
        function(backend, symbol).is_some()
    }

    /// The address that the artifact must get for `symbol`, if the host supplies it.
    pub fn binding(&self, symbol: &str) -> Option<usize> {
        match symbol {
            "_ZSt4cerr" => Some(self.stderr.address().expose_provenance()),
            _ => function(self.settings.backend, symbol).map(<*const ()>::expose_provenance),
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

    /// Calls into the artifact, with this as the current host.
    pub(crate) fn enter<T>(&self, call: impl FnOnce() -> T) -> T {
        let openmp = &self.system.openmp;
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
        if status == 0 {
            return Ok(printed);
        }
        let reason = printed.trim().trim_start_matches("Error: ");
        let reason = if reason.is_empty() { "it gave no reason" } else { reason };
        Err(failure.unwrap_or_else(|| Error::Artifact(reason.into())))
    }

    /// Like [`Host::call`], for the call that creates a container and loads its constants.
    pub(crate) fn call_loading(
        &self,
        addresses: Vec<*mut u8>,
        call: impl FnOnce() -> i32,
    ) -> Result<Loading, Error> {
        let new = |addresses| Loading::new(self.settings.weights, addresses);
        self.loading.replace(Some(new(addresses)));
        let outcome = self.call(call);
        let loading = self.loading.take();
        outcome.map(|()| loading.unwrap_or_else(|| new(Vec::new())))
    }
}

fn function(backend: Backend, symbol: &str) -> Option<*const ()> {
    match backend {
        Backend::Native => table::find(symbol).or_else(|| sleef::find(symbol)),
    }
}

fn with_current<T>(use_host: impl FnOnce(&Host) -> T) -> Option<T> {
    // SAFETY: only `Host::enter` sets the pointer, for a time in which it borrows the host.
    unsafe { CURRENT.get().as_ref() }.map(use_host)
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
