//! What `run` reports.

use std::fmt;
use std::time::Duration;

use aotload::{MemoryPeaks, Model, Tensor};
use serde::Serialize;
use serde_json::Value;

use super::storage::Reads;
use super::{LoadSection, Peaks, counted};
use crate::tensors::peer::{Comparison, Difference};

#[derive(Serialize)]
pub struct RunReport {
    outputs: Vec<Output>,
    #[serde(flatten)]
    loaded: LoadSection,
    run: Run,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against_torch: Option<Comparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Value>,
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
            against_torch: None,
            profile: None,
        }
    }
}

impl fmt::Display for RunReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { outputs, loaded, run, .. } = self;
        writeln!(out, "{loaded}")?;
        writeln!(out, "run           {:.3} s, {}", run.seconds, counted(outputs.len(), "output"))?;
        run.storage.iter().try_for_each(|it| writeln!(out, "              {it}"))?;
        write!(out, "run peak      {}", run.peaks)?;
        let Some(comparison) = &self.against_torch else { return Ok(()) };
        write!(
            out,
            "\nagainst       {}, with a tolerance of {:e}",
            comparison.version, comparison.tolerance
        )?;
        for (at, (Output { dtype, shape }, difference)) in
            outputs.iter().zip(&comparison.outputs).enumerate()
        {
            let verdict = if comparison.passes(difference) { "passes" } else { "FAILS" };
            write!(out, "\n              output {at}, {dtype} {shape:?}, {verdict}: ")?;
            match difference {
                Difference { largest: Some(0.0), .. } => write!(out, "the same"),
                Difference { largest: Some(largest), relative: Some(relative), .. } => {
                    write!(
                        out,
                        "differs by up to {largest:.1e}, or {relative:.1e} of its largest value"
                    )
                }
                Difference { remark, .. } => {
                    write!(out, "{}", remark.as_deref().unwrap_or_default())
                }
            }?;
        }
        Ok(())
    }
}
