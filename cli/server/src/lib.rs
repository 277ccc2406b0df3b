//! Serves many models from one memory budget: models of text with OpenAI's API, and any other with
//! the Open Inference Protocol. One thread speaks HTTP, and each loaded model has its own. This crate
//! is internal to aotload and promises no stable interface.

#![deny(unsafe_code)]
#![allow(missing_docs, reason = "the settings are those of `aotload serve`")]

mod access;
mod body;
mod claim;
mod connections;
mod error;
mod failure;
mod gauges;
mod kind;
mod kserve;
mod language;
mod loader;
mod metrics;
mod models;
mod openai;
mod routes;
mod signature;
mod stats;
mod triton_config;
mod worker;

use std::net::TcpListener;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use aotload_engine::Sampling;
use claim::RequestMemory;
use error::ApiError;
pub use failure::Failure;
pub use loader::Loader;
use models::{ModelRequest, Models};
pub use models::{ModelSettings, ModelSource};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;
use worker::Interface;

/// A shutdown waits for clients to take their last answers, until none has for so long.
const GRACE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub api_key: Option<String>,
    pub cors_origins: Vec<String>,
    /// The names that a request may give as its `Host`, in lower case. `None` lets it give any.
    pub allowed_hosts: Option<Vec<String>>,
    pub max_connections: usize,
    /// For a request's headers, again for its body, and for a client to take more of a response.
    pub read_timeout: Duration,
    pub body_limit: usize,
    pub tensor_body_limit: usize,
    pub max_new_tokens: usize,
    /// The defaults for a request that gives no sampling settings, or no stop texts.
    pub sampling: Sampling,
    pub stop_texts: Vec<String>,
}

/// What the handlers share.
struct Server {
    settings: Settings,
    models: Arc<Models>,
    request_memory: Arc<RequestMemory>,
    ignored_fields: openai::IgnoredFields,
    started: u64,
}

/// For work that would hold up the other connections, such as tokenizing. A panic is a 500.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::panicked())
}

/// A panic fails one request, and the server goes on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A server that has its models, and is not listening yet.
pub struct Prepared {
    runtime: Runtime,
    server: Arc<Server>,
    /// Such as "stories, native on cpu".
    description: String,
}

impl Prepared {
    /// If there is only one model, it is loaded now, and its failure is the server's.
    pub fn new(
        sources: Vec<ModelSource>,
        loader: Loader,
        settings: Settings,
        model_settings: ModelSettings,
    ) -> Result<Self, Failure> {
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let mut builder = runtime::Builder::new_current_thread();
        let runtime = builder.max_blocking_threads(cpus + 4).enable_all().build();
        let runtime =
            runtime.map_err(|error| Failure::new(format!("the server cannot start: {error}")))?;
        let models = Arc::new(Models::new(sources, loader, model_settings)?);
        let description = match models.entries.len() {
            1 => {
                let lease = runtime.block_on(models.lease(0, ModelRequest::default()));
                let lease = lease.map_err(ApiError::into_failure)?;
                let report = &lease.loaded().worker.report;
                let tokenizer = match &lease.loaded().worker.interface {
                    Interface::Language { encoder, .. } => encoder.tokenizer().ok(),
                    _ => None,
                };
                let with = tokenizer.map(|it| format!(", with the tokenizer {}", it.name()));
                let (name, with) = (lease.name(), with.unwrap_or_default());
                format!("{name}, {} on {}{with}", report.backend, report.device)
            }
            count => {
                for (model, entry) in models.entries.iter().enumerate() {
                    if let Some(failure) = models.known_failure(model, &entry.latest()) {
                        log::warn!("requests for {} will fail: {failure}", entry.name());
                    }
                }
                format!("{count} models")
            }
        };
        let (request_memory, ignored_fields) =
            (RequestMemory::new(models.budget.body_bytes), Default::default());
        let server =
            Arc::new(Server { settings, models, request_memory, ignored_fields, started: now() });
        Ok(Self { runtime, server, description })
    }

    /// Returns after a signal, once every request that was accepted has its answer, or with an
    /// error after a second signal.
    pub fn serve(self, listener: TcpListener) -> io::Result<()> {
        let outcome = self.runtime.block_on(listen(listener, self.server, &self.description));
        self.runtime.shutdown_background();
        outcome
    }
}

async fn listen(listener: TcpListener, server: Arc<Server>, description: &str) -> io::Result<()> {
    let mut signals = Signals::listen()?;
    let (stop, is_stopping) = oneshot::channel::<()>();
    let interrupted = async {
        signals.next().await;
        server.models.close();
        log::info!("finishing the requests that were accepted; another signal ends them");
        drop(stop);
        signals.next().await;
        io::Error::other("interrupted")
    };
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    server.models.is_serving.store(true, Relaxed);
    log::info!("serving {description}, at http://{address}");
    if let Some(timeout) = server.models.settings.idle_timeout {
        tokio::spawn(Arc::clone(&server.models).unload_idle(timeout));
    }
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let router = routes::router(Arc::clone(&server));
    let serving = async {
        let has_written = Arc::new(AtomicBool::new(false));
        let mut connections =
            pin!(connections::serve(listener, router, &server, &has_written, is_stopping));
        let mut unloading = pin!(server.models.closed());
        tokio::select! {
            () = &mut connections => unloading.await,
            () = &mut unloading => {
                has_written.store(false, Relaxed);
                while timeout(GRACE, &mut connections).await.is_err() && has_written.swap(false, Relaxed) {}
            }
        }
    };
    tokio::select! { () = serving => Ok(()), error = interrupted => Err(error) }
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
