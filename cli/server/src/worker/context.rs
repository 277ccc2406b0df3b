//! What a model's thread is given, and what it needs while it answers requests of any kind.

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use aotload::{Device, ErrorKind, Model, WorkingMemory};
use axum::http::StatusCode;

use super::cores::{Cores, Turn};
use crate::error::ApiError;
use crate::kind::Kind;
use crate::loader::{Limits, Loader};
use crate::lock;
use crate::metrics::ModelMetrics;
use crate::signature::Signature;

pub struct Assignment {
    /// What clients know the model by.
    pub name: String,
    pub path: PathBuf,
    pub kind: Kind,
    /// Set if it is called on tensors.
    pub signature: Option<Arc<Signature>>,
    /// How many copies of it answer side by side. The threads and the limits are each one's.
    pub instances: usize,
    pub threads: usize,
    pub is_stateful: bool,
    pub queue_size: usize,
    pub limits: Limits,
    pub loader: Loader,
    /// `None` for a model on a GPU.
    pub cores: Option<Arc<Cores>>,
    pub metrics: ModelMetrics,
}

/// Whoever has started a worker.
pub trait Supervisor: Sync {
    /// The model cannot be trusted to run again. The next request should load it afresh.
    fn retire(&self);
    /// The model holds a state, and must stay loaded.
    fn note_state(&self);
    /// No model can run on the GPU any more. It gives the first reason that it has heard.
    fn note_poisoned_gpu(&self, reason: String) -> &str;
    /// The working memory to ask for after a call that ran out at `needed` bytes, if there is more.
    fn more_working(&self, needed: u64) -> Option<u64>;
}

/// Keeps the model loaded for a request.
pub struct Hold {
    /// When the request first asked for the model.
    pub since: Instant,
    pub _lease: Box<dyn Send>,
}

#[derive(Clone)]
pub enum Setback {
    /// The call can be repeated, with a lease for so much working memory.
    Retry {
        working_bytes: u64,
    },
    Failed(ApiError),
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

pub fn without_panic<T>(work: impl FnOnce() -> T) -> Result<T, ApiError> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| ApiError::panicked())
}

pub struct WorkerContext<'a> {
    pub assignment: &'a Assignment,
    pub supervisor: &'a dyn Supervisor,
    working: Arc<Mutex<WorkingMemory>>,
    turn: Option<Turn<'a>>,
}

impl<'a> WorkerContext<'a> {
    pub fn new(
        assignment: &'a Assignment,
        supervisor: &'a dyn Supervisor,
        working: Arc<Mutex<WorkingMemory>>,
    ) -> Self {
        Self { assignment, supervisor, working, turn: None }
    }

    /// Waits for the cores, if the model needs them, and keeps them until they are released. After
    /// a panic the model's state is unknown, so it is retired.
    pub fn compute<T>(&mut self, work: impl FnOnce() -> T) -> Result<T, ApiError> {
        self.turn = self
            .assignment
            .cores
            .as_ref()
            .map(|cores| cores.turn(self.turn.take(), self.assignment.threads));
        without_panic(work).inspect_err(|_| self.supervisor.retire())
    }

    pub fn release_cores(&mut self) {
        self.turn = None;
    }

    pub fn note_memory(&self, model: &Model) {
        *lock(&self.working) = model.working_memory();
    }

    pub fn count_request(&self, hold: &Hold) {
        self.assignment.metrics.request_seconds.observe(hold.since.elapsed().as_secs_f64());
    }

    pub fn setback(&self, error: &aotload::Error, model: &Model, may_reload: bool) -> Setback {
        let message = format!("{} {}", self.assignment.name, error.kind());
        let refusal =
            |text| Setback::Failed(ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", text));
        match *error.kind() {
            ErrorKind::InvalidInput(_) => refusal(message),
            // Once types and shapes are right, what fails on the CPU is a check of values, such as indices.
            ErrorKind::Execution(_) if model.report().device == Device::Cpu => refusal(message),
            ErrorKind::FileChanged => {
                self.supervisor.retire();
                Setback::Retry { working_bytes: 0 }
            }
            ErrorKind::OutOfMemory { asked_bytes, held_bytes, .. } => {
                match self
                    .supervisor
                    .more_working(held_bytes.saturating_add(asked_bytes))
                    .filter(|_| may_reload)
                {
                    Some(working_bytes) => Setback::Retry { working_bytes },
                    None => Setback::Failed(self.failure(Some(error.kind()), message)),
                }
            }
            _ => Setback::Failed(self.failure(Some(error.kind()), message)),
        }
    }

    /// For a call that has failed through no fault of its client.
    pub fn failure(&self, kind: Option<&ErrorKind>, message: String) -> ApiError {
        log::error!("{message}");
        match kind {
            Some(ErrorKind::OutOfMemory { .. }) => ApiError::unavailable("out_of_memory", message),
            Some(ErrorKind::GpuPoisoned(_)) => {
                ApiError::unavailable("model_failed", self.supervisor.note_poisoned_gpu(message))
            }
            Some(ErrorKind::FileChanged) => {
                self.supervisor.retire();
                ApiError::unavailable("model_failed", message)
            }
            _ => ApiError::internal(message),
        }
    }
}
