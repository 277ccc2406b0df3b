//! Calls a model for a client.

use std::sync::Arc;

use aotload::Tensor;
use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use serde_json::json;
use tokio::sync::oneshot;

use super::names::Side;
use super::request::Request;
use super::response::{self, Wanted};
use super::{JSON_LENGTH, Shared, Target, refusal};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::models::{self, ModelRequest, Revision};
use crate::worker::Interface;
use crate::worker::tensors::{Call, Output, Setback, Signature};
use crate::{Server, body, off_thread};

/// Each try after the first has twice the working memory, or a file that has changed.
const MOST_TRIES: usize = 40;

pub async fn infer(
    server: Shared,
    Path(target): Path<Target>,
    Extension(claim): Extension<Arc<Claim>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let model = server.models.find(&target.name)?;
    let json_len = json_len(&headers)?;
    let body =
        body::read(body, &claim, server.settings.tensor_body_limit, server.settings.read_timeout)
            .await?;
    let request =
        Arc::new(off_thread(move || Request::parse(body, json_len)).await?.map_err(refusal)?);
    claim.grow_patiently(request.tensor_bytes()).await?;
    let given = Arc::clone(&request);
    let inputs = move |signature: &Signature| {
        let outputs = Side::outputs(&signature.output_keys);
        given.outputs.iter().try_for_each(|(name, _)| outputs.position(name).map(drop))?;
        let fitting = signature
            .possible_input_keys
            .iter()
            .find(|keys| given.has_names_of(&Side::inputs(keys)));
        given.tensors(&Side::inputs(fitting.unwrap_or(&signature.input_keys)))
    };
    let answer = call(&server, model, &target, false, &claim, inputs).await?;
    let mut envelope = json!({"model_name": server.models.entries[model].name(), "model_version": answer.revision.version()});
    if let Some(id) = &request.id {
        envelope["id"] = json!(id);
    }
    off_thread(move || {
        response::write(&envelope, &answer.wanted_by(&request).map_err(refusal)?, claim)
    })
    .await?
}

fn json_len(headers: &HeaderMap) -> Result<Option<usize>, ApiError> {
    if headers.get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") {
        let message = "a compressed body is not supported";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_body", message));
    }
    let number = headers.get(JSON_LENGTH).map(|it| it.to_str().ok().and_then(|it| it.parse().ok()));
    number
        .map(|it| it.ok_or_else(|| refusal("Inference-Header-Content-Length is not a number")))
        .transpose()
}

pub struct Answer {
    revision: Arc<Revision>,
    signature: Arc<Signature>,
    outputs: Vec<Option<Output>>,
}

impl Answer {
    /// With their names, and without those that are `None`.
    fn all(&self) -> impl Iterator<Item = (String, &Output)> {
        let side = Side::outputs(&self.signature.output_keys);
        self.outputs
            .iter()
            .enumerate()
            .filter_map(move |(at, it)| Some((side.name(at), it.as_ref()?)))
    }

    fn wanted_by(&self, request: &Request) -> Result<Vec<Wanted<'_>>, String> {
        if request.outputs.is_empty() {
            let is_binary = request.are_outputs_binary;
            return Ok(self
                .all()
                .map(|(name, output)| Wanted { name, output, is_binary })
                .collect());
        }
        let side = Side::outputs(&self.signature.output_keys);
        let wanted = request.outputs.iter().map(|(name, is_binary)| {
            let output = self.outputs.get(side.position(name)?).and_then(Option::as_ref);
            let output = output.ok_or_else(|| format!("output {name} is None"))?;
            Ok(Wanted { name: name.clone(), output, is_binary: *is_binary })
        });
        wanted.collect()
    }
}

/// The lease is given up between tries, so that the model can be loaded again with more memory.
pub async fn call(
    server: &Server,
    model: usize,
    target: &Target,
    is_trial: bool,
    claim: &Arc<Claim>,
    inputs: impl Fn(&Signature) -> Result<Vec<Tensor>, String> + Clone + Send + 'static,
) -> Result<Answer, ApiError> {
    let mut wanted = ModelRequest { is_language: Some(false), ..ModelRequest::default() };
    for _ in 0..MOST_TRIES {
        let lease = server.models.lease(model, wanted).await?;
        target.check_version(lease.revision())?;
        let Interface::Tensors { signature, queue } = &lease.loaded().worker.interface else {
            return Err(models::wrong_kind(lease.name(), true));
        };
        let (revision, signature) = (Arc::clone(lease.revision()), Arc::clone(signature));
        let (make, shared) = (inputs.clone(), Arc::clone(&signature));
        let inputs = off_thread(move || make(&shared)).await?.map_err(refusal)?;
        let (reply, outcome) = oneshot::channel();
        queue.push(Call {
            inputs,
            is_trial,
            claim: Arc::clone(claim),
            reply,
            hold: lease.hold(),
        })?;
        drop(lease);
        match outcome.await.map_err(|_| ApiError::panicked())? {
            Ok(outputs) => {
                let answer = Answer { revision, signature, outputs };
                let seen =
                    || answer.all().map(|(name, it)| (name, it.dtype, it.shape.len())).collect();
                answer.revision.outputs.get_or_init(seen);
                return Ok(answer);
            }
            Err(Setback::Retry { working_bytes }) => wanted.working_bytes = working_bytes,
            Err(Setback::Failed(error)) => return Err(error),
        }
    }
    Err(ApiError::unavailable("model_failed", "the model's file keeps changing"))
}
