//! Calls a model for a client.

use std::sync::Arc;
use std::time::Instant;

use aotload::Tensor;
use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::response::Response;
use serde_json::json;
use tokio::sync::oneshot;

use super::compression::Coding;
use super::request::Request;
use super::response::{self, Wanted};
use super::{JSON_LENGTH, Shared, Target, refusal, signature_of};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::failure::Failure;
use crate::kind::Kind;
use crate::models::{Lease, Revision};
use crate::signature::Signature;
use crate::worker::tensors::{Call, Output};
use crate::worker::{Interface, Setback};
use crate::{Server, body, lock, off_thread};

pub async fn infer(
    server: Shared,
    Path(target): Path<Target>,
    Extension(claim): Extension<Arc<Claim>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (model, started) = (server.models.find(&target.name)?, Instant::now());
    let outcome = answer(&server, (model, &target), claim, &headers, body).await;
    lock(&server.models.metrics.models[model].stats)
        .count_request(outcome.is_ok(), started.elapsed());
    outcome
}

async fn answer(
    server: &Server,
    (model, target): (usize, &Target),
    claim: Arc<Claim>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (json_len, coding) = (json_len(headers)?, Coding::of_request(headers)?);
    let (limit, own) = (server.settings.tensor_body_limit, Arc::clone(&claim));
    let body = body::read(body, &claim, limit, server.settings.read_timeout).await?;
    let parse = move || {
        let body =
            coding.into_iter().try_fold(body, |body, it| it.decompress(body, limit, &own))?;
        Request::parse(body, json_len).map_err(refusal)
    };
    let request = Arc::new(off_thread(parse).await??);
    // Joining a batch copies its inputs twice.
    let is_joined = signature_of(&server.models.entries[model].latest(), "")
        .is_ok_and(|it| it.batching.is_some());
    claim.grow_patiently(request.tensor_bytes() * if is_joined { 3 } else { 1 }).await?;
    let given = Arc::clone(&request);
    let inputs = move |signature: &Signature| {
        let outputs = signature.output_side();
        given.outputs.iter().try_for_each(|(name, _)| outputs.position(name).map(drop))?;
        given.tensors(signature)
    };
    let answer = call(server, model, target, false, &claim, inputs).await?;
    let mut envelope = json!({"model_name": server.models.entries[model].name(), "model_version": answer.revision.version()});
    if let Some(id) = &request.id {
        envelope["id"] = json!(id);
    }
    let coding = Coding::for_response(headers);
    off_thread(move || {
        response::write(&envelope, &answer.wanted_by(&request).map_err(refusal)?, coding, claim)
    })
    .await?
}

fn json_len(headers: &HeaderMap) -> Result<Option<usize>, ApiError> {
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
    /// Gives the outputs the shapes that the configuration has for them.
    fn conform(&mut self) -> Result<(), ApiError> {
        for port in self.signature.output_side().ports {
            let Some(Some(Output { dtype, shape, .. })) = self.outputs.get_mut(port.position)
            else {
                continue;
            };
            let has_form = port.has_form(*dtype, shape.len());
            let Some(fitted) = port.for_client(shape).filter(|_| has_form) else {
                let problem = port.contradiction(format_args!("{dtype} {shape:?}"));
                let failure = Failure::contradiction(&self.revision.profile()?.path, problem);
                // A wrong size may be due to this request alone.
                if !has_form {
                    self.revision.note_load(Some(&failure));
                }
                return Err(failure.into());
            };
            *shape = fitted;
        }
        Ok(())
    }

    fn wanted_by(&self, request: &Request) -> Result<Vec<Wanted<'_>>, String> {
        let side = self.signature.output_side();
        let output = |at: usize| self.outputs.get(at).and_then(Option::as_ref);
        if request.outputs.is_empty() {
            let wanted = |at| {
                Some(Wanted {
                    name: side.name(at),
                    output: output(at)?,
                    is_binary: request.are_outputs_binary,
                })
            };
            return Ok((0..self.outputs.len()).filter_map(wanted).collect());
        }
        let wanted = request.outputs.iter().map(|(name, is_binary)| {
            let output = output(side.position(name)?).ok_or_else(|| {
                format!("output {name} is None, or config.pbtxt does not list it")
            })?;
            Ok(Wanted { name: name.clone(), output, is_binary: *is_binary })
        });
        wanted.collect()
    }
}

pub async fn call(
    server: &Server,
    model: usize,
    target: &Target,
    is_trial: bool,
    claim: &Arc<Claim>,
    inputs: impl Fn(&Signature) -> Result<Vec<Tensor>, String> + Clone + Send + Sync + 'static,
) -> Result<Answer, ApiError> {
    let inputs = &inputs;
    let once = |lease: Lease| async move {
        target.check_version(lease.revision())?;
        let Interface::Tensors { queue } = &lease.loaded().worker.interface else {
            return Err(Setback::Failed(ApiError::panicked()));
        };
        let (revision, signature) =
            (Arc::clone(lease.revision()), signature_of(lease.revision(), lease.name())?);
        let (make, shared) = (inputs.clone(), Arc::clone(&signature));
        let inputs = off_thread(move || make(&shared)).await?.map_err(refusal)?;
        let ((reply, outcome), claim) = (oneshot::channel(), Arc::clone(claim));
        queue.push(Call {
            inputs,
            is_trial,
            queued: Instant::now(),
            claim,
            reply,
            hold: lease.hold(),
        })?;
        drop(lease);
        Ok(Answer {
            revision,
            signature,
            outputs: outcome.await.map_err(|_| ApiError::panicked())??,
        })
    };
    let mut answer = server.models.call(model, Kind::Tensors, once).await?;
    let form =
        |(at, it): (usize, &Option<Output>)| it.as_ref().map(|it| (at, it.dtype, it.shape.len()));
    answer
        .revision
        .outputs
        .get_or_init(|| answer.outputs.iter().enumerate().filter_map(form).collect());
    answer.conform().map(|()| answer)
}
