//! The results of a benchmark. As JSON they are a stored format, which every later release reads.

use std::collections::BTreeMap;
use std::{fs, thread};

use serde::{Deserialize, Serialize};

use super::{Cache, Sample};
use crate::arguments::loading::Mode;
use crate::terminal::logging::printable;

pub const FORMAT: &str = "aotload-bench";
pub const VERSION: u64 = 1;

#[derive(Deserialize, Serialize)]
pub struct Results {
    format: String,
    version: u64,
    pub machine: Machine,
    pub settings: Settings,
    pub results: Vec<Row>,
}

#[derive(Deserialize, PartialEq, Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cpus: usize,
}

#[derive(Deserialize, Serialize)]
pub struct Settings {
    pub samples: usize,
    /// The loading flags. It is only a record, so that new flags need no new version.
    pub loading: serde_json::Value,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Loader {
    Aotload,
    Torch,
}

/// What one row measures.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Case {
    pub artifact: String,
    pub loader: Loader,
    /// torch has none.
    pub mode: Option<Mode>,
    pub cache: Cache,
    /// How many run side by side. The rates are those of all together.
    #[serde(default = "one")]
    pub sequences: usize,
    /// The budget, if one was given.
    #[serde(default)]
    pub memory: Option<u64>,
}

fn one() -> usize {
    1
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    /// Why a sample failed. The metrics are then those of the samples before it.
    pub error: Option<String>,
    pub loader_version: String,
    pub mode_used: Option<String>,
    pub device: String,
    pub gpu_name: Option<String>,
    pub weight_bytes: u64,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub metrics: BTreeMap<String, Spread>,
}

#[derive(Deserialize, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order in which they were taken.
    pub samples: Vec<f64>,
}

impl Results {
    pub fn new(settings: Settings, results: Vec<Row>) -> Self {
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let name = processors.lines().find_map(|line| line.strip_prefix("model name"));
        let cpu = name.map_or("", |name| name.trim_start_matches(['\t', ' ', ':'])).into();
        let machine = Machine { cpu, cpus: thread::available_parallelism().map_or(1, usize::from) };
        Self { format: FORMAT.into(), version: VERSION, machine, settings, results }
    }
}

impl Loader {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aotload => "aotload",
            Self::Torch => "torch",
        }
    }
}

impl Case {
    /// Such as "aotload, read, cold".
    pub fn how(&self) -> String {
        let mode = self.mode.map(|mode| mode.name() + ", ").unwrap_or_default();
        let several = (self.sequences > 1).then(|| format!(", {} sequences", self.sequences));
        let memory =
            self.memory.map(|it| format!(", in {}", aotload::ByteSize(it))).unwrap_or_default();
        format!(
            "{}, {mode}{}{}{memory}",
            self.loader.name(),
            self.cache.name(),
            several.unwrap_or_default()
        )
    }

    /// Such as "model.so (aotload, read, cold)".
    pub fn title(&self) -> String {
        format!("{} ({})", printable(&self.artifact), self.how())
    }
}

impl Row {
    pub fn new(case: Case, samples: &[Sample], error: Option<String>) -> Self {
        let mut values: BTreeMap<&String, Vec<f64>> = BTreeMap::new();
        for (name, &value) in samples.iter().flat_map(|sample| &sample.figures) {
            values.entry(name).or_default().extend(value.is_finite().then_some(value));
        }
        let spreads =
            values.into_iter().filter_map(|(name, all)| Some((name.clone(), Spread::of(all)?)));
        let nothing = Sample::default();
        let Sample { version, mode_used, workload, .. } = samples.last().unwrap_or(&nothing);
        Self {
            case,
            error,
            loader_version: version.clone(),
            mode_used: mode_used.clone(),
            device: workload.device.clone(),
            gpu_name: workload.gpu_name.clone(),
            weight_bytes: workload.weight_bytes,
            prompt_tokens: workload.prompt.len(),
            new_tokens: workload.new_tokens,
            metrics: spreads.collect(),
        }
    }

    /// With the GPU's name, so that a simulated one shows.
    pub fn device_text(&self) -> String {
        let name = self.gpu_name.as_ref().map(|name| format!(", {name}"));
        self.device.clone() + &name.unwrap_or_default()
    }
}

impl Spread {
    fn of(samples: Vec<f64>) -> Option<Self> {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let (&min, &max) = (sorted.first()?, sorted.last()?);
        let median = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);
        Some(Self { median, min, max, samples })
    }
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn the_median_is_the_middle_or_between_the_two_there() {
        let spread =
            |values: &[f64]| Spread::of(values.into()).map(|it| (it.min, it.median, it.max));
        assert_eq!(spread(&[9.0, 1.0, 2.0]), Some((1.0, 2.0, 9.0)));
        assert_eq!(spread(&[9.0, 1.0, 2.0, 4.0]), Some((1.0, 3.0, 9.0)));
        assert_eq!(spread(&[]), None);
    }
}
