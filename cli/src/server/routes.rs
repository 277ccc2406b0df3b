//! The routes, and what every request goes through.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::mpsc;

use super::Server;
use super::error::ApiError;
use super::queue::{Event, Job};
use super::request::{self, Endpoint};
use super::response::Answer;

const BODY_PATIENCE: Duration = Duration::from_secs(60);

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let models = async |server: Shared| Json(json!({"object": "list", "data": [model(&server)]}));
    let metrics = async |server: Shared| {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.metrics.render(&server))
    };
    let health =
        async |server: Shared| server.check_health().map(|()| Json(json!({"status": "ok"})));
    let refusal = |status, code, text| async move || ApiError::new(status, code, text);
    Router::new()
        .route(
            "/v1/chat/completions",
            post(|server, request| complete(server, request, Endpoint::Chat)),
        )
        .route("/v1/completions", post(|server, request| complete(server, request, Endpoint::Text)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(named_model))
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .fallback(refusal(StatusCode::NOT_FOUND, "unknown_url", "there is no such route"))
        .method_not_allowed_fallback(refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "wrong_method",
            "this route takes another method",
        ))
        .layer(DefaultBodyLimit::max(server.settings.body_limit))
        .layer(middleware::from_fn_with_state(Arc::clone(&server), admit))
        .with_state(server)
}

/// Checks the key, and counts the response.
async fn admit(server: Shared, request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|it| it.to_str().ok()?.split_once(' '));
    let given = given
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |it| it.1.trim());
    let is_right = |key: &String| bool::from(key.as_bytes().ct_eq(given.as_bytes()));
    let response =
        match request.uri().path() == "/health" || server.settings.api_key.iter().all(is_right) {
            true => next.run(request).await,
            false => ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the API key is wrong or missing",
            )
            .into_response(),
        };
    server.metrics.count_response(response.status().as_u16());
    response
}

fn model(server: &Server) -> Value {
    let Server { model_name, started, context, .. } = server;
    json!({"id": model_name, "object": "model", "created": started, "owned_by": "aotload", "max_model_len": context})
}

async fn named_model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    let absent = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "model_not_found",
            format!("the model is {}", server.model_name),
        )
    };
    (name == server.model_name).then(|| Json(model(&server))).ok_or_else(absent)
}

async fn body_of(request: Request, limit: usize) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(BODY_PATIENCE, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            Err(ApiError::new(
                refusal.status(),
                "body_too_large",
                format!("the body has over {limit} bytes"),
            ))
        }
        Ok(Err(refusal)) => {
            Err(ApiError::new(refusal.status(), "invalid_body", refusal.body_text()))
        }
        Err(_) => {
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long"))
        }
    }
}

/// When the client leaves, this or its stream is dropped, which closes the channel of events.
async fn complete(
    server: Shared,
    request: Request,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let settings = &server.settings;
    let completion =
        request::parse(endpoint, &body_of(request, settings.body_limit).await?, settings)?;
    server.check_health()?;
    let (mut answer, streams) = (Answer::new(&server, endpoint, &completion), completion.streams);
    let (events, mut receiver) = mpsc::unbounded_channel();
    server.queue.push(Job { completion, events })?;
    // The status waits for the first event, so that most errors can still have their own.
    let first =
        match receiver.recv().await.ok_or_else(|| ApiError::internal("the model has gone"))? {
            Event::Ended(Err(error)) => return Err(error),
            Event::Ended(Ok(generated)) if !streams => {
                return Ok(Json(answer.whole(&generated)).into_response());
            }
            first => first,
        };
    let events = stream::iter([first]).chain(stream::poll_fn(move |task| receiver.poll_recv(task)));
    let chunks = events.flat_map(move |event| stream::iter(answer.chunks(event)));
    Ok(Sse::new(chunks.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data))))
        .into_response())
}
