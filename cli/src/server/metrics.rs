//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aotload::{MemoryMonitor, WorkingMemory};
use aotload_abi::ProcessMemory;

use super::Server;
use crate::generation::{Generated, LanguageModel, StopReason};

pub struct Metrics {
    /// In the file's mapping, on the device, and in pinned host memory.
    weight_bytes: [u64; 3],
    counts: Mutex<Counts>,
}

struct Counts {
    responses: BTreeMap<u16, u64>,
    abandoned: u64,
    /// Read, reused and generated.
    tokens: [usize; 3],
    /// Of prefill and of decoding.
    seconds: [f64; 2],
    working: WorkingMemory,
}

impl Metrics {
    pub fn new(model: &LanguageModel) -> Self {
        let (report, working) = (model.load_report(), model.working_memory());
        let weight_bytes = match &report.gpu {
            Some(gpu) => [0, gpu.resident_bytes, gpu.offloaded_bytes],
            None => [report.weight_bytes, 0, 0],
        };
        let counts = Counts {
            responses: BTreeMap::new(),
            abandoned: 0,
            tokens: [0; 3],
            seconds: [0.0; 2],
            working,
        };
        Self { weight_bytes, counts: counts.into() }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_response(&self, status: u16) {
        *self.counts().responses.entry(status).or_default() += 1;
    }

    pub fn record(&self, model: &LanguageModel, generated: Option<&Generated>) {
        let mut counts = self.counts();
        counts.working = model.working_memory();
        let Some(Generated {
            prompt_len, reused_len, tokens, stop_reason, prefill, decode, ..
        }) = generated
        else {
            return;
        };
        counts.abandoned += u64::from(*stop_reason == StopReason::Cancelled);
        let tokens = [prompt_len - reused_len, *reused_len, tokens.len()];
        counts.tokens.iter_mut().zip(tokens).for_each(|(total, more)| *total += more);
        counts
            .seconds
            .iter_mut()
            .zip([prefill, decode])
            .for_each(|(total, more)| *total += more.as_secs_f64());
    }

    pub(super) fn render(&self, server: &Server) -> String {
        let (process, device) =
            (ProcessMemory::read(None), MemoryMonitor::start().peaks().device_bytes);
        let ((running, waiting), counts) = (server.queue.counts(), self.counts());
        let (working, is_healthy) = (counts.working, server.failure.get().is_none());
        let statuses = Vec::from_iter(counts.responses.keys().map(u16::to_string)).join(" ");
        let host = [process.resident, process.resident_peak, process.private];
        [
            family("healthy", "Whether the model can run", None, [u8::from(is_healthy)]),
            family(
                "requests",
                "Requests for the model",
                Some(("state", "running waiting")),
                [running, waiting],
            ),
            family(
                "responses_total",
                "HTTP responses",
                Some(("status", &statuses)),
                counts.responses.values(),
            ),
            family(
                "abandoned_total",
                "Answers that stopped because the client left",
                None,
                [counts.abandoned],
            ),
            family(
                "tokens_total",
                "Tokens",
                Some(("kind", "prompt cached generated")),
                counts.tokens,
            ),
            family(
                "seconds_total",
                "The model's time",
                Some(("phase", "prefill decode")),
                counts.seconds,
            ),
            family(
                "weight_bytes",
                "Weights and the KV cache",
                Some(("place", "mapped device offloaded")),
                self.weight_bytes,
            ),
            family(
                "working_bytes",
                "The tensors of the model's calls",
                Some(("kind", "held peak")),
                [working.held_bytes, working.peak_bytes],
            ),
            family(
                "device_bytes",
                "All that is allocated on the GPU, by our ledger",
                None,
                [device],
            ),
            family(
                "host_bytes",
                "The process's memory",
                Some(("kind", "resident resident_peak private")),
                host,
            ),
        ]
        .concat()
    }
}

/// `label` is a name and its values, with spaces between them.
fn family(
    name: &str,
    help: &str,
    label: Option<(&str, &str)>,
    numbers: impl IntoIterator<Item = impl std::fmt::Display>,
) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP aotload_{name} {help}.\n# TYPE aotload_{name} {kind}\n");
    for (value, number) in label.map_or("", |it| it.1).split(' ').zip(numbers) {
        let labels = label.map(|(key, _)| format!("{{{key}=\"{value}\"}}"));
        text += &format!("aotload_{name}{} {number}\n", labels.unwrap_or_default());
    }
    text
}
