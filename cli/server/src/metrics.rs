//! What the server counts. `gauges.rs` adds what it holds at the moment.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aotload_engine::{Completion, StopReason};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use crate::stats::Stats;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const TOKEN_KINDS: [&str; 3] = ["prompt", "cached", "generated"];

pub type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    pub registry: Registry,
    responses: Family<Labels, Counter>,
    pub models: Vec<ModelMetrics>,
}

/// A clone counts on the same numbers.
#[derive(Clone)]
pub struct ModelMetrics {
    /// Of requests, by whether they found it loaded: hits and misses.
    pub leases: [Counter; 2],
    /// Those that worked, and those that failed.
    pub loads: [Counter; 2],
    /// For memory, for idleness, as its file was replaced, and as a client asked.
    pub unloads: [Counter; 4],
    pub load_seconds: Histogram,
    pub first_token_seconds: Histogram,
    pub request_seconds: Histogram,
    pub stats: Arc<Mutex<Stats>>,
    tokens: [Counter; 3],
    /// Those that were accepted, and the others.
    drafted: [Counter; 2],
    // These are shared by all models.
    all_tokens: [Counter; 3],
    phase_seconds: [Counter<f64, AtomicU64>; 2],
    abandoned: Counter,
}

pub fn registered<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// One series for each value of a label, which is shown from the start.
fn series<M: Clone, const N: usize>(
    family: &Family<Labels, M>,
    others: &[(&'static str, String)],
    label: &'static str,
    values: [&str; N],
) -> [M; N] {
    values.map(|value| family.get_or_create_owned(&[others, &[(label, value.into())]].concat()))
}

impl Metrics {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let mut registry = Registry::with_prefix("aotload");
        let [responses, all_tokens, tokens, drafted, loads, unloads, leases] = [
            ("responses", "HTTP responses"),
            ("tokens", "Tokens"),
            ("model_tokens", "Tokens"),
            ("model_drafted_tokens", "Tokens that speculation guessed"),
            ("model_loads", "Loads"),
            ("model_evictions", "Unloads"),
            ("model_cache", "Requests, by whether they found the model loaded"),
        ]
        .map(|(name, help)| registered(&mut registry, name, help, Family::default()));
        let histograms = [
            ("model_load_seconds", "How long a load took"),
            ("model_first_token_seconds", "From a request to its first token"),
            ("model_request_seconds", "From a request to the end of its answer"),
        ]
        .map(|(name, help)| {
            let family = Family::<Labels, _>::new_with_constructor(|| Histogram::new(BOUNDS));
            registered(&mut registry, name, help, family)
        });
        let phases =
            registered(&mut registry, "seconds", "The language models' time", Family::default());
        let help = "Answers that stopped because the client left";
        let abandoned = registered(&mut registry, "abandoned", help, Counter::default());
        let of_model = |name: &str| {
            let model = vec![("model", name.into())];
            let [load_seconds, first_token_seconds, request_seconds] =
                histograms.each_ref().map(|it| it.get_or_create_owned(&model));
            ModelMetrics {
                leases: series(&leases, &model, "result", ["hit", "miss"]),
                loads: series(&loads, &model, "outcome", ["loaded", "failed"]),
                unloads: series(
                    &unloads,
                    &model,
                    "reason",
                    ["memory", "idle", "replaced", "asked"],
                ),
                load_seconds,
                first_token_seconds,
                request_seconds,
                stats: Arc::default(),
                tokens: series(&tokens, &model, "kind", TOKEN_KINDS),
                drafted: series(&drafted, &model, "outcome", ["accepted", "rejected"]),
                all_tokens: series(&all_tokens, &[], "kind", TOKEN_KINDS),
                phase_seconds: series(&phases, &[], "phase", ["prefill", "decode"]),
                abandoned: abandoned.clone(),
            }
        };
        Self { models: names.map(of_model).collect(), registry, responses }
    }

    pub fn count_response(&self, status: u16) {
        self.responses.get_or_create(&vec![("status", status.to_string())]).inc();
    }
}

impl ModelMetrics {
    pub fn count_prompt_tokens(&self, count: usize) {
        self.tokens[0].inc_by(count as u64);
        self.all_tokens[0].inc_by(count as u64);
    }

    pub fn count_completion(&self, completion: &Completion) {
        let Completion { prompt_len, reused_len, tokens, prefill, decode, .. } = completion;
        self.abandoned.inc_by((completion.stop_reason == StopReason::Cancelled).into());
        self.drafted[0].inc_by(completion.accepted_len as u64);
        self.drafted[1].inc_by((completion.drafted_len - completion.accepted_len) as u64);
        for (kind, count) in
            [prompt_len - reused_len, *reused_len, tokens.len()].into_iter().enumerate()
        {
            self.tokens[kind].inc_by(count as u64);
            self.all_tokens[kind].inc_by(count as u64);
        }
        for (counter, seconds) in
            self.phase_seconds.iter().zip([prefill, decode].map(Duration::as_secs_f64))
        {
            counter.inc_by(seconds);
        }
    }
}
