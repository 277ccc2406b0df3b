//! Drives a language model's engine for the jobs of its queue.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use aotload_engine::{self as engine, Completion, Engine, Error, Request, RequestId};
use axum::http::StatusCode;
use tokio::sync::mpsc::UnboundedSender;

use super::context::{Hold, WorkerContext, without_panic};
use super::events::{Event, kept_bytes, unread_bytes};
use super::queue::{Abandon, Queue};
use crate::claim::Claim;
use crate::error::ApiError;

/// The requests of one client.
pub struct Submission {
    pub requests: Vec<Request>,
    /// It closes when the client leaves.
    pub events: UnboundedSender<Event>,
    /// Each piece counts against it.
    pub claim: Arc<Claim>,
    pub hold: Hold,
}

impl Abandon for Submission {
    fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }
}

struct Started {
    job: Submission,
    samples_left: Cell<usize>,
    has_token: Cell<bool>,
}

/// One request of a job.
struct Running {
    index: usize,
    /// The samples that have not ended.
    samples: Vec<usize>,
    started: Rc<Started>,
}

struct Worker<'a> {
    engine: Engine,
    queue: &'a Queue<Submission>,
    context: WorkerContext<'a>,
    running: BTreeMap<RequestId, Running>,
    jobs_started: u64,
}

pub(super) fn answer_all(engine: Engine, queue: &Queue<Submission>, context: WorkerContext) {
    let mut worker = Worker { engine, queue, context, running: BTreeMap::new(), jobs_started: 0 };
    while let Some(jobs) = queue.take() {
        jobs.into_iter().for_each(|job| worker.start(job));
        worker.step();
        if worker.running.is_empty() {
            // The last events of cancelled requests hold their memory.
            drop(without_panic(|| worker.engine.step()));
            worker.context.release_cores();
        }
    }
}

impl Worker<'_> {
    fn start(&mut self, mut job: Submission) {
        let requests = mem::take(&mut job.requests);
        let started = Rc::new(Started { job, samples_left: 0.into(), has_token: false.into() });
        let mut added = Vec::new();
        self.jobs_started += 1;
        for (index, mut request) in requests.into_iter().enumerate() {
            request.client = self.jobs_started;
            let count = request.samples;
            let refusal = match without_panic(|| self.engine.add(request)) {
                Ok(Ok(id)) => {
                    started.samples_left.set(started.samples_left.get() + count);
                    added.push((
                        id,
                        Running {
                            index,
                            samples: (0..count).collect(),
                            started: Rc::clone(&started),
                        },
                    ));
                    continue;
                }
                Ok(Err(error)) => Event::Refused {
                    request: index,
                    error: error.with_name(self.context.assignment.name.clone()),
                },
                Err(error) => Event::Ended { request: index, sample: 0, outcome: Err(error) },
            };
            added.iter().for_each(|(id, _)| self.engine.cancel(*id));
            self.queue.finish();
            return drop(started.job.events.send(refusal));
        }
        if added.is_empty() {
            self.queue.finish();
        }
        self.running.extend(added);
    }

    fn step(&mut self) {
        let Self { engine, running, context, .. } = self;
        let abandoned = running.iter().filter(|(_, it)| it.started.job.is_abandoned());
        let stepped = context.compute(|| {
            abandoned.for_each(|(&request, _)| engine.cancel(request));
            engine.step()
        });
        match stepped {
            Ok(events) => events.into_iter().for_each(|event| self.pass_on(event)),
            Err(error) => self.fail(|_| true, &error),
        }
    }

    fn fail(&mut self, is_chosen: impl Fn(&Running) -> bool, error: &ApiError) {
        let chosen = self.running.iter().filter(|(_, it)| is_chosen(it));
        for (id, samples) in Vec::from_iter(chosen.map(|(id, it)| (*id, it.samples.clone()))) {
            drop(without_panic(|| self.engine.cancel(id)));
            samples.into_iter().for_each(|sample| self.end(id, sample, Err(error.clone())));
        }
    }

    fn pass_on(&mut self, event: engine::Event) {
        match event {
            engine::Event::Piece { request, sample, piece } => {
                let Some(Running { index, started, .. }) = self.running.get(&request) else {
                    return;
                };
                if !started.has_token.replace(true) {
                    let waited = started.job.hold.since.elapsed().as_secs_f64();
                    self.context.assignment.metrics.first_token_seconds.observe(waited);
                }
                match started.job.claim.grow(kept_bytes(&piece) + unread_bytes(&piece)) {
                    Ok(()) => drop(started.job.events.send(Event::Piece {
                        request: *index,
                        sample,
                        piece,
                    })),
                    Err(error) => {
                        let started = Rc::clone(started);
                        self.fail(|it| Rc::ptr_eq(&it.started, &started), &error);
                    }
                }
            }
            engine::Event::Ended { request, sample, outcome } => {
                let outcome = outcome.map_err(|error| match error {
                    Error::Mask(ref cause) if cause.is::<ApiError>() => {
                        cause.downcast_ref().cloned().unwrap_or_else(ApiError::panicked)
                    }
                    // The request brought the mask.
                    Error::Mask(_) | Error::NoTokenAllowed => {
                        ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", error.to_string())
                    }
                    _ => self.context.failure(error.model_failure(), error.to_string()),
                });
                self.end(request, sample, outcome);
            }
            _ => {}
        }
    }

    fn end(&mut self, id: RequestId, sample: usize, outcome: Result<Completion, ApiError>) {
        let Some(running) = self.running.get_mut(&id) else { return };
        let (request, started) = (running.index, Rc::clone(&running.started));
        running.samples.retain(|&it| it != sample);
        if running.samples.is_empty() {
            self.running.remove(&id);
        }
        outcome
            .iter()
            .for_each(|completion| self.context.assignment.metrics.count_completion(completion));
        started.samples_left.set(started.samples_left.get() - 1);
        if started.samples_left.get() == 0 {
            self.context.count_request(&started.job.hold);
            self.context.note_memory(self.engine.model());
            self.queue.finish();
        }
        drop(started.job.events.send(Event::Ended { request, sample, outcome }));
    }
}
