//! What `run` reports.

use std::fmt;
use std::time::Duration;

use aotload::{MemoryPeaks, Model, Tensor};
use serde::Serialize;

use super::storage::Reads;
use super::{LoadSection, Peaks, counted};

#[derive(Serialize)]
pub struct RunReport {
    outputs: Vec<Output>,
    #[serde(flatten)]
    loaded: LoadSection,
    run: Run,
}

#[derive(Serialize)]
struct Output {
    dtype: String,
    shape: Vec<usize>,
}

#[derive(Serialize)]
struct Run {
    seconds: f64,
    storage: Option<Reads>,
    peak_working_bytes: u64,
    #[serde(flatten)]
    peaks: Peaks,
}

impl RunReport {
    pub fn new(model: &Model, outputs: &[Tensor], duration: Duration, peaks: MemoryPeaks) -> Self {
        let output =
            |it: &Tensor| Output { dtype: it.dtype().to_string(), shape: it.shape().into() };
        Self {
            outputs: outputs.iter().map(output).collect(),
            loaded: LoadSection(model.report().clone()),
            run: Run {
                seconds: duration.as_secs_f64(),
                storage: model.storage_reads().map(|it| Reads::of(it, 1)),
                peak_working_bytes: model.working_memory().peak_bytes,
                peaks: peaks.into(),
            },
        }
    }
}

impl fmt::Display for RunReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { outputs, loaded, run } = self;
        writeln!(out, "{loaded}")?;
        writeln!(out, "run           {:.3} s, {}", run.seconds, counted(outputs.len(), "output"))?;
        run.storage.iter().try_for_each(|it| writeln!(out, "              {it}"))?;
        write!(out, "run peak      {}", run.peaks)
    }
}
