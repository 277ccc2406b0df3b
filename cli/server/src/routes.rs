//! The routes, and what every request goes through.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::claim::Claim;
use crate::error::ApiError;
use crate::kind::Kind;
use crate::{Server, access, body, gauges, kserve, openai};

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let metrics = async |server: Shared| {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], gauges::render(&server).await)
    };
    let health = async |server: Shared| {
        server.models.check_health().await.map(|()| Json(json!({"status": "ok"})))
    };
    let unknown = async |method: Method, uri: Uri| {
        let message = format!("there is no route {method} {}", uri.path());
        ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
    };
    let wrong_method = async |method: Method, uri: Uri| {
        let message = format!("{} does not take {method}", uri.path());
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message)
    };
    let cors = access::cors(&server.settings.cors_origins);
    let router = Router::new()
        .merge(openai::routes())
        .merge(kserve::routes())
        .route("/v1/models", get(text_models))
        .route("/v1/models/{*name}", get(named_model))
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(Arc::clone(&server), pass))
        .with_state(server);
    // A browser's preflight has no key, so this comes first.
    cors.into_iter().fold(router, Router::layer)
}

/// Gives an error the shape of its protocol, and counts the response.
async fn pass(server: Shared, request: Request, next: Next) -> Response {
    let is_kserve = request.uri().path().split('/').nth(1) == Some("v2");
    let mut response = admit(&server, request, is_kserve, next).await.into_response();
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_kserve) {
        *response.body_mut() = json!({"error": error.to_string()}).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    server.models.metrics.count_response(response.status().as_u16());
    response
}

/// Checks who asks, and gives the request its claim on memory.
async fn admit(
    server: &Server,
    mut request: Request,
    is_kserve: bool,
    next: Next,
) -> Result<Response, ApiError> {
    let settings = &server.settings;
    access::check(settings, &request)?;
    let limit = if is_kserve { settings.tensor_body_limit } else { settings.body_limit };
    body::check_announced(request.body(), limit)?;
    request.extensions_mut().insert(Claim::new(&server.request_memory));
    Ok(next.run(request).await)
}

/// `None` unless it is a model of text.
async fn listing(server: &Server, model: usize) -> Result<Option<Value>, ApiError> {
    let revision = server.models.revision(model).await?;
    let context = revision.profile().ok().and_then(|it| {
        it.encoding.as_ref().map(|it| it.context).or(server.models.budget.context(it))
    });
    let (name, started) = (server.models.entries[model].name(), server.started);
    Ok(context.map(|context| {
        json!({"id": name, "object": "model", "created": started, "owned_by": "aotload", "max_model_len": context})
    }))
}

async fn text_models(server: Shared) -> Result<Json<Value>, ApiError> {
    let mut listed = Vec::new();
    for model in 0..server.models.entries.len() {
        listed.extend(listing(&server, model).await?);
    }
    Ok(Json(json!({"object": "list", "data": listed})))
}

async fn named_model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    let model = server.models.find(&name)?;
    server.models.revision(model).await?.profile()?;
    listing(&server, model).await?.map(Json).ok_or_else(|| Kind::Tensors.refusal(&name))
}
