//! An OpenAI-compatible server. One thread speaks HTTP, and another owns the model and answers the
//! requests of a queue in turn.

mod error;
mod metrics;
mod queue;
mod request;
mod response;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use std::{panic, process, thread};

use anyhow::Result;
use axum::serve::ListenerExt;
use metrics::Metrics;
use queue::Queue;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
pub use worker::Worker;

use crate::crash::Interruption;
use crate::failure::tell;
use crate::generation::Sampling;

/// How long a shutdown waits for clients to take their last answers.
const GRACE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub api_key: Option<String>,
    pub queue_size: usize,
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
    started: u64,
    queue: Queue,
    metrics: Metrics,
    /// Why the model can never run again.
    failure: OnceLock<String>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Returns after a signal, once every request that was accepted has its answer.
pub fn serve(listener: TcpListener, settings: Settings, mut worker: Worker) -> Result<()> {
    // A panic then fails one request, and not the process.
    panic::set_hook(Box::new(|panic| {
        tell(format_args!("error: an internal check failed: {panic}"))
    }));
    // tokio passes a signal on to the handler before its own, which would end the process.
    let _interruption = Interruption::await_one();
    let server = Arc::new(Server {
        model_name: worker.model.name(),
        context: worker.model.context(),
        started: now(),
        queue: Queue::new(settings.queue_size),
        metrics: Metrics::new(&worker.model),
        failure: OnceLock::new(),
        settings,
    });
    let report = worker.model.load_report();
    let description = format!("{}, {} on {}", server.model_name, report.backend, report.device);
    let ((idle, is_idle), shared) = (oneshot::channel::<()>(), Arc::clone(&server));
    thread::Builder::new().name("aotload-model".into()).stack_size(8 << 20).spawn(move || {
        worker.answer_all(&shared);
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
) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let ((stop, is_stopping), shared) = (oneshot::channel::<()>(), Arc::clone(&server));
    tokio::spawn(async move {
        let mut next_signal = async || {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        };
        next_signal().await;
        shared.queue.close();
        tell("finishing the requests that were accepted; another signal ends them");
        drop(stop);
        next_signal().await;
        tell("error: interrupted");
        process::exit(1);
    });
    listener.set_nonblocking(true)?;
    tell(format_args!("serving {description}, at http://{}", listener.local_addr()?));
    // Each token is a small packet of its own.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|it| drop(it.set_nodelay(true)));
    let serving = axum::serve(listener, routes::router(server))
        .with_graceful_shutdown(async { drop(is_stopping.await) });
    let overdue = async {
        drop(is_idle.await);
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! { outcome = serving => Ok(outcome?), () = overdue => Ok(()) }
}
