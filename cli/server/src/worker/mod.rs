//! Each loaded model has a thread, which loads it, answers the requests of its queue, and drops it.

mod cores;
pub mod language;
mod queue;
pub mod tensors;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use aotload::{ErrorKind, InitialBuffers, LoadReport, Model, WorkingMemory};
use aotload_engine::{Encoder, Engine};
pub use cores::Cores;
use cores::Turn;
pub use queue::Queue;

use crate::error::ApiError;
use crate::lock;
use crate::models::{Failure, Load, Need, Revision};

/// What the other threads see of a loaded model.
pub struct Loaded {
    pub need: Need,
    pub revision: Arc<Revision>,
    pub report: LoadReport,
    /// The size of the KV cache, if that is the engine's.
    pub kv_bytes: u64,
    /// As of the end of its last request.
    pub working: Arc<Mutex<WorkingMemory>>,
    pub interface: Interface,
}

pub enum Interface {
    Language { encoder: Encoder, queue: Arc<Queue<language::Job>> },
    Tensors { signature: Arc<tensors::Signature>, queue: Arc<Queue<tensors::Call>> },
}

impl Loaded {
    /// Ends its thread. All else is dropped first, so that the thread can give that memory back too.
    pub fn close(this: Arc<Self>) {
        let close: Box<dyn FnOnce()> = match &this.interface {
            Interface::Language { queue, .. } => Box::new(closer(queue)),
            Interface::Tensors { queue, .. } => Box::new(closer(queue)),
        };
        drop(this);
        close();
    }

    /// How many requests are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        match &self.interface {
            Interface::Language { queue, .. } => queue.counts(),
            Interface::Tensors { queue, .. } => queue.counts(),
        }
    }
}

fn closer<Job: queue::Abandon>(queue: &Arc<Queue<Job>>) -> impl FnOnce() + use<Job> {
    let queue = Arc::clone(queue);
    move || queue.close()
}

pub fn spawn(load: Load) {
    let (builder, own) = (thread::Builder::new().name("aotload-model".into()), load.clone());
    let spawned = builder.stack_size(8 << 20).spawn(move || {
        let outcome = load_and_serve(&own);
        own.models.loader.release_memory();
        outcome.map_or_else(|failure| own.failed(failure), |()| own.unloaded());
    });
    if let Err(error) = spawned {
        load.failed(Some(Failure::new(format!("the model's thread cannot be started: {error}"))));
    }
}

enum Runner {
    Engine(Box<Engine>),
    Model(Box<Model>, InitialBuffers),
}

/// An error of `None` means that the file has changed, so that its allotment may be wrong.
fn load_and_serve(load: &Load) -> Result<(), Option<Failure>> {
    let started = Instant::now();
    let unchanged = || if load.is_stale() { Err(None) } else { Ok(()) };
    let outcome = unchanged().map(|()| without_panic(|| load_runner(load)))?;
    unchanged()?;
    let runner = outcome.unwrap_or_else(|_| Err(Failure::new("an internal check failed")))?;
    let queue_size = load.models.settings.queue_size;
    let announce = |model: &Model, kv_bytes, interface| {
        let working = Arc::new(Mutex::new(model.working_memory()));
        let (need, revision, report) =
            (load.need, Arc::clone(&load.revision), model.report().clone());
        let shift = Shift { load, working: Arc::clone(&working), turn: None };
        load.loaded(
            Loaded { need, revision, report, kv_bytes, working, interface },
            started.elapsed(),
        );
        shift
    };
    match runner {
        Runner::Engine(engine) => {
            let queue = Arc::new(Queue::new(queue_size, engine.parallel()));
            let interface =
                Interface::Language { encoder: engine.encoder(), queue: Arc::clone(&queue) };
            let shift = announce(engine.model(), engine.kv_bytes(), interface);
            language::answer_all(*engine, &queue, shift);
        }
        Runner::Model(model, buffers) => {
            let (queue, signature) =
                (Arc::new(Queue::new(queue_size, 1)), tensors::Signature::of(&model).into());
            let shift =
                announce(&model, 0, Interface::Tensors { signature, queue: Arc::clone(&queue) });
            tensors::answer_all(*model, &buffers, &queue, shift);
        }
    }
    Ok(())
}

fn load_runner(Load { models, revision, limits, .. }: &Load) -> Result<Runner, Failure> {
    let is_language = revision.profile()?.context.is_some();
    let path = &revision.snapshot().ok_or_else(|| Failure::new("the model has no file"))?.path;
    Ok(match is_language {
        true => Runner::Engine(models.loader.load_engine(path, limits)?.into()),
        false => {
            let model = models.loader.load_model(path, limits)?;
            let buffers = model.initial_buffers().map_err(|error| Failure::from(&error))?;
            Runner::Model(model.into(), buffers)
        }
    })
}

fn without_panic<T>(work: impl FnOnce() -> T) -> Result<T, ApiError> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| ApiError::panicked())
}

/// What a model's thread needs while it answers requests, of either kind.
pub struct Shift<'a> {
    load: &'a Load,
    working: Arc<Mutex<WorkingMemory>>,
    turn: Option<Turn<'a>>,
}

impl Shift<'_> {
    /// Waits for the cores, if the model needs them. They are kept until [`Shift::rest`]. After a
    /// panic the model's state is unknown, so it is retired.
    fn compute<T>(&mut self, work: impl FnOnce() -> T) -> Result<T, ApiError> {
        if self.load.revision.profile().is_ok_and(|it| !it.is_on_gpu) {
            self.turn = Some(self.load.models.cores.turn(self.turn.take()));
        }
        without_panic(work).inspect_err(|_| self.load.retire())
    }

    fn rest(&mut self) {
        self.turn = None;
    }

    fn note_memory(&self, model: &Model) {
        *lock(&self.working) = model.working_memory();
    }

    /// For a call that has failed through no fault of its client.
    fn failure(&self, kind: Option<&ErrorKind>, message: String) -> ApiError {
        log::error!("{message}");
        match kind {
            Some(ErrorKind::OutOfMemory { .. }) => ApiError::unavailable("out_of_memory", message),
            Some(ErrorKind::GpuPoisoned(_)) => ApiError::unavailable(
                "model_failed",
                self.load.models.gpu_failure.get_or_init(|| message),
            ),
            Some(ErrorKind::FileChanged) => {
                self.load.retire();
                ApiError::unavailable("model_failed", message)
            }
            _ => ApiError::internal(message),
        }
    }
}
