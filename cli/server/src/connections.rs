//! Accepts connections. `axum::serve` has no limit on their number, or on a silent client's time.

use std::sync::Arc;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::Settings;

/// Accepts until `stop`, and then returns once each connection has finished its request.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    settings: &Settings,
    stop: impl Future,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(settings.read_timeout);
    let places = Arc::new(Semaphore::new(settings.max_connections));
    let open = GracefulShutdown::new();
    let accepting = async {
        while let Ok(place) = Arc::clone(&places).acquire_owned().await {
            // axum's `accept` waits out errors, such as having no descriptor left.
            let (stream, _) = Listener::accept(&mut listener).await;
            // Each token is a small packet of its own.
            let _ = stream.set_nodelay(true);
            let service = TowerToHyperService::new(router.clone());
            let connection = open.watch(http.serve_connection(TokioIo::new(stream), service));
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
