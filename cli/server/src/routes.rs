//! The routes, and what every request goes through.

use std::convert::Infallible;
use std::sync::Arc;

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

use super::error::ApiError;
use super::queue::{Event, Job};
use super::request::{self, Endpoint};
use super::response::Answer;
use super::{Server, Settings};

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
    let is_admitted = match &server.settings.api_key {
        Some(key) if request.uri().path() != "/health" => {
            let given = bearer_token(&request).unwrap_or_default();
            key.as_bytes().ct_eq(given.as_bytes()).into()
        }
        _ => true,
    };
    let response = if is_admitted {
        next.run(request).await
    } else {
        let message = "the API key is wrong or missing";
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    };
    server.metrics.count_response(response.status().as_u16());
    response
}

fn bearer_token(request: &Request) -> Option<&str> {
    let authorization = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

fn model(server: &Server) -> Value {
    let Server { model_name, started, context, .. } = server;
    json!({"id": model_name, "object": "model", "created": started, "owned_by": "aotload", "max_model_len": context})
}

async fn named_model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    if name != server.model_name {
        let message = format!("the model is {}", server.model_name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message));
    }
    Ok(Json(model(&server)))
}

async fn body_of(request: Request, settings: &Settings) -> Result<Bytes, ApiError> {
    let reading = tokio::time::timeout(settings.read_timeout, Bytes::from_request(request, &()));
    let Ok(outcome) = reading.await else {
        return Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "timeout",
            "the body took too long",
        ));
    };
    outcome.map_err(|refusal| match refusal.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            let message = format!("the body has over {} bytes", settings.body_limit);
            ApiError::new(status, "body_too_large", message)
        }
        status => ApiError::new(status, "invalid_body", refusal.body_text()),
    })
}

/// When the client leaves, this or its stream is dropped, which closes the channel of events.
async fn complete(
    server: Shared,
    request: Request,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let body = body_of(request, &server.settings).await?;
    let completion = request::parse(endpoint, &body, &server.settings)?;
    server.check_health()?;
    let mut answer = Answer::new(&server, endpoint, &completion);
    let streams = completion.streams;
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
