//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aotload::MemoryUse;
use aotload_engine::{Completion, StopReason};

use crate::models::{Occupancy, Reason};
use crate::worker::Loaded;
use crate::{Server, lock};

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const REASONS: [(&str, Reason); 4] = [
    ("memory", Reason::Memory),
    ("idle", Reason::Idle),
    ("replaced", Reason::Replaced),
    ("asked", Reason::Asked),
];

pub struct Metrics {
    /// By HTTP status.
    responses: Mutex<BTreeMap<u16, u64>>,
    models: Vec<Mutex<Counts>>,
}

#[derive(Clone, Default)]
struct Counts {
    abandoned: u64,
    /// Read, reused and generated.
    tokens: [usize; 3],
    /// Of prefill and of decoding.
    seconds: [f64; 2],
    hits: u64,
    misses: u64,
    failed_loads: u64,
    unloads: BTreeMap<Reason, u64>,
    loads: Histogram,
    first_tokens: Histogram,
    requests: Histogram,
}

#[derive(Clone, Default)]
struct Histogram {
    /// How many were within each bound.
    within: [u64; BOUNDS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn add(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        self.within
            .iter_mut()
            .zip(BOUNDS)
            .for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        (self.count, self.sum) = (self.count + 1, self.sum + seconds);
    }
}

impl Metrics {
    pub fn new(model_count: usize) -> Self {
        Self {
            responses: Mutex::default(),
            models: (0..model_count).map(|_| Mutex::default()).collect(),
        }
    }

    pub fn count_response(&self, status: u16) {
        *lock(&self.responses).entry(status).or_default() += 1;
    }

    pub fn count_lease(&self, model: usize, was_loaded: bool) {
        let counts = &mut *lock(&self.models[model]);
        *if was_loaded { &mut counts.hits } else { &mut counts.misses } += 1;
    }

    /// `None` is a failure.
    pub fn count_load(&self, model: usize, duration: Option<Duration>) {
        let mut counts = lock(&self.models[model]);
        match duration {
            Some(duration) => counts.loads.add(duration),
            None => counts.failed_loads += 1,
        }
    }

    pub fn count_unload(&self, model: usize, reason: Reason) {
        *lock(&self.models[model]).unloads.entry(reason).or_default() += 1;
    }

    pub fn count_first_token(&self, model: usize, waited: Duration) {
        lock(&self.models[model]).first_tokens.add(waited);
    }

    pub fn count_request(&self, model: usize, duration: Duration) {
        lock(&self.models[model]).requests.add(duration);
    }

