//! Each loaded model has a thread, which loads it, answers the requests of its queue, and drops it.

mod backlog;
mod batching;
mod context;
mod cores;
pub mod events;
pub mod language;
mod queue;
pub mod tensors;
pub mod texts;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use aotload::{InitialBuffers, LoadReport, Model, WorkingMemory};
use aotload_engine::{Encoder, Engine};
use aotload_text::EncoderTokenizer;
pub use context::{Assignment, Hold, Setback, Supervisor};
use context::{WorkerContext, without_panic};
pub use cores::Cores;
pub use queue::Queue;

use crate::failure::Failure;
use crate::kind::Kind;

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
    Texts { tokenizer: Arc<EncoderTokenizer>, queue: Arc<Queue<texts::Job>> },
    Tensors { queue: Arc<Queue<tensors::Call>> },
}

impl WorkerHandle {
    /// Calling the result ends its thread.
    pub fn closer(&self) -> Box<dyn FnOnce()> {
        match &self.interface {
            Interface::Language { queue, .. } => Box::new(closer(queue)),
            Interface::Texts { queue, .. } => Box::new(closer(queue)),
            Interface::Tensors { queue, .. } => Box::new(closer(queue)),
        }
    }

    /// How many requests are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        match &self.interface {
            Interface::Language { queue, .. } => queue.counts(),
            Interface::Texts { queue, .. } => queue.counts(),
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

fn model_thread() -> thread::Builder {
    thread::Builder::new().name("aotload-model".into()).stack_size(8 << 20)
}

pub fn spawn(assignment: Assignment, observer: &impl LoadObserver) {
    let own = observer.clone();
    let spawned = model_thread().spawn(move || {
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
    Encoder(Box<(Model, EncoderTokenizer)>),
    /// One for each instance.
    Models(Vec<(Model, InitialBuffers)>),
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
        let handle = WorkerHandle { report, kv_bytes, working: Arc::clone(&working), interface };
        observer.loaded(handle, started.elapsed());
        move || WorkerContext::new(assignment, observer, Arc::clone(&working))
    };
    match runner {
        Runner::Engine(engine) => {
            let queue = Arc::new(Queue::new(queue_size, engine.parallel()));
            let interface =
                Interface::Language { encoder: engine.encoder(), queue: Arc::clone(&queue) };
            let context = announce(engine.model(), engine.kv_bytes(), interface);
            language::answer_all(*engine, &queue, context());
        }
        Runner::Encoder(loaded) => {
            let ((model, tokenizer), queue) =
                (*loaded, Arc::new(Queue::new(queue_size, texts::PARALLEL)));
            let width = model.manifest().encoding().ok_or(None)?.width;
            let interface =
                Interface::Texts { tokenizer: tokenizer.into(), queue: Arc::clone(&queue) };
            let context = announce(&model, 0, interface);
            texts::answer_all(model, width, &queue, context());
        }
        Runner::Models(mut others) => {
            let (signature, first) =
                assignment.signature.as_deref().zip(others.pop()).ok_or(None)?;
            let each = signature.batching.as_ref().map_or(1, |_| signature.max_batch_size);
            let queue = Arc::new(Queue::new(queue_size, each.saturating_mul(assignment.instances)));
            let context = announce(&first.0, 0, Interface::Tensors { queue: Arc::clone(&queue) });
            let answer_all = |model| tensors::answer_all(model, signature, &queue, context());
            thread::scope(|scope| {
                // If the system refuses a thread, the others do its share.
                others
                    .into_iter()
                    .for_each(|it| drop(model_thread().spawn_scoped(scope, || answer_all(it))));
                answer_all(first);
            });
        }
    }
    Ok(())
}

fn load_runner(
    Assignment { loader, path, limits, kind, instances, .. }: &Assignment,
) -> Result<Runner, Failure> {
    let instance = |_| {
        let model = loader.load_model(path, limits)?;
        let buffers = model.initial_buffers()?;
        Ok((model, buffers))
    };
    Ok(match kind {
        Kind::Generate => Runner::Engine(loader.load_engine(path, limits)?.into()),
        Kind::Embed | Kind::Rerank => Runner::Encoder(loader.load_encoder(path, limits)?.into()),
        Kind::Tensors => {
            Runner::Models((0..*instances).map(instance).collect::<Result<_, Failure>>()?)
        }
    })
}
