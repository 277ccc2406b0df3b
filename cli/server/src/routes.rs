//! The routes, and what every request goes through.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::error::ApiError;
use super::{Server, openai};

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
        .merge(openai::routes())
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