    pub fn count_completion(&self, model: usize, generated: &Completion) {
        let mut counts = lock(&self.models[model]);
        counts.abandoned += u64::from(generated.stop_reason == StopReason::Cancelled);
        counts.tokens[0] += generated.prompt_len - generated.reused_len;
        counts.tokens[1] += generated.reused_len;
        counts.tokens[2] += generated.tokens.len();
        counts.seconds[0] += generated.prefill.as_secs_f64();
        counts.seconds[1] += generated.decode.as_secs_f64();
    }
}

pub async fn render(server: &Server) -> String {
    let is_healthy = server.models.check_health().await.is_ok();
    let counts = Vec::from_iter(server.models.metrics.models.iter().map(|it| lock(it).clone()));
    let (occupancy, mut page) = (server.models.occupancy(), Page::default());
    page.single("healthy", "Whether a model can run", u8::from(is_healthy));
    requests(&mut page, server, &counts, &occupancy);
    memory(&mut page, server, &occupancy);
    each_model(&mut page, server, &counts, &occupancy);
    page.0
}

const TOKEN_KINDS: [&str; 3] = ["prompt", "cached", "generated"];

fn requests(page: &mut Page, server: &Server, counts: &[Counts], occupancy: &Occupancy) {
    let queues = occupancy.loaded.iter().map(|it| it.counts());
    let (running, waiting) =
        queues.fold((0, occupancy.waiting), |all, one| (all.0 + one.0, all.1 + one.1));
    page.labelled(
        "requests",
        "Requests for the models",
        "state",
        [("running", running), ("waiting", waiting)],
    );
    page.labelled(
        "responses_total",
        "HTTP responses",
        "status",
        &*lock(&server.models.metrics.responses),
    );
    let abandoned: u64 = counts.iter().map(|it| it.abandoned).sum();
    page.single("abandoned_total", "Answers that stopped because the client left", abandoned);
    let tokens = (0..).map(|kind| counts.iter().map(|it| it.tokens[kind]).sum::<usize>());
    page.labelled("tokens_total", "Tokens", "kind", TOKEN_KINDS.into_iter().zip(tokens));
    let seconds = (0..).map(|phase| counts.iter().map(|it| it.seconds[phase]).sum::<f64>());
    page.labelled(
        "seconds_total",
        "The language models' time",
        "phase",
        ["prefill", "decode"].into_iter().zip(seconds),
    );
}

/// With the KV cache: mapped, on the GPU, and offloaded from there.
fn weight_bytes(Loaded { report, kv_bytes, .. }: &Loaded) -> [u64; 3] {
    match &report.gpu {
        Some(gpu) => [0, gpu.resident_bytes + kv_bytes, gpu.offloaded_bytes],
        None => [report.weight_bytes + kv_bytes, 0, 0],
    }
}

fn memory(page: &mut Page, server: &Server, Occupancy { loaded, allotted, .. }: &Occupancy) {
    let total = |bytes: &dyn Fn(&Loaded) -> u64| loaded.iter().map(|it| bytes(it)).sum::<u64>();
    let weights = (0..).map(|place| total(&|it| weight_bytes(it)[place]));
    page.labelled(
        "weight_bytes",
        "Weights and the KV cache",
        "place",
        ["mapped", "device", "offloaded"].into_iter().zip(weights),
    );
    let working = [
        ("held", total(&|it| lock(&it.working).held_bytes)),
        ("peak", total(&|it| lock(&it.working).peak_bytes)),
    ];
    page.labelled("working_bytes", "The tensors of the models' calls", "kind", working);
    let process = MemoryUse::now();
    page.single(
        "device_bytes",
        "All that is allocated on the GPU, by our ledger",
        process.device_bytes,
    );
    let host = [
        ("resident", process.host_bytes),
        ("resident_peak", process.peak_host_bytes),
        ("private", process.host_private_bytes),
    ];
    page.labelled("host_bytes", "The process's memory", "kind", host);
    let (capacity, bodies) = (server.models.budget.capacity, &server.request_memory);
    let places = || ["host", "bodies", "device"].into_iter();
    let budgets =
        [Some(capacity.host), Some(bodies.capacity), server.models.settings.device_memory];
    page.labelled(
        "budget_bytes",
        "What there is to allot",
        "place",
        places().zip(budgets.into_iter().flatten()),
    );
    let allotted = [allotted.host, bodies.taken.load(Relaxed), allotted.device];
    page.labelled(
        "allotted_bytes",
        "What models and requests have of it",
        "place",
        places().zip(allotted),
    );
}

fn each_model(page: &mut Page, server: &Server, counts: &[Counts], occupancy: &Occupancy) {
    let escaped = |name: &str| name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let labels = Vec::from_iter(
        server.models.entries.iter().map(|it| format!("model=\"{}\"", escaped(it.name()))),
    );
    let all = || labels.iter().zip(counts);

    page.heading("model_loaded", "How many copies of the model are loaded");
    for (model, label) in labels.iter().enumerate() {
        page.sample(
            "model_loaded",
            label,
            occupancy.loaded.iter().filter(|it| it.need.model == model).count(),
        );
    }
    let mut family = |name, help, key: &str, numbers: &dyn Fn(&Counts) -> Vec<(&str, u64)>| {
        page.heading(name, help);
        for (label, counts) in all() {
            for (value, number) in numbers(counts) {
                page.sample(name, &format!("{label},{key}=\"{value}\""), number);
            }
        }
    };
    family("model_loads_total", "Loads", "outcome", &|it| {
        vec![("loaded", it.loads.count), ("failed", it.failed_loads)]
    });
    family("model_evictions_total", "Unloads", "reason", &|it| {
        REASONS.map(|(name, reason)| (name, it.unloads.get(&reason).copied().unwrap_or(0))).into()
    });
    family(
        "model_cache_total",
        "Requests, by whether they found the model loaded",
        "result",
        &|it| vec![("hit", it.hits), ("miss", it.misses)],
    );
    family("model_tokens_total", "Tokens", "kind", &|it| {
        TOKEN_KINDS.into_iter().zip(it.tokens.map(|count| count as u64)).collect()
    });
    page.histograms(
        "model_load_seconds",
        "How long a load took",
        all().map(|(label, it)| (label, &it.loads)),
    );
    let first_tokens = all().map(|(label, it)| (label, &it.first_tokens));
    page.histograms("model_first_token_seconds", "From a request to its first token", first_tokens);
    let requests = all().map(|(label, it)| (label, &it.requests));
    page.histograms("model_request_seconds", "From a request to the end of its answer", requests);
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn heading(&mut self, name: &str, help: &str) {
        let kind = match name.rsplit('_').next() {
            Some("total") => "counter",
            Some("seconds") => "histogram",
            _ => "gauge",
        };
        let _ = write!(self.0, "# HELP aotload_{name} {help}.\n# TYPE aotload_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, number: impl Display) {
        let _ = writeln!(self.0, "aotload_{name}{{{labels}}} {number}");
    }

    fn single(&mut self, name: &str, help: &str, number: impl Display) {
        self.heading(name, help);
        let _ = writeln!(self.0, "aotload_{name} {number}");
    }

    /// `numbers` has one for each value of the label.
    fn labelled(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        numbers: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.heading(name, help);
        for (value, number) in numbers {
            self.sample(name, &format!("{label}=\"{value}\""), number);
        }
    }

    fn histograms<'a>(
        &mut self,
        name: &str,
        help: &str,
        all: impl Iterator<Item = (&'a String, &'a Histogram)>,
    ) {
        self.heading(name, help);
        for (label, Histogram { within, count, sum }) in all {
            let bounds = BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
            for (bound, count) in bounds.zip(within.iter().chain([count])) {
                self.sample(&format!("{name}_bucket"), &format!("{label},le=\"{bound}\""), count);
            }
            self.sample(&format!("{name}_sum"), label, sum);
            self.sample(&format!("{name}_count"), label, count);
        }
    }
}
