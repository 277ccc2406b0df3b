//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aotload::{MemoryUse, Model};
use aotload_engine::{Completion, StopReason};

use super::Server;

pub struct Metrics {
    /// By where they lie.
    weight_bytes: [(&'static str, u64); 3],
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// By HTTP status.
    responses: BTreeMap<u16, u64>,
    abandoned: u64,
    read_tokens: usize,
    reused_tokens: usize,
    generated_tokens: usize,
    prefill_seconds: f64,
    decode_seconds: f64,
    working_held_bytes: u64,
    working_peak_bytes: u64,
}

impl Metrics {
    pub fn new(model: &Model) -> Self {
        let report = model.report();
        let (mapped, device, offloaded) = match &report.gpu {
            Some(gpu) => (0, gpu.resident_bytes, gpu.offloaded_bytes),
            None => (report.weight_bytes, 0, 0),
        };
        let weight_bytes = [("mapped", mapped), ("device", device), ("offloaded", offloaded)];
        let metrics = Self { weight_bytes, counts: Mutex::default() };
        metrics.record(model, None);
        metrics
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_response(&self, status: u16) {
        *self.counts().responses.entry(status).or_default() += 1;
    }

    pub fn record(&self, model: &Model, generated: Option<&Completion>) {
        let mut counts = self.counts();
        let working = model.working_memory();
        counts.working_held_bytes = working.held_bytes;
        counts.working_peak_bytes = working.peak_bytes;
        let Some(generated) = generated else { return };
        counts.abandoned += u64::from(generated.stop_reason == StopReason::Cancelled);
        counts.read_tokens += generated.prompt_len - generated.reused_len;
        counts.reused_tokens += generated.reused_len;
        counts.generated_tokens += generated.tokens.len();
        counts.prefill_seconds += generated.prefill.as_secs_f64();
        counts.decode_seconds += generated.decode.as_secs_f64();
    }

    pub(super) fn render(&self, server: &Server) -> String {
        let process = MemoryUse::now();
        let (running, waiting) = server.queue.counts();
        let counts = self.counts();
        let is_healthy = server.check_health().is_ok();
        let requests = [("running", running), ("waiting", waiting)];
        let tokens = [
            ("prompt", counts.read_tokens),
            ("cached", counts.reused_tokens),
            ("generated", counts.generated_tokens),
        ];
        let seconds = [("prefill", counts.prefill_seconds), ("decode", counts.decode_seconds)];
        let working = [("held", counts.working_held_bytes), ("peak", counts.working_peak_bytes)];
        let host = [
            ("resident", process.host_bytes),
            ("resident_peak", process.peak_host_bytes),
            ("private", process.host_private_bytes),
        ];
        [
            single("healthy", "Whether the model can run", u8::from(is_healthy)),
            labelled("requests", "Requests for the model", "state", requests),
            labelled("responses_total", "HTTP responses", "status", &counts.responses),
            single(
                "abandoned_total",
                "Answers that stopped because the client left",
                counts.abandoned,
            ),
            labelled("tokens_total", "Tokens", "kind", tokens),
            labelled("seconds_total", "The model's time", "phase", seconds),
            labelled("weight_bytes", "Weights and the KV cache", "place", self.weight_bytes),
            labelled("working_bytes", "The tensors of the model's calls", "kind", working),
            single(
                "device_bytes",
                "All that is allocated on the GPU, by our ledger",
                process.device_bytes,
            ),
            labelled("host_bytes", "The process's memory", "kind", host),
        ]
        .concat()
    }
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP aotload_{name} {help}.\n# TYPE aotload_{name} {kind}\n")
}

fn single(name: &str, help: &str, number: impl Display) -> String {
    heading(name, help) + &format!("aotload_{name} {number}\n")
}

/// `numbers` has one for each value of the label.
fn labelled(
    name: &str,
    help: &str,
    label: &str,
    numbers: impl IntoIterator<Item = (impl Display, impl Display)>,
) -> String {
    let mut text = heading(name, help);
    for (value, number) in numbers {
        text += &format!("aotload_{name}{{{label}=\"{value}\"}} {number}\n");
    }
    text
}
