//! Each loaded model has a thread, which loads it, answers the requests of its queue, and drops it.

mod context;
mod cores;
pub mod events;
pub mod language;
mod queue;
pub mod tensors;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use aotload::{InitialBuffers, LoadReport, Model, WorkingMemory};
use aotload_engine::{Encoder, Engine};
pub use context::{Assignment, Hold, Supervisor};
use context::{WorkerContext, without_panic};
pub use cores::Cores;
pub use queue::Queue;

use crate::failure::Failure;

/// Hears how a load goes. It ends in `failed`, or in `loaded` and then `unloaded`.
pub trait LoadObserver: Supervisor + Clone + Send + 'static {
    /// Whether the model's file has changed, so that its allotment may be wrong.
    fn is_stale(&self) -> bool;
    fn loaded(&self, worker: WorkerHandle, duration: Duration);
    /// `None` if it is stale.
    fn failed(&self, failure: Option<Failure>);
    fn unloaded(&self);
}

/// What the other threads see of a loaded model.
pub struct WorkerHandle {
    pub report: LoadReport,
    /// The size of the KV cache, if that is the engine's.
    pub kv_bytes: u64,
    /// As of the end of its last request.
    pub working: Arc<Mutex<WorkingMemory>>,
    pub interface: Interface,
}

pub enum Interface {
    Language { encoder: Encoder, queue: Arc<Queue<language::Submission>> },
    Tensors { signature: Arc<tensors::Signature>, queue: Arc<Queue<tensors::Call>> },
}

impl WorkerHandle {
    /// Calling the result ends its thread.
    pub fn closer(&self) -> Box<dyn FnOnce()> {
        match &self.interface {
            Interface::Language { queue, .. } => Box::new(closer(queue)),
            Interface::Tensors { queue, .. } => Box::new(closer(queue)),
        }
    }

    /// How many requests are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        match &self.interface {
            Interface::Language { queue, .. } => queue.counts(),
            Interface::Tensors { queue, .. } => queue.counts(),
        }
    }
}

fn closer<Submission: queue::Abandon>(
    queue: &Arc<Queue<Submission>>,
) -> impl FnOnce() + use<Submission> {
    let queue = Arc::clone(queue);
    move || queue.close()
}

pub fn spawn(assignment: Assignment, observer: &impl LoadObserver) {
    let (builder, own) = (thread::Builder::new().name("aotload-model".into()), observer.clone());
    let spawned = builder.stack_size(8 << 20).spawn(move || {
        let outcome = load_and_serve(&assignment, &own);
        (assignment.loader.release_memory)();
        outcome.map_or_else(|failure| own.failed(failure), |()| own.unloaded());
    });
    if let Err(error) = spawned {
        observer
            .failed(Some(Failure::new(format!("the model's thread cannot be started: {error}"))));
    }
}

enum Runner {
    Engine(Box<Engine>),
    Model(Box<Model>, InitialBuffers),
}

fn load_and_serve(
    assignment: &Assignment,
    observer: &impl LoadObserver,
) -> Result<(), Option<Failure>> {
    let started = Instant::now();
    let unchanged = || if observer.is_stale() { Err(None) } else { Ok(()) };
    let outcome = unchanged().map(|()| without_panic(|| load_runner(assignment)))?;
    unchanged()?;
    let runner = outcome.unwrap_or_else(|_| Err(Failure::new("an internal check failed")))?;
    let queue_size = assignment.queue_size;
    let announce = |model: &Model, kv_bytes, interface| {
        let (working, report) =
            (Arc::new(Mutex::new(model.working_memory())), model.report().clone());
        let context = WorkerContext::new(assignment, observer, Arc::clone(&working));
        observer.loaded(WorkerHandle { report, kv_bytes, working, interface }, started.elapsed());
        context
    };
    match runner {
        Runner::Engine(engine) => {
            let queue = Arc::new(Queue::new(queue_size, engine.parallel()));
            let interface =
                Interface::Language { encoder: engine.encoder(), queue: Arc::clone(&queue) };
            let context = announce(engine.model(), engine.kv_bytes(), interface);
            language::answer_all(*engine, &queue, context);
        }
        Runner::Model(model, buffers) => {
            let (queue, signature) =
                (Arc::new(Queue::new(queue_size, 1)), tensors::Signature::of(&model).into());
            let context =
                announce(&model, 0, Interface::Tensors { signature, queue: Arc::clone(&queue) });
            tensors::answer_all(*model, &buffers, &queue, context);
        }
    }
    Ok(())
}

fn load_runner(
    Assignment { loader, path, limits, is_language, .. }: &Assignment,
) -> Result<Runner, Failure> {
    if *is_language {
        return Ok(Runner::Engine(loader.load_engine(path, limits)?.into()));
    }
    let model = loader.load_model(path, limits)?;
    let buffers = model.initial_buffers()?;
    Ok(Runner::Model(model.into(), buffers))
}
