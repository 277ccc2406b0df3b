//! Everything that the simulator knows, and the one door through which each call comes.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

use crate::capture::Recorded;
use crate::cubin::Kernel;
use crate::interpreter::Interpreter;
use crate::memory::Memory;
use crate::ptx::Program;
use crate::queues::{Operation, Stream};
use crate::report::{self, Report};
use crate::settings::{Failure, Settings};

/// A `CUresult` other than success.
pub type Code = u32;
pub type Outcome<T = ()> = Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_IMAGE: Code = 200;
pub const INVALID_CONTEXT: Code = 201;
pub const NO_BINARY_FOR_GPU: Code = 209;
pub const JIT_COMPILER_NOT_FOUND: Code = 221;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const ASSERT: Code = 710;
pub const ALREADY_REGISTERED: Code = 712;
pub const NOT_REGISTERED: Code = 713;
pub const MISALIGNED_ADDRESS: Code = 716;
pub const LAUNCH_FAILED: Code = 719;
pub const NOT_SUPPORTED: Code = 801;
pub const CAPTURE_UNSUPPORTED: Code = 900;
pub const CAPTURE_INVALIDATED: Code = 901;
pub const CAPTURE_ISOLATION: Code = 905;
pub const CAPTURE_IMPLICIT: Code = 906;
pub const CAPTURED_EVENT: Code = 907;
pub const CAPTURE_WRONG_THREAD: Code = 908;
pub const INJECTED: Code = 999;

/// A handle as the caller holds it. None is ever used twice.
pub type Handle = usize;

#[derive(Clone, Default)]
pub struct Device {
    /// How often its primary context has been retained.
    pub users: usize,
    pub used_bytes: usize,
    /// The fault that every later call repeats.
    pub poison: Option<Code>,
}

/// Something that belongs to a device's context.
pub struct Owned<T> {
    pub device: usize,
    pub value: T,
}

pub type Table<T> = HashMap<Handle, Owned<T>>;

pub struct Module {
    pub kernels: HashMap<String, Kernel>,
    pub bytes: usize,
    /// The kernels that have been loaded, which happens at their first launch.
    pub launched: HashSet<String>,
    /// Only aotload's own kernels have it.
    pub ptx: Option<String>,
    /// Those of them that have run.
    pub programs: HashMap<String, Program>,
}

#[derive(Default)]
pub struct BlasHandle {
    /// As the caller named it.
    pub stream: Handle,
    /// As in cuBLAS, a product with a vector has a kernel of its own.
    pub has_kernel: [bool; 2],
    /// The caller's, until the stream is set again.
    pub workspace: Option<Range<usize>>,
}

pub struct Function {
    pub module: Handle,
    pub name: String,
    pub most_shared_bytes: u32,
}

pub struct State {
    pub settings: Settings,
    pub initialized: bool,
    pub devices: Vec<Device>,
    pub memory: Memory,
    /// The length of each pinned range, by its start.
    pub pinned: BTreeMap<usize, Owned<usize>>,
    /// The mapping behind each of those that `cuMemHostAlloc` gave.
    pub host_allocations: HashMap<usize, MmapMut>,
    pub streams: Table<Stream>,
    pub events: Table<Recorded>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub blas_handles: Table<BlasHandle>,
    pub graphs: Table<Vec<Operation>>,
    pub ready_graphs: Table<Vec<Operation>>,
    pub interpreter: Option<Interpreter>,
    pub report: Report,
    last_handle: Handle,
}

thread_local! {
    /// The devices whose contexts this thread has pushed.
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| Mutex::new(State::new()));
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a call, unless it is the one that must fail.
pub fn call(name: &str, body: impl FnOnce(&mut State) -> Outcome) -> Code {
    enter(name, |state, fails| if fails { state.injected() } else { body(state) })
}

/// For a call that waits or frees. It takes effect even if it must fail, as when the driver uses
/// it to report an earlier error. Otherwise no caller could clean up.
pub fn completing_call(name: &str, body: impl FnOnce(&mut State) -> Outcome) -> Code {
    enter(name, |state, fails| body(state).and(if fails { state.injected() } else { Ok(()) }))
}

