//! The functions that an artifact imports, and the state behind them.

mod arguments;
pub(crate) mod aten;
mod constants;
mod cuda;
pub(crate) mod failure;
mod input_checks;
mod interposed;
mod node_arguments;
mod offloaded;
pub(crate) mod openmp;
pub(crate) mod profile;
pub(crate) mod sleef;
mod streamed;
pub(crate) mod table;
mod tensors;

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use aotload_cuda::Shortage;
use aotload_ops::cpu::Context;
use aotload_ops::cpu::random::Generator;
use aotload_team::{RegionFailure, Serial, Team, fork_count};
pub(crate) use constants::Loading;
pub(crate) use failure::print;
use input_checks::InputChecks;
use memmap2::MmapMut;
pub use offloaded::Offloaded;
use profile::{ProfileKind, Recorder};
use streamed::Routers;

use crate::backend::Handle;
use crate::system::{CapturedStream, KeptAffinity, OpenMp};
use crate::{Account, Backend, Error, Gpu, Int4Packing, System, Tensor, TensorError, WeightStore};

/// What the host functions must know about one artifact.
pub struct Settings {
    /// Who supplies the tensors and operators. It is dropped before the GPU, whose pool can then
    /// give back what its handles held.
    pub backend: Box<dyn Backend>,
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
    /// How many of them a kernel of the artifact gets, if it leaves that open.
    pub kernel_threads: usize,
    /// For random operators. `None` draws one.
    pub seed: Option<u64>,
    /// Whether the artifact is told to check its inputs.
    pub check_inputs: bool,
    /// Whether its calls are timed.
    pub profile: bool,
    /// Whether it was compiled for CUDA.
    pub is_cuda: bool,
    /// The device of a CUDA artifact, except in a survey.
    pub gpu: Option<Gpu>,
}

/// The memory of a model's calls, apart from its weights and buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkingMemory {
    /// The bytes of the tensors that its calls have allocated and that are still alive, on any
    /// device: outputs that the caller keeps, and folded constants.
    pub held_bytes: u64,
    /// The most that has ever been.
    pub peak_bytes: u64,
    /// How many tensors the artifact's own code holds now. Between calls, these are its constants.
    pub live_tensors: usize,
}

impl WorkingMemory {
    #[doc(hidden)]
    pub fn total(parts: Vec<Self>) -> Self {
        Self {
            held_bytes: parts.iter().map(|it| it.held_bytes).sum(),
            peak_bytes: parts.iter().map(|it| it.peak_bytes).sum(),
            live_tensors: parts.iter().map(|it| it.live_tensors).sum(),
        }
    }
}

