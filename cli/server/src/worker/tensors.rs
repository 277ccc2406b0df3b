//! Calls any other model, once for each request.

use std::sync::Arc;

use aotload::{DType, Device, ErrorKind, InitialBuffers, Input, Model, Tensor};
use axum::http::StatusCode;
use tokio::sync::oneshot;

use super::context::{Hold, WorkerContext};
use super::queue::{Abandon, Queue};
use crate::claim::Claim;
use crate::error::ApiError;

pub struct Signature {
    /// Empty if the artifact does not tell.
    pub inputs: Vec<Input>,
    pub input_keys: Vec<String>,
    pub possible_input_keys: Vec<Vec<String>>,
    pub output_keys: Vec<String>,
}

impl Signature {
    pub fn of(model: &Model) -> Self {
        let (input_keys, output_keys) = (model.input_keys().into(), model.output_keys().into());
        Self {
            inputs: model.inputs().into(),
            input_keys,
            possible_input_keys: model.possible_input_keys().into(),
            output_keys,
        }
    }
}

pub struct Call {
    pub inputs: Vec<Tensor>,
    /// Whether it is the server's own, and must leave no state.
    pub is_trial: bool,
    /// The outputs count against it.
    pub claim: Arc<Claim>,
    pub reply: oneshot::Sender<Result<Vec<Option<Output>>, Setback>>,
    pub hold: Hold,
}

impl Abandon for Call {
    fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }
}

/// A copy, so that the model's working memory is free for the next call.
pub struct Output {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub enum Setback {
    /// The call can be repeated, with a lease for so much working memory.
    Retry {
        working_bytes: u64,
    },
    Failed(ApiError),
}

pub(super) fn answer_all(
    mut model: Model,
    initial: &InitialBuffers,
    queue: &Queue<Call>,
    mut context: WorkerContext,
) {
    model.read_ahead();
    let keeps_state = context.assignment.is_stateful && !initial.is_empty();
    let mut has_state = false;
    while let Some(calls) = queue.take() {
        for Call { inputs, is_trial, claim, reply, hold } in calls {
            let call = || match has_state {
                true if is_trial => Ok(Err(ApiError::internal("a trial would change the state"))),
                true => call(&mut model, inputs, &claim),
                false => {
                    model.restore_buffers(initial).and_then(|()| call(&mut model, inputs, &claim))
                }
            };
            let outcome = context.compute(call).map_err(Setback::Failed);
            context.release_cores();
            if keeps_state && !is_trial && !has_state && initial.may_differ() {
                has_state = true;
                context.supervisor.note_state();
            }
            // More working memory comes with a new load, which would not have the state.
            let outcome = outcome.and_then(|it| {
                it.map_err(|error| setback(&error, &model, !keeps_state, &context))?
                    .map_err(Setback::Failed)
            });
            if !matches!(outcome, Err(Setback::Retry { .. })) {
                context.count_request(&hold);
            }
            context.note_memory(&model);
            queue.finish();
            drop(hold);
            drop(reply.send(outcome));
        }
    }
}

/// An output of `None` is one that is `None` in Python. The inner error is a refusal of the claim.
fn call(
    model: &mut Model,
    inputs: Vec<Tensor>,
    claim: &Claim,
) -> Result<Result<Vec<Option<Output>>, ApiError>, aotload::Error> {
    let outputs = model.run(&inputs)?;
    let bytes = |it: &Tensor| {
        it.shape().iter().fold(it.dtype().size(), |all, &size| all.saturating_mul(size))
    };
    if let Err(refusal) = outputs.iter().try_for_each(|output| claim.grow(bytes(output))) {
        return Ok(Err(refusal));
    }
    let copy = |it: &Tensor| {
        Ok(Output { dtype: it.dtype(), shape: it.shape().into(), bytes: it.to_bytes()? })
    };
    outputs
        .iter()
        .map(|it| (!it.is_none()).then(|| copy(it)).transpose())
        .collect::<Result<_, _>>()
        .map(Ok)
}

fn setback(
    error: &aotload::Error,
    model: &Model,
    may_reload: bool,
    context: &WorkerContext,
) -> Setback {
    let message = format!("{} {}", context.assignment.name, error.kind());
    let refusal =
        |text| Setback::Failed(ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", text));
    match *error.kind() {
        ErrorKind::InvalidInput(_) => refusal(message),
        // Once types and shapes are right, what fails on the CPU is a check of values, such as indices.
        ErrorKind::Execution(_) if model.report().device == Device::Cpu => refusal(message),
        ErrorKind::FileChanged => {
            context.supervisor.retire();
            Setback::Retry { working_bytes: 0 }
        }
        ErrorKind::OutOfMemory { asked_bytes, held_bytes, .. } => {
            match context
                .supervisor
                .more_working(held_bytes.saturating_add(asked_bytes))
                .filter(|_| may_reload)
            {
                Some(working_bytes) => Setback::Retry { working_bytes },
                None => Setback::Failed(context.failure(Some(error.kind()), message)),
            }
        }
        _ => Setback::Failed(context.failure(Some(error.kind()), message)),
    }
}
