//! The thread that owns the model.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use aotload::ErrorKind;
use aotload_engine::{self as engine, Engine, Error, RequestId};
use tokio::sync::mpsc::UnboundedSender;

use super::Server;
use super::error::ApiError;
use super::language::Event;
use super::queue::Job;

pub(super) struct Worker<'a> {
    engine: Engine,
    server: &'a Server,
    running: BTreeMap<RequestId, Running>,
}

struct Running {
    index: usize,
    samples_left: usize,
    /// Shared by the requests of a job.
    events: Rc<UnboundedSender<Event>>,
}

impl<'a> Worker<'a> {
    pub fn new(engine: Engine, server: &'a Server) -> Self {
        Self { engine, server, running: BTreeMap::new() }
    }

    pub fn answer_all(&mut self) {
        while let Some(jobs) = self.server.queue.take() {
            jobs.into_iter().for_each(|job| self.start(job));
            let abandoned = self.running.iter().filter(|(_, it)| it.events.is_closed());
            abandoned.for_each(|(&request, _)| self.engine.cancel(request));
            match panic::catch_unwind(AssertUnwindSafe(|| self.engine.step())) {
                Ok(events) => events.into_iter().for_each(|event| self.pass_on(event)),
                Err(_) => self.running.keys().for_each(|&request| self.engine.cancel(request)),
            }
        }
    }

    fn start(&mut self, Job { requests, events }: Job) {
        let (events, mut added) = (Rc::new(events), Vec::new());
        for (index, request) in requests.into_iter().enumerate() {
            let running = Running { index, samples_left: request.samples, events: events.clone() };
            match self.engine.add(request) {
                Ok(id) => added.push((id, running)),
                Err(error) => {
                    added.iter().for_each(|(id, _)| self.engine.cancel(*id));
                    self.server.queue.finish();
                    let error = error.with_name(self.engine.name());
                    return drop(events.send(Event::Refused { request: index, error }));
                }
            }
        }
        self.running.extend(added);
    }

    fn pass_on(&mut self, event: engine::Event) {
        let id = event.request();
        let Some(running) = self.running.get_mut(&id) else { return };
        let (request, events) = (running.index, Rc::clone(&running.events));
        match event {
            engine::Event::Piece { sample, piece, .. } => {
                drop(events.send(Event::Piece { request, sample, piece }));
            }
            engine::Event::Ended { sample, outcome, .. } => {
                running.samples_left -= 1;
                if running.samples_left == 0 {
                    self.running.remove(&id);
                }
                self.server.metrics.record(self.engine.model(), outcome.as_ref().ok());
                // Before the client hears of it, so that its next request finds room.
                if Rc::strong_count(&events) == 1 {
                    self.server.queue.finish();
                }
                let outcome = outcome.map_err(|error| self.failure(&error));
                drop(events.send(Event::Ended { request, sample, outcome }));
            }
            _ => {}
        }
    }

    fn failure(&self, error: &Error) -> ApiError {
        let message = error.to_string();
        log::error!("{message}");
        match error.model_failure() {
            Some(ErrorKind::OutOfMemory { .. }) => ApiError::unavailable("out_of_memory", message),
            Some(ErrorKind::GpuPoisoned(_) | ErrorKind::FileChanged) => {
                ApiError::unavailable("model_failed", self.server.failure.get_or_init(|| message))
            }
            _ => ApiError::internal(message),
        }
    }
}