/// For a call that would make something, and that completes in another way if it must fail.
pub fn ending_call(name: &str, body: impl FnOnce(&mut State, Outcome) -> Outcome) -> Code {
    enter(name, |state, fails| body(state, if fails { state.injected() } else { Ok(()) }))
}

fn enter(name: &str, body: impl FnOnce(&mut State, bool) -> Outcome) -> Code {
    let state = &mut *lock();
    let of_name = state.report.calls.entry(name.into()).or_default();
    *of_name += 1;
    let of_name = *of_name;
    let fails = state.settings.failure.as_ref().is_some_and(|failure| match failure {
        Failure { name: None, number } => *number == state.report.calls.values().sum::<u64>(),
        Failure { name: Some(chosen), number } => chosen == name && *number == of_name,
    });
    if fails {
        state.report.failed_call = Some(name.into());
    }
    let known = state.report.violations.len();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(state, fails)));
    let outcome = outcome.unwrap_or_else(|_| state.violation(INJECTED, "the simulator panicked"));
    for violation in &mut state.report.violations[known..] {
        *violation = format!("{name}: {violation}");
        eprintln!("simgpu: {violation}");
    }
    outcome.err().unwrap_or(0)
}

impl State {
    fn new() -> Self {
        let settings = Settings::read();
        report::write_at_exit();
        Self {
            initialized: false,
            devices: vec![Device::default(); settings.devices],
            memory: Memory::new(),
            pinned: BTreeMap::new(),
            host_allocations: HashMap::new(),
            streams: (0..settings.devices).map(Stream::legacy).collect(),
            events: Table::new(),
            modules: Table::new(),
            functions: Table::new(),
            blas_handles: Table::new(),
            graphs: Table::new(),
            ready_graphs: Table::new(),
            interpreter: None,
            report: Report { peak_bytes: vec![0; settings.devices], ..Report::default() },
            last_handle: 0x10_0000,
            settings,
        }
    }

    fn injected(&self) -> Outcome {
        Err(self.settings.fault.unwrap_or(INJECTED))
    }

    /// Records a misuse, as opposed to an error that a correct program can meet.
    pub fn violation<T>(&mut self, code: Code, what: impl Into<String>) -> Outcome<T> {
        self.report.violations.push(what.into());
        Err(code)
    }

    pub fn require(&mut self, holds: bool, code: Code, otherwise: &str) -> Outcome {
        if holds { Ok(()) } else { self.violation(code, otherwise) }
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }

    pub fn device(&mut self, ordinal: i32) -> Outcome<usize> {
        if !self.initialized {
            return Err(NOT_INITIALIZED);
        }
        usize::try_from(ordinal).ok().filter(|&it| it < self.devices.len()).ok_or(INVALID_DEVICE)
    }

    /// The device whose context is current on this thread, if that context is still usable.
    pub fn current(&mut self) -> Outcome<usize> {
        match CONTEXTS.try_with(|contexts| contexts.borrow().last().copied()).ok().flatten() {
            Some(device) if self.devices[device].users > 0 => {
                self.devices[device].poison.map_or(Ok(device), Err)
            }
            _ => self.violation(INVALID_CONTEXT, "no context is current on this thread"),
        }
    }

    /// What a handle names, which must be live and of the current context.
    pub fn own<T>(
        &mut self,
        table: impl Fn(&mut Self) -> &mut Table<T>,
        handle: Handle,
    ) -> Outcome<&mut T> {
        let current = self.current()?;
        match table(self).get(&handle).map(|owned| owned.device) {
            None => self.violation(INVALID_HANDLE, "the handle is not live"),
            Some(device) if device != current => {
                self.violation(INVALID_HANDLE, "the handle is of another device's context")
            }
            Some(_) => Ok(&mut table(self).get_mut(&handle).ok_or(INVALID_HANDLE)?.value),
        }
    }

    /// Takes bytes from a device's capacity.
    pub fn charge(&mut self, device: usize, bytes: usize) -> Outcome {
        let used = self.devices[device].used_bytes.saturating_add(bytes);
        if used > self.settings.memory {
            return Err(OUT_OF_MEMORY);
        }
        self.devices[device].used_bytes = used;
        self.report.peak_bytes[device] = self.report.peak_bytes[device].max(used);
        Ok(())
    }
}
