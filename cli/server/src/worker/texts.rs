//! Embeds or scores texts. Those of all waiting requests are batched by their lengths.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use aotload::manifest::Encoding;
use aotload::{ErrorKind, Model, Tensor};
use aotload_text::Encoded;
use tokio::sync::oneshot;

use super::context::{Hold, Setback, WorkerContext};
use super::queue::{Abandon, Queue};
use crate::error::ApiError;

/// How many requests can share a batch.
pub const PARALLEL: usize = 64;
/// In a batch of several texts. With more, its tensors leave the caches.
const MOST_TOKENS: usize = 512;
/// A call costs about as much as this many tokens, so less padding is the cheaper choice.
const MOST_PADDING: usize = 24;

pub struct Job {
    /// At least one. Each is within the model's context and vocabulary.
    pub texts: Vec<Encoded>,
    /// It gets a row for each text.
    pub reply: oneshot::Sender<Result<Vec<f32>, Setback>>,
    pub hold: Hold,
}

impl Abandon for Job {
    fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }
}

struct Running {
    job: Job,
    values: Vec<f32>,
    texts_left: usize,
}

struct Pending {
    len: usize,
    job: u64,
    index: usize,
}

pub(super) fn answer_all(
    mut model: Model,
    encoding: &Encoding,
    queue: &Queue<Job>,
    mut context: WorkerContext,
) {
    model.read_ahead();
    let (mut running, mut pending) = (BTreeMap::<u64, Running>::new(), Vec::new());
    let (mut jobs_started, mut turn, mut most_tokens) = (0, 0, MOST_TOKENS);
    while let Some(jobs) = queue.take() {
        for job in jobs {
            jobs_started += 1;
            let texts = job.texts.iter().enumerate();
            pending.extend(texts.map(|(index, it)| Pending {
                len: it.tokens.len(),
                job: jobs_started,
                index,
            }));
            let (values, texts_left) =
                (vec![0.0; job.texts.len() * encoding.width], job.texts.len());
            running.insert(jobs_started, Running { job, values, texts_left });
        }
        pending.sort_by_key(|it| Reverse(it.len));
        // Requests take turns, so that a short one does not wait for a long one.
        turn = running.range(turn + 1..).chain(&running).next().map_or(0, |it| *it.0);
        let batch = batch_with(turn, &pending, most_tokens);
        let texts = Vec::from_iter(
            pending[batch.clone()].iter().map(|it| &running[&it.job].job.texts[it.index]),
        );
        let outcome = match context.compute(|| run(&mut model, &texts)) {
            Ok(Err(error))
                if texts.len() > 1 && matches!(error.kind(), ErrorKind::OutOfMemory { .. }) =>
            {
                most_tokens = texts.len() / 2 * texts[0].tokens.len();
                continue;
            }
            Ok(Err(error)) => Err(context.setback(&error, &model, true)),
            Ok(Ok(values)) if values.len() == texts.len() * encoding.width => Ok(values),
            Ok(Ok(_)) => {
                Err(ApiError::internal("the model's output does not fit its manifest").into())
            }
            Err(error) => Err(error.into()),
        };
        let mut failed = Vec::new();
        for (row, Pending { len, job, index }) in pending.drain(batch).enumerate() {
            match (&outcome, running.get_mut(&job)) {
                (Ok(values), Some(own)) => {
                    let width = encoding.width;
                    own.values[index * width..][..width]
                        .copy_from_slice(&values[row * width..][..width]);
                    own.texts_left -= 1;
                    context.assignment.metrics.count_prompt_tokens(len);
                }
                _ => failed.push(job),
            }
        }
        let has_ended = |(id, it): &(&u64, &Running)| {
            it.texts_left == 0 || it.job.is_abandoned() || failed.contains(id)
        };
        let ended = Vec::from_iter(running.iter().filter(has_ended).map(|it| *it.0));
        pending.retain(|it| !ended.contains(&it.job));
        if pending.is_empty() {
            context.release_cores();
        }
        for (id, Running { job, values, .. }) in
            ended.iter().filter_map(|id| running.remove_entry(id))
        {
            let setback = outcome.as_ref().err().filter(|_| failed.contains(&id));
            context.count_request(&job.hold);
            context.note_memory(&model);
            queue.finish();
            drop((job.hold, job.texts));
            drop(job.reply.send(setback.cloned().map_or(Ok(values), Err)));
        }
    }
}

/// Cuts the texts, which are longest first, into batches, and gives the first with a text of `job`.
fn batch_with(job: u64, pending: &[Pending], most_tokens: usize) -> Range<usize> {
    let (mut start, mut padding, mut has_job) = (0, 0, false);
    for (at, text) in pending.iter().enumerate() {
        padding += pending[start].len - text.len;
        if at > start
            && (padding > MOST_PADDING || (at + 1 - start) * pending[start].len > most_tokens)
        {
            if has_job {
                return start..at;
            }
            (start, padding) = (at, 0);
        }
        has_job |= text.job == job;
    }
    start..pending.len()
}

fn run(model: &mut Model, texts: &[&Encoded]) -> Result<Vec<f32>, aotload::Error> {
    // An export takes a length to be 2 at least.
    let len = texts.iter().map(|it| it.tokens.len()).fold(2, usize::max);
    let padded = |value: &dyn Fn(&Encoded, usize) -> Option<u32>| {
        let rows = texts
            .iter()
            .flat_map(|text| (0..len).map(move |at| value(text, at).unwrap_or(0) as i32));
        Tensor::from_slice(&[texts.len(), len], &Vec::from_iter(rows))
    };
    let inputs = [
        padded(&|it, at| it.tokens.get(at).copied())?,
        padded(&|it, at| it.tokens.get(at).map(|_| 1))?,
        padded(&|it, at| it.types.get(at).copied())?,
    ];
    model.run(&inputs)?.first().map_or(Ok(Vec::new()), Tensor::to_f32_vec)
}

#[test]
fn a_batch_has_a_text_of_the_job_and_little_padding() {
    let texts = [(600, 1), (200, 1), (200, 2), (200, 1), (40, 1), (30, 3), (28, 1), (9, 4)];
    let pending = texts.map(|(len, job)| Pending { len, job, index: 0 });
    assert_eq!([1, 2, 3, 4].map(|job| batch_with(job, &pending, 512)), [0..1, 1..3, 4..7, 7..8]);
}
