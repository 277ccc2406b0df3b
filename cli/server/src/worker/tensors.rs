//! Calls a model on its clients' tensors.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aotload::{DType, InitialBuffers, Model, Tensor};
use tokio::sync::oneshot;

use super::batching::{self, Waiting, items};
use super::context::{Hold, Setback, WorkerContext};
use super::queue::{Abandon, Queue};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::lock;
use crate::signature::Signature;

/// An output of `None` is one that is `None` in Python.
type Outcome = Result<Vec<Option<Output>>, Setback>;

pub struct Call {
    pub inputs: Vec<Tensor>,
    /// Whether it is the server's own, and must leave no state.
    pub is_trial: bool,
    pub queued: Instant,
    /// The outputs count against it.
    pub claim: Arc<Claim>,
    pub reply: oneshot::Sender<Outcome>,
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

struct Worker<'a> {
    model: Model,
    initial: InitialBuffers,
    context: WorkerContext<'a>,
    signature: &'a Signature,
    has_state: bool,
}

pub(super) fn answer_all(
    (mut model, initial): (Model, InitialBuffers),
    signature: &Signature,
    queue: &Queue<Call>,
    context: WorkerContext,
) {
    model.read_ahead();
    let mut worker = Worker { model, initial, context, signature, has_state: false };
    while let Some(calls) = queue.take_chosen(|waiting| choose(signature, waiting)) {
        // If they fail together, each is called alone, so that only a bad one fails.
        let joined = (calls.len() > 1).then(|| worker.call(&calls).ok()).flatten();
        let mut joined = joined.into_iter().flatten();
        for call in calls {
            let alone = || worker.call(std::slice::from_ref(&call))?.remove(0);
            let outcome = joined.next().unwrap_or_else(alone);
            if !matches!(outcome, Err(Setback::Retry { .. })) {
                worker.context.count_request(&call.hold);
            }
            worker.context.note_memory(&worker.model);
            queue.finish();
            drop((call.hold, call.inputs));
            drop(call.reply.send(outcome));
        }
    }
}

fn choose(signature: &Signature, calls: &VecDeque<Call>) -> Result<Vec<usize>, Duration> {
    let Some(settings) = signature.batching.as_ref().filter(|_| !calls[0].is_trial) else {
        return Ok(vec![0]);
    };
    let real = calls.iter().take_while(|it| !it.is_trial);
    let waiting = real.map(|it| Waiting { inputs: &it.inputs, since: it.queued });
    batching::choose(settings, signature.max_batch_size, &Vec::from_iter(waiting))
}

impl Worker<'_> {
    fn keeps_state(&self) -> bool {
        self.context.assignment.is_stateful && !self.initial.is_empty()
    }

    /// Runs the model once for all of them.
    fn call(&mut self, calls: &[Call]) -> Result<Vec<Outcome>, Setback> {
        let (started, is_trial) = (Instant::now(), calls[0].is_trial);
        if self.has_state && is_trial {
            return Err(ApiError::internal("a trial would change the state").into());
        }
        let all = Vec::from_iter(calls.iter().map(|it| &it.inputs[..]));
        let joined = (calls.len() > 1).then(|| batching::join(&all)).transpose();
        let joined = joined.map_err(|error| self.setback(&error))?;
        let (inputs, prepared) = (joined.as_deref().unwrap_or(all[0]), Instant::now());
        let Self { model, initial, context, has_state, .. } = self;
        let outputs = context.compute(|| {
            let restored = if *has_state { Ok(()) } else { model.restore_buffers(initial) };
            restored.and_then(|()| model.run(inputs))
        });
        context.release_cores();
        if self.keeps_state() && !is_trial && !self.has_state && self.initial.may_differ() {
            self.has_state = true;
            self.context.supervisor.note_state();
        }
        let (outputs, computed) = (outputs?.map_err(|error| self.setback(&error))?, Instant::now());
        let outcomes = self.split(&outputs, calls)?;
        if !is_trial {
            let size = if self.signature.max_batch_size > 0 { items(inputs) } else { 1 };
            let phases = [prepared - started, computed - prepared, computed.elapsed()];
            let waits = calls.iter().map(|it| started - it.queued);
            lock(&self.context.assignment.metrics.stats).count_batch(size, waits, phases);
        }
        Ok(outcomes)
    }

    /// More working memory comes with a new load, which would not have the state.
    fn setback(&self, error: &aotload::Error) -> Setback {
        self.context.setback(error, &self.model, !self.keeps_state())
    }

    /// Gives each call its own items of the outputs that the configuration lists, or else of all.
    fn split(&self, outputs: &[Tensor], calls: &[Call]) -> Result<Vec<Outcome>, Setback> {
        let side = self.signature.output_side();
        let shares = Vec::from_iter(
            calls.iter().map(|it| if calls.len() > 1 { items(&it.inputs) } else { 1 }),
        );
        let total: usize = shares.iter().sum();
        let mut outcomes = Vec::from_iter(calls.iter().map(|_| Ok(Vec::new())));
        for (at, output) in outputs.iter().enumerate() {
            if output.is_none() || !side.ports.is_empty() && side.port(at).is_none() {
                outcomes.iter_mut().flatten().for_each(|it| it.push(None));
                continue;
            } else if calls.len() > 1 && output.shape().first() != Some(&total) {
                return Err(ApiError::internal("an output has no row for each item").into());
            }
            let len = output
                .shape()
                .iter()
                .fold(output.dtype().size(), |all, &it| all.saturating_mul(it));
            for ((call, share), outcome) in calls.iter().zip(&shares).zip(&mut outcomes) {
                if let Err(refusal) = call.claim.grow(len / total * share) {
                    *outcome = Err(refusal.into());
                }
            }
            if outcomes.iter().all(Result::is_err) {
                break;
            }
            let mut bytes = output.to_bytes().map_err(|error| self.setback(&error))?;
            for (&share, outcome) in shares.iter().zip(&mut outcomes).rev() {
                let mut shape = output.shape().to_vec();
                let bytes = match calls.len() {
                    1 => std::mem::take(&mut bytes),
                    _ => {
                        shape[0] = share;
                        bytes.split_off(bytes.len() - len / total * share)
                    }
                };
                if let Ok(own) = outcome {
                    own.push(Some(Output { dtype: output.dtype(), shape, bytes }));
                }
            }
        }
        Ok(outcomes)
    }
}
