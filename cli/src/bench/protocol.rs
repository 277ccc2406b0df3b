//! What the benchmark and the process of one sample say to each other.
//!
//! The process gets a job as JSON in its last argument, and prints an event a line. After `loaded`
//! and `finished` it waits for a line on stdin, so that its memory can be read at that very point.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::arguments::checks::CheckArguments;
use crate::arguments::loading::{Loading, Mode};
use crate::tensors::peer::Staged;

/// Values, by the names in `metrics.rs`.
pub type Figures = BTreeMap<String, f64>;

#[derive(Deserialize, Serialize)]
pub struct SampleJob {
    pub mode: Mode,
    pub loading: Loading,
    /// The most that are wanted. The model's context may allow fewer.
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub sequences: usize,
    pub speculates: bool,
    pub memory: Option<u64>,
    /// If calls are to be timed: the file of their inputs, and a folder in which to stage those for torch.
    pub inputs: Option<(PathBuf, PathBuf)>,
    pub checks: CheckArguments,
}

/// What aotload made of the job. torch gets the same.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Workload {
    pub device: String,
    pub gpu_name: Option<String>,
    pub weight_bytes: u64,
    pub prompt: Vec<u32>,
    /// 0 if the artifact is only loaded.
    pub new_tokens: usize,
    pub takes_int64: bool,
    pub inputs: Option<Vec<Staged>>,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The program is up, with its imports, and begins to load.
    Started,
    Loaded {
        version: String,
        figures: Figures,
        /// The name and the seconds of each.
        #[serde(default)]
        steps: Vec<(String, f64)>,
        mode_used: Option<String>,
        workload: Option<Workload>,
    },
    FirstToken,
    Finished {
        figures: Figures,
    },
}
