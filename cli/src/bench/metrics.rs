//! The figures of a benchmark, in the order in which they are shown. Their names are a contract.

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    Bytes,
    BytesPerSecond,
    TokensPerSecond,
    Share,
}

pub struct Metric {
    pub name: &'static str,
    pub label: &'static str,
    pub unit: Unit,
    /// Whether a baseline judges it. The others only explain those.
    pub is_judged: bool,
}

macro_rules! metrics {
    ($($name:ident: $unit:ident, $label:literal, $is_judged:literal;)*) => {
        pub const METRICS: &[Metric] = &[$(Metric {
            name: stringify!($name),
            label: $label,
            unit: Unit::$unit,
            is_judged: $is_judged,
        }),*];
    };
}

metrics! {
    load_seconds: Seconds, "Load", true;
    open_seconds: Seconds, "  open", false;
    check_seconds: Seconds, "  check", false;
    link_seconds: Seconds, "  link", false;
    survey_seconds: Seconds, "  survey", false;
    plan_seconds: Seconds, "  plan", false;
    place_seconds: Seconds, "  place", false;
    stream_bytes_per_second: BytesPerSecond, "Streaming to the GPU", false;
    load_peak_host_bytes: Bytes, "Load peak, resident", true;
    load_peak_host_private_bytes: Bytes, "Load peak, private", true;
    load_page_cache_bytes: Bytes, "File in the page cache, after the load", false;
    load_peak_device_bytes: Bytes, "Load peak, device ledger", true;
    load_device_change_bytes: Bytes, "Fall in free device memory", false;
    offloaded_bytes: Bytes, "Offloaded", false;
    first_call_seconds: Seconds, "First call", true;
    call_seconds: Seconds, "Later calls", true;
    start_to_first_token_seconds: Seconds, "Process start to first token", true;
    first_token_seconds: Seconds, "First token, after the load", true;
    first_token_bytes_per_second: BytesPerSecond, "Weights over load and first token", false;
    prefill_tokens_per_second: TokensPerSecond, "Prefill", true;
    decode_tokens_per_second: TokensPerSecond, "Decode", true;
    decode_guessed_share: Share, "  of which speculation guessed", false;
    decode_read_bytes: Bytes, "Read from storage for each token", false;
    decode_wait_seconds: Seconds, "Waiting for that", false;
    run_peak_host_bytes: Bytes, "Run peak, resident", true;
    run_peak_host_private_bytes: Bytes, "Run peak, private", true;
    run_page_cache_bytes: Bytes, "File in the page cache, after the run", false;
    run_peak_device_bytes: Bytes, "Run peak, device ledger", true;
}

impl Unit {
    /// The name and the size of the unit in which people see it.
    pub fn shown(self) -> (&'static str, f64) {
        match self {
            Self::Seconds => ("ms", 1e-3),
            Self::Bytes => ("MiB", f64::from(1 << 20)),
            Self::BytesPerSecond => ("GB/s", 1e9),
            Self::TokensPerSecond => ("tokens/s", 1.0),
            Self::Share => ("%", 0.01),
        }
    }

    /// The value in that unit, to three digits or to the last whole one.
    pub fn number(self, value: f64) -> String {
        let value = value / self.shown().1;
        let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
        format!("{value:.decimals$}")
    }

    /// By how much `new` is worse than `old`, beyond what any two runs differ by.
    pub fn worsening(self, old: f64, new: f64) -> Option<f64> {
        let (loss, noise) = match self {
            Self::Seconds => (new - old, 1e-3),
            Self::Bytes => (new - old, f64::from(2 << 20)),
            Self::BytesPerSecond | Self::TokensPerSecond | Self::Share => (old - new, 0.0),
        };
        (loss > noise).then_some(loss / old)
    }
}
