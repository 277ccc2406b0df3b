//! Accepts connections. `axum::serve` has no limit on their number, or on a silent client's time.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use futures_util::future::BoxFuture;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep, timeout};

use crate::Server;
use crate::claim::RequestMemory;

/// How long the rest of a refused body is read and thrown away. Closing with unread bytes resets
/// the connection, and the client would never see why.
const LINGER: Duration = Duration::from_secs(2);
/// For a request's headers, and for what is read or written in one go.
const BUFFER_BYTES: usize = 128 << 10;
/// The most that a socket holds and has not sent.
const UNSENT_BYTES: u32 = 64 << 10;

/// Accepts until `stop`, and then returns once each connection has finished its request.
/// `has_written` is set whenever a client takes more of a response.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    Server { settings, request_memory, .. }: &Server,
    has_written: &Arc<AtomicBool>,
    stop: impl Future,
) {
    let (mut http, patience) = (http1::Builder::new(), settings.read_timeout);
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(BUFFER_BYTES);
    let places = Arc::new(Semaphore::new(settings.max_connections));
    let open = GracefulShutdown::new();
    let accepting = async {
        while let Ok(place) = Arc::clone(&places).acquire_owned().await {
            // axum's `accept` waits out errors, such as having no descriptor left.
            let (stream, _) = Listener::accept(&mut listener).await;
            // Each token is a small packet of its own.
            let _ = stream.set_nodelay(true);
            // Otherwise Linux takes megabytes, and then no more until the client has read a third.
            let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
            let (memory, has_written) = (Arc::clone(request_memory), Arc::clone(has_written));
            let service = TowerToHyperService::new(router.clone());
            let client =
                Client { stream, patience, memory, has_written, stall: None, linger: None };
            let connection = open.watch(http.serve_connection(TokioIo::new(client), service));
            tokio::spawn(async move {
                // An error here is the client's, and ends only its connection.
                let _ = connection.await;
                drop(place);
            });
        }
    };
    tokio::select! { () = accepting => {}, _ = stop => {} }
    drop(listener);
    open.shutdown().await;
}

/// A connection that fails if its client takes none of a response for too long.
struct Client {
    stream: TcpStream,
    patience: Duration,
    memory: Arc<RequestMemory>,
    has_written: Arc<AtomicBool>,
    stall: Option<BoxFuture<'static, ()>>,
    linger: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, patience, memory, has_written, stall, .. } = self.get_mut();
        if let written @ Poll::Ready(_) = Pin::new(stream).poll_write_vectored(task, parts) {
            *stall = None;
            has_written.store(true, Relaxed);
            return written;
        }
        let stall = stall.get_or_insert_with(|| {
            let (patience, memory) = (*patience, Arc::clone(memory));
            Box::pin(async move { _ = timeout(patience, memory.eviction()).await })
        });
        ready!(stall.as_mut().poll(task));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// Otherwise hyper would copy each response into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(task))?;
        }
        let (linger, mut room) =
            (linger.get_or_insert_with(|| Box::pin(sleep(LINGER))), [0; 16 << 10]);
        while linger.as_mut().poll(task).is_pending() {
            let mut rest = ReadBuf::new(&mut room);
            ready!(Pin::new(&mut *stream).poll_read(task, &mut rest))?;
            if rest.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
