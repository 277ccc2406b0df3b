//! An OpenAI-compatible server. One thread speaks HTTP, and another owns the model and answers the
//! requests of a queue. This crate is internal to aotload and promises no stable interface.

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "the settings are those of `aotload serve`")]

mod body;
mod connections;
mod error;
mod language;
mod metrics;
mod openai;
mod queue;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use aotload_engine::{Encoder, Engine, Sampling};
use error::ApiError;
use language::LanguageLease;
use metrics::Metrics;
use queue::Queue;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use worker::Worker;

/// How long a shutdown waits for clients to take their last answers.
const GRACE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub api_key: Option<String>,
    pub queue_size: usize,
    pub max_connections: usize,
    /// For a request's headers, and again for its body.
    pub read_timeout: Duration,
    pub body_limit: usize,
    pub max_new_tokens: usize,
    /// These two hold where a request is silent.
    pub sampling: Sampling,
    pub stop_texts: Vec<String>,
}

/// What the two threads share.
struct Server {
    settings: Settings,
    model_name: String,
    context: usize,
    encoder: Encoder,
    started: u64,
    queue: Queue,
    metrics: Metrics,
    /// Why the model can never run again.
    failure: OnceLock<String>,
}

impl Server {
    /// The model of that name, once it is loaded. With one model, the name is not checked.
    async fn language_model(
        self: &Arc<Self>,
        _name: Option<&str>,
    ) -> Result<LanguageLease, ApiError> {
        self.check_health().map(|()| LanguageLease(Arc::clone(self)))
    }

    fn check_health(&self) -> Result<(), ApiError> {
        match self.failure.get() {
            Some(reason) => Err(ApiError::unavailable("model_failed", reason)),
            None => Ok(()),
        }
    }
}

/// For work that would hold up the other connections, such as tokenizing. A panic is a 500.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| ApiError::internal("an internal check failed"))
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Returns after a signal, once every request that was accepted has its answer, or with an
/// error after a second signal.
pub fn serve(listener: TcpListener, settings: Settings, engine: Engine) -> io::Result<()> {
    let server = Arc::new(Server {
        model_name: engine.name(),
        context: engine.context(),
        encoder: engine.encoder(),
        started: now(),
        queue: Queue::new(settings.queue_size, engine.parallel()),
        metrics: Metrics::new(engine.model()),
        failure: OnceLock::new(),
        settings,
    });
    let description = engine.description();
    let (idle, is_idle) = oneshot::channel::<()>();
    let shared = Arc::clone(&server);
    thread::Builder::new().name("aotload-model".into()).stack_size(8 << 20).spawn(move || {
        Worker::new(engine, &shared).answer_all();
        drop(idle);
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(listen(listener, server, &description, is_idle))
}

async fn listen(
    listener: TcpListener,
    server: Arc<Server>,
    description: &str,
    is_idle: oneshot::Receiver<()>,
) -> io::Result<()> {
    let mut signals = Signals::listen()?;
    let (stop, is_stopping) = oneshot::channel::<()>();
    let interrupted = async {
        signals.next().await;
        server.queue.close();
        log::info!("finishing the requests that were accepted; another signal ends them");
        drop(stop);
        signals.next().await;
        io::Error::other("interrupted")
    };
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    log::info!("serving {description}, at http://{address}");
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let router = routes::router(Arc::clone(&server));
    let serving = connections::serve(listener, router, &server.settings, is_stopping);
    let overdue = async {
        drop(is_idle.await);
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! { () = serving => Ok(()), () = overdue => Ok(()), error = interrupted => Err(error) }
}

/// Those that ask for a shutdown.
struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! { _ = self.interrupt.recv() => {}, _ = self.terminate.recv() => {} }
    }
}
