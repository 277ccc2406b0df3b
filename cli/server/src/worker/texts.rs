//! Embeds or scores texts. Those of all waiting requests are batched by their lengths.

use std::collections::BTreeMap;

use aotload::{ErrorKind, Model, Tensor};
use aotload_text::Encoded;
use tokio::sync::oneshot;

use super::backlog::{Backlog, Pending};
use super::context::{Hold, Setback, WorkerContext};
use super::queue::{Abandon, Queue};
use crate::error::ApiError;

/// How many requests can share a batch.
pub const PARALLEL: usize = 64;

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

struct Worker<'a> {
    model: Model,
    /// Of a row.
    width: usize,
    queue: &'a Queue<Job>,
    context: WorkerContext<'a>,
    running: BTreeMap<u64, Running>,
    backlog: Backlog,
}

pub(super) fn answer_all(
    mut model: Model,
    width: usize,
    queue: &Queue<Job>,
    context: WorkerContext,
) {
    model.read_ahead();
    let (running, backlog, mut jobs_started) = (BTreeMap::new(), Backlog::new(), 0);
    let mut worker = Worker { model, width, queue, context, running, backlog };
    while let Some(jobs) = queue.take() {
        for job in jobs {
            jobs_started += 1;
            worker.backlog.add(jobs_started, job.texts.iter().map(|it| it.tokens.len()));
            let (values, texts_left) = (vec![0.0; job.texts.len() * width], job.texts.len());
            worker.running.insert(jobs_started, Running { job, values, texts_left });
        }
        worker.step();
        let ended =
            worker.running.iter().filter(|(_, it)| it.texts_left == 0 || it.job.is_abandoned());
        Vec::from_iter(ended.map(|it| *it.0)).into_iter().for_each(|id| worker.end(id, None));
        if worker.running.is_empty() {
            worker.context.release_cores();
        }
    }
}

impl Worker<'_> {
    fn step(&mut self) {
        let (batch, model) = (self.backlog.take_batch(), &mut self.model);
        let texts =
            Vec::from_iter(batch.iter().map(|it| &self.running[&it.job].job.texts[it.index]));
        let setback = match self.context.compute(|| run(model, &texts)) {
            Ok(Ok(values)) if values.len() == batch.len() * self.width => {
                return self.keep(&batch, &values);
            }
            Ok(Ok(_)) => ApiError::internal("the model's output does not fit its manifest").into(),
            Ok(Err(error))
                if batch.len() > 1 && matches!(error.kind(), ErrorKind::OutOfMemory { .. }) =>
            {
                return self.backlog.put_back(batch);
            }
            Ok(Err(error)) => self.context.setback(&error, model, true),
            Err(error) => error.into(),
        };
        batch.iter().for_each(|it| self.end(it.job, Some(setback.clone())));
    }

    fn keep(&mut self, batch: &[Pending], values: &[f32]) {
        for (&Pending { len, job, index }, row) in batch.iter().zip(values.chunks(self.width)) {
            if let Some(own) = self.running.get_mut(&job) {
                own.values[index * row.len()..][..row.len()].copy_from_slice(row);
                own.texts_left -= 1;
            }
            self.context.assignment.metrics.count_prompt_tokens(len);
        }
    }

    fn end(&mut self, id: u64, setback: Option<Setback>) {
        let Some(Running { job, values, .. }) = self.running.remove(&id) else { return };
        self.backlog.remove(id);
        self.context.count_request(&job.hold);
        self.context.note_memory(&self.model);
        self.queue.finish();
        drop((job.hold, job.texts));
        drop(job.reply.send(setback.map_or(Ok(values), Err)));
    }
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