/// One artifact's side of the host functions.
///
/// They get no model argument, so a thread-local names the host around each call into the
/// artifact. Helper threads have none.
pub struct Host {
    pub(crate) account: Account,
    team: Team,
    pub(crate) random: RefCell<Generator>,
    pub(crate) input_checks: InputChecks,
    pub(crate) settings: Settings,
    pub(crate) store: RefCell<Option<Box<dyn WeightStore>>>,
    pub(crate) routers: RefCell<Routers>,
    pub(crate) offloaded: RefCell<Offloaded>,
    pub(crate) recorder: Option<RefCell<Recorder>>,
    pub(crate) system: &'static System,
    stderr: CapturedStream,
    /// The first failure of a host function in this call. The artifact only learns a status.
    failure: Cell<Option<Error>>,
    /// Whether a parallel region has failed in this call.
    is_stopped: Cell<bool>,
    /// How many of the program's own OpenMP regions are around this call.
    callers_level: Cell<i32>,
    /// Whether the last operator of format 2 had a result so small that the artifact's kernels,
    /// which work on it next, are quicker on one thread.
    has_small_result: Cell<bool>,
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
        settings.seed.inspect(|&seed| settings.backend.seed(seed));
        Self {
            account: Account::open(),
            team: Team::new(settings.threads),
            random: Generator::new(settings.seed).into(),
            input_checks: InputChecks::default(),
            recorder: settings.profile.then(RefCell::default),
            settings,
            store: RefCell::default(),
            routers: RefCell::default(),
            offloaded: RefCell::default(),
            system,
            stderr: CapturedStream::new(&system.cxx),
            failure: Cell::new(None),
            has_small_result: false.into(),
            is_stopped: Cell::new(false),
            callers_level: Cell::new(0),
            loading: RefCell::new(None),
            reservations: RefCell::default(),
        }
    }

    pub(crate) fn working_memory(&self) -> WorkingMemory {
        WorkingMemory {
            held_bytes: self.account.held() as u64,
            peak_bytes: self.account.peak() as u64,
            live_tensors: self.backend().live_handles(),
        }
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.settings.gpu.as_ref()
    }

    /// Who supplies the tensors and operators.
    pub fn backend(&self) -> &dyn Backend {
        &*self.settings.backend
    }

    /// The address that the artifact must get for `symbol`, as [`Backend::bind`] gives it.
    pub fn binding(&self, symbol: &str, is_torchs: bool) -> Option<usize> {
        let function = match symbol {
            "_ZSt4cerr" => Some(self.stderr.address().cast_const().cast()),
            _ if self.settings.check_inputs => {
                self.backend().bind(symbol, is_torchs).map(|it| self.input_checks.wrap(symbol, it))
            }
            _ => self.backend().bind(symbol, is_torchs),
        };
        let is_libtorchs_operator = |function| {
            ["aoti_torch_cpu_", "aoti_torch_cuda_"].iter().any(|it| symbol.starts_with(it))
                && table::find(symbol) != Some(function)
        };
        let address = function?.expose_provenance();
        let is_timed = self.recorder.is_some() && is_libtorchs_operator(function?);
        Some(
            is_timed
                .then(|| self.hook(ProfileKind::Operator, symbol, address))
                .flatten()
                .unwrap_or(address),
        )
    }

    fn note_failure(&self, error: Error) {
        self.failure.set(self.failure.take().or(Some(error)));
    }

    /// Ends the call as soon as the artifact lets us: its further regions are skipped, and it
    /// throws when its next host function fails, which is before its next kernel.
    fn stop(&self, reason: RegionFailure) {
        self.note_failure(match reason {
            RegionFailure::Failed(reason) => Error::Artifact(reason),
            RegionFailure::NoStack(bytes) => Error::OutOfMemory(Shortage::on_host(bytes)),
        });
        self.is_stopped.set(true);
    }

    /// Every host function starts with this.
    fn admits(&self, function: &str) -> bool {
        self.leave_hooked();
        !self.is_stopped.get()
            && (self.loading.borrow().is_some() || self.backend().allows(function))
    }

    /// The runtime of those kernels that are not on our team.
    fn openmp(&self) -> &OpenMp {
        self.backend().openmp().unwrap_or(&self.system.openmp)
    }

    /// Whether this thread is in one of libgomp's regions that the present call has started.
    fn is_in_libgomp_region(&self) -> bool {
        self.openmp().level() > self.callers_level.get()
    }

    /// A handle for the artifact to own. The caller must keep `tensor` for as long.
    pub(crate) fn give(&self, tensor: &Tensor) -> Result<Handle, Error> {
        self.backend().give(tensor.clone(), None, self.gpu())
    }

    /// The values of a handle that the artifact gives up, in storage that outlives the model.
    ///
    /// # Safety
    /// As for [`Backend::take`].
    pub(crate) unsafe fn take(&self, handle: Handle) -> Result<Tensor, Error> {
        // SAFETY: the caller's promise.
        Ok(match unsafe { self.backend().take(handle, self.gpu()) }? {
            Some(tensor) if tensor.storage().is_borrowed() => tensor.copy_dense(Account::NONE)?,
            Some(tensor) => tensor,
            None => Tensor::none(),
        })
    }

    /// libgomp would wait for ever for threads that stayed behind in the parent process.
    pub(crate) fn check_not_forked(&self) -> Result<(), Error> {
        static FORK_COUNT_AT_FIRST_USE: AtomicUsize = AtomicUsize::new(usize::MAX);
        if !self.backend().uses_libgomp() || self.settings.kernel_threads == 1 {
            return Ok(());
        }
        match FORK_COUNT_AT_FIRST_USE.compare_exchange(usize::MAX, fork_count(), SeqCst, SeqCst) {
            Err(first) if first != fork_count() => Err(Error::Invalid(
                "this process was forked after libgomp had started its threads; make the first call after the fork, or load it with one thread".into(),
            )),
            _ => Ok(()),
        }
    }

    /// Calls into the artifact, with this as the current host.
    pub(crate) fn enter<T>(&self, call: impl FnOnce() -> T) -> T {
        struct Outer(*const Host);
        impl Drop for Outer {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _cpus = self.backend().uses_libgomp().then(KeptAffinity::of_this_thread);
        let _team_size = self.openmp().size_teams(self.settings.kernel_threads);
        self.callers_level.set(self.openmp().level());
        let _outer = Outer(CURRENT.replace(self));
        call()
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
    // SAFETY: only `Host::enter` sets the pointer, and it puts the one before back when it stops
    // borrowing the host, also in a panic.
    use_host(unsafe { CURRENT.get().as_ref() })
}

fn with_current<T>(use_host: impl FnOnce(&Host) -> T) -> Option<T> {
    with_host(|host| host.map(use_host))
}

/// With the current model's team and account, or else with this thread alone.
fn with_context<T>(work: impl FnOnce(Context) -> T) -> T {
    with_host(|host| match host {
        Some(host) => work(Context { threads: &host.team, account: &host.account, isa: None }),
        None => work(Context { threads: &Serial, account: Account::NONE, isa: None }),
    })
}

/// The status with which a backend's own function may go on to use a handle. After a failed
/// region, this is what keeps the next kernel from running.
///
/// # Safety
/// The handle must be live.
pub(crate) unsafe fn before_use(handle: Handle) -> i32 {
    // SAFETY: the caller's promise.
    let prepare = |host: &Host| unsafe { host.backend().before_use(handle, &host.account) };
    failure::status("a view of a tensor", || with_current(prepare).unwrap_or(Ok(())))
}

/// Passes on the result of an operator of format 2. The kernels after a small one get one thread.
fn noting_size(result: Tensor) -> Tensor {
    with_current(|host| host.has_small_result.set(result.numel() <= 16 << 10));
    result
}

/// For what only the thread that called into the artifact can do.
fn on_callers_thread<T>(
    what: &str,
    work: impl FnOnce(&Host) -> Result<T, Error>,
) -> Result<T, Error> {
    with_current(work)
        .unwrap_or_else(|| Err(Error::Unsupported(format!("{what} on a worker thread"))))
}

fn with_generator(
    draw: impl FnOnce(&mut Generator) -> Result<Tensor, TensorError>,
) -> Result<Tensor, Error> {
    on_callers_thread("drawing random numbers", |host| Ok(draw(&mut host.random.borrow_mut())?))
}

/// `None` unless a container is being created on this thread.
fn while_loading<T>(action: impl FnOnce(&Host, &mut Loading) -> T) -> Option<T> {
    with_current(|host| Some(action(host, host.loading.try_borrow_mut().ok()?.as_mut()?)))?
}

fn with_gpu<T>(use_gpu: impl FnOnce(&Gpu) -> Result<T, Error>) -> Result<T, Error> {
    let outcome = with_current(|host| host.gpu().map(use_gpu)).flatten();
    outcome.unwrap_or_else(|| Err(Error::Unsupported("using a GPU in a CPU artifact".into())))
}

#[cfg(test)]
mod tests {
    use std::panic::{self, AssertUnwindSafe};

    use super::*;
    use crate::backends::Native;

    #[test]
    fn a_panic_leaves_no_host_current_and_the_threads_as_they_were() {
        let system = System::get().unwrap();
        let threads = system.default_threads();
        let settings = Settings {
            backend: Box::new(Native::default()),
            weights: &mut [],
            weights_are_blob: false,
            int4_packing: Int4Packing::Avx2,
            has_old_strings: false,
            threads: threads + 1,
            kernel_threads: threads + 1,
            seed: None,
            check_inputs: false,
            profile: false,
            is_cuda: false,
            gpu: None,
        };
        let host = Host::new(system, settings);
        assert!(panic::catch_unwind(AssertUnwindSafe(|| host.enter(|| panic!()))).is_err());
        assert_eq!((CURRENT.get(), system.default_threads()), (ptr::null(), threads));
    }
}
