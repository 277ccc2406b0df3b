//! KServe's Open Inference Protocol, with some of Triton's extensions.

mod compression;
mod describe;
mod elements;
mod infer;
mod repository;
mod request;
mod response;

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderName, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Server;
use crate::error::ApiError;
use crate::models::Revision;
use crate::signature::Signature;

type Shared = State<Arc<Server>>;

/// Where a body's JSON ends, and its tensors' bytes begin.
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

pub fn routes() -> Router<Arc<Server>> {
    let about = async || {
        let extensions =
            ["binary_tensor_data", "model_configuration", "model_repository", "statistics"];
        Json(
            json!({"name": "aotload", "version": env!("CARGO_PKG_VERSION"), "extensions": extensions}),
        )
    };
    // Only a restart mends a poisoned GPU, and that is what a failed liveness probe brings.
    let live = async |server: Shared| match server.models.gpu_failure.get() {
        Some(reason) => Err(ApiError::unavailable("model_failed", reason)),
        None => Ok(Json(json!({"live": true}))),
    };
    let ready = async |server: Shared| {
        server.models.check_health().await.map(|()| Json(json!({"live": true, "ready": true})))
    };
    let router = Router::new()
        .route("/v2", get(about))
        .route("/v2/", get(about))
        .route("/v2/health/live", get(live))
        .route("/v2/health/ready", get(ready))
        .route("/v2/models/stats", get(|server| describe::stats(server, None)))
        .route("/v2/repository/index", post(repository::index))
        .route("/v2/repository/models/{name}/load", post(repository::load))
        .route("/v2/repository/models/{name}/unload", post(repository::unload));
    ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"].iter().fold(
        router,
        |router, model| {
            router
                .route(model, get(describe::metadata))
                .route(&format!("{model}/config"), get(describe::config))
                .route(
                    &format!("{model}/stats"),
                    get(|server, Path(it)| describe::stats(server, Some(it))),
                )
                .route(&format!("{model}/ready"), get(model_ready))
                .route(&format!("{model}/infer"), post(infer::infer))
        },
    )
}

fn refusal(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", message)
}

fn signature_of(revision: &Revision, name: &str) -> Result<Arc<Signature>, ApiError> {
    let profile = revision.profile()?;
    profile.signature.clone().ok_or_else(|| profile.kind.refusal(name))
}

/// The model in a URL.
#[derive(Deserialize)]
struct Target {
    name: String,
    version: Option<String>,
}

impl Target {
    fn check_version(&self, revision: &Revision) -> Result<(), ApiError> {
        match (&self.version, revision.version()) {
            (Some(asked), Some(served)) if asked != served => {
                let message = format!("only version {served} of {} is served", self.name);
                Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message))
            }
            _ => Ok(()),
        }
    }
}

async fn model_ready(server: Shared, Path(target): Path<Target>) -> Result<Json<Value>, ApiError> {
    let model = server.models.find(&target.name)?;
    let revision = server.models.revision(model).await?;
    target.check_version(&revision)?;
    match repository::why_not_ready(&server, model, &revision) {
        Some(reason) => Err(ApiError::unavailable("model_failed", reason)),
        None => Ok(Json(json!({"name": target.name, "ready": true}))),
    }
}
