//! Triton's model repository extension, for the models that the operator has named.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::request::without_mark;
use super::{Shared, refusal};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::models::{ModelRequest, Revision};
use crate::{Server, body};

const BODY_LIMIT: usize = 64 << 10;

#[derive(Default, Deserialize)]
struct Options {
    ready: Option<bool>,
    parameters: Option<BTreeMap<String, IgnoredAny>>,
}

async fn options(server: &Server, body: Body) -> Result<Options, ApiError> {
    let claim = Claim::new(&server.request_memory);
    let body = body::read(body, &claim, BODY_LIMIT, server.settings.read_timeout).await?;
    match without_mark(&body).trim_ascii() {
        [] => Ok(Options::default()),
        json => serde_json::from_slice(json)
            .map_err(|error| refusal(format!("the body is not valid: {error}"))),
    }
}

/// A model that is not loaded is ready too, since a request loads it.
pub fn why_not_ready(server: &Server, model: usize, revision: &Revision) -> Option<String> {
    let withdrawn =
        || server.models.entries[model].is_withdrawn.load(Relaxed).then(|| "unloaded".into());
    server.models.known_failure(model, revision).map(|it| it.to_string()).or_else(withdrawn)
}

pub async fn index(server: Shared, body: Body) -> Result<Json<Vec<Value>>, ApiError> {
    let (wants_only_ready, mut listed) =
        (options(&server, body).await?.ready == Some(true), Vec::new());
    for (model, entry) in server.models.entries.iter().enumerate() {
        let revision = server.models.revision(model).await?;
        let reason = why_not_ready(&server, model, &revision);
        if reason.is_none() || !wants_only_ready {
            let state = if reason.is_none() { "READY" } else { "UNAVAILABLE" };
            let mut fields =
                json!({"name": entry.name(), "state": state, "reason": reason.unwrap_or_default()});
            revision.version().inspect(|version| fields["version"] = json!(version));
            listed.push(fields);
        }
    }
    Ok(Json(listed))
}

pub async fn load(server: Shared, Path(name): Path<String>, body: Body) -> Result<(), ApiError> {
    let model = server.models.find(&name)?;
    let parameters = options(&server, body).await?.parameters.unwrap_or_default();
    if parameters.keys().any(|key| key == "config" || key.starts_with("file:")) {
        return Err(refusal(
            "a load takes no config and no file: only the operator's models are served",
        ));
    }
    server.models.lease(model, ModelRequest::default()).await.map(drop)
}

pub async fn unload(server: Shared, Path(name): Path<String>, body: Body) -> Result<(), ApiError> {
    let model = server.models.find(&name)?;
    options(&server, body).await.map(|_| server.models.withdraw(model))
}
