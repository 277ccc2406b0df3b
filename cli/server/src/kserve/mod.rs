//! KServe's Open Inference Protocol, with Triton's extensions for binary tensors and repositories.

mod elements;
mod infer;
mod names;
mod repository;
mod request;
mod response;

use std::sync::Arc;

use aotload::{DType, Input, Tensor};
use axum::extract::{Path, State};
use axum::http::{HeaderName, StatusCode};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use names::Side;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Server;
use crate::claim::Claim;
use crate::error::ApiError;
use crate::models::{self, ModelRequest, Revision};
use crate::worker::Interface;
use crate::worker::tensors::Signature;

type Shared = State<Arc<Server>>;

/// Where a body's JSON ends, and its tensors' bytes begin.
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

pub fn routes() -> Router<Arc<Server>> {
    let about = async || {
        let extensions = ["binary_tensor_data", "model_repository"];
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
        .route("/v2/repository/index", post(repository::index))
        .route("/v2/repository/models/{name}/load", post(repository::load))
        .route("/v2/repository/models/{name}/unload", post(repository::unload));
    ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"].iter().fold(
        router,
        |router, model| {
            router
                .route(model, get(metadata))
                .route(&format!("{model}/ready"), get(model_ready))
                .route(&format!("{model}/infer"), post(infer::infer))
        },
    )
}

fn refusal(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", message)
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

async fn metadata(
    server: Shared,
    Path(target): Path<Target>,
    Extension(claim): Extension<Arc<Claim>>,
) -> Result<Json<Value>, ApiError> {
    let model = server.models.find(&target.name)?;
    let lease = server
        .models
        .lease(model, ModelRequest { is_language: Some(false), ..ModelRequest::default() })
        .await?;
    target.check_version(lease.revision())?;
    let Interface::Tensors { signature, .. } = &lease.loaded().worker.interface else {
        return Err(models::wrong_kind(lease.name(), true));
    };
    let (signature, revision) = (Arc::clone(signature), Arc::clone(lease.revision()));
    let mut fields =
        json!({"name": lease.name(), "versions": [revision.version()], "platform": "torch_aoti"});
    drop(lease);
    let size = |it: &std::ops::RangeInclusive<usize>| {
        if it.start() == it.end() { *it.start() as i64 } else { -1 }
    };
    let inputs =
        Side::inputs(&signature.input_keys).names().zip(&signature.inputs).collect::<Vec<_>>();
    if inputs.len() == signature.input_keys.len() {
        let described = |(name, it): &(String, &Input)| {
            tensor(name, it.dtype(), it.shape().iter().map(size).collect())
        };
        fields["inputs"] = inputs.iter().map(described).collect();
        // An artifact tells nothing of its outputs, so the model is tried on zeros.
        if revision.outputs.get().is_none() {
            let trial =
                async || drop(infer::call(&server, model, &target, true, &claim, zeros).await);
            revision.trial.get_or_init(trial).await;
        }
    }
    if let Some(outputs) = revision.outputs.get() {
        // One call does not show which sizes vary.
        fields["outputs"] = outputs
            .iter()
            .map(|(name, dtype, rank)| tensor(name, *dtype, vec![-1; *rank]))
            .collect();
    }
    Ok(Json(fields))
}

fn tensor(name: &str, dtype: DType, shape: Vec<i64>) -> Value {
    let datatype = elements::name_of(dtype).map_or_else(|_| dtype.to_string(), String::from);
    json!({"name": name, "datatype": datatype, "shape": shape})
}

/// The smallest inputs that the model takes, and that are not empty.
fn zeros(signature: &Signature) -> Result<Vec<Tensor>, String> {
    let zeros = |input: &Input| {
        let shape =
            Vec::from_iter(input.shape().iter().map(|it| *it.start().max(&1).min(it.end())));
        Tensor::zeros(input.dtype(), &shape).map_err(|error| error.to_string())
    };
    signature.inputs.iter().map(zeros).collect()
}
