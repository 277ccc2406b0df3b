//! The simulator's own counts, and the calls through which a test steers it.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};

use crate::settings::{self, Failure};
use crate::state::{self, State};

/// What the simulator has seen.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Report {
    /// How many of each kind of thing are still live. Kinds with none are left out.
    pub live: BTreeMap<String, usize>,
    /// What each device holds now, with its context, modules and cuBLAS handles.
    pub used_bytes: Vec<usize>,
    /// The most that each device has held.
    pub peak_bytes: Vec<usize>,
    /// What a context takes by itself.
    pub context_bytes: usize,
    /// The most that `cuMemAlloc` had given out at once, over all devices.
    pub peak_allocated_bytes: usize,
    /// The bytes that were queued from the host to a device.
    pub uploaded_bytes: usize,
    /// What copies between a device's addresses have read from mapped host memory.
    pub fetched_bytes: usize,
    /// cuBLAS's operands that lay there, which it reads over the bus for each tile.
    pub multiplied_on_host_bytes: u64,
    /// The bytes that were queued from a device to the host.
    pub downloaded_bytes: usize,
    /// The operations that wait in streams now.
    pub queued: usize,
    /// The kernels whose turn came.
    pub kernels: u64,
    /// What aotload's own kernels have read beyond a small cache, and cuBLAS's operands, once each.
    pub read_bytes: u64,
    /// The same for their results.
    pub written_bytes: u64,
    /// How often each function was called.
    pub calls: BTreeMap<String, u64>,
    /// The call that was made to fail, once it has been.
    pub failed_call: Option<String>,
    /// Each misuse of the API. A correct program leaves none.
    pub violations: Vec<String>,
}

impl State {
    /// How many of each kind the contexts of `chosen` devices own.
    pub fn live(&self, chosen: impl Fn(usize) -> bool) -> BTreeMap<String, usize> {
        let created = self.streams.values().filter(|stream| !stream.value.is_legacy);
        let kinds: [(_, Vec<usize>); 7] = [
            ("allocations", self.memory.allocations.values().map(|it| it.device).collect()),
            ("pinned ranges", self.pinned.values().map(|it| it.device).collect()),
            ("streams", created.map(|it| it.device).collect()),
            ("events", self.events.values().map(|it| it.device).collect()),
            ("modules", self.modules.values().map(|it| it.device).collect()),
            (
                "graphs",
                self.graphs
                    .values()
                    .chain(self.ready_graphs.values())
                    .map(|it| it.device)
                    .collect(),
            ),
            ("cuBLAS handles", self.blas_handles.values().map(|it| it.device).collect()),
        ];
        let count = |devices: Vec<usize>| devices.into_iter().filter(|&it| chosen(it)).count();
        let counts = kinds.into_iter().map(|(kind, devices)| (kind.into(), count(devices)));
        counts.filter(|(_, count)| *count > 0).collect()
    }
}

/// Writes the report to the file of `--report`.
#[unsafe(no_mangle)]
extern "C" fn simgpu_write_report() {
    let Some(path) = settings::variable("REPORT") else { return };
    let state = state::lock();
    let mut live = state.live(|_| true);
    let contexts = state.devices.iter().map(|device| device.users).sum();
    live.extend((contexts > 0).then(|| ("contexts".into(), contexts)));
    let report = Report {
        live,
        queued: state.streams.values().map(|stream| stream.value.queued()).sum(),
        used_bytes: state.devices.iter().map(|device| device.used_bytes).collect(),
        context_bytes: crate::driver::CONTEXT_BYTES,
        ..state.report.clone()
    };
    if let Err(error) = fs::write(&path, serde_json::to_vec_pretty(&report).unwrap_or_default()) {
        eprintln!("simgpu: cannot write {path}: {error}");
    }
}

/// Makes one call fail, counted from 1 for the next.
#[unsafe(no_mangle)]
extern "C" fn simgpu_fail_call(number: u64) {
    let mut state = state::lock();
    let number = state.report.calls.values().sum::<u64>() + number;
    state.settings.failure = Some(Failure { name: None, number });
    state.report.failed_call = None;
}

pub fn write_at_exit() {
    // SAFETY: it is a function with no arguments, and glibc runs it before unloading us.
    unsafe { libc::atexit(simgpu_write_report) };
}
