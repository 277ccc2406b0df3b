//! The requests that wait for the model. A client that leaves gives up its place.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use aotload_engine::Request;
use axum::http::StatusCode;
use tokio::sync::mpsc::UnboundedSender;

use super::error::ApiError;
use super::language::Event;

pub struct Job {
    pub requests: Vec<Request>,
    /// The context bounds how many there can be. It closes when the client leaves.
    pub events: UnboundedSender<Event>,
}

pub struct Queue {
    capacity: usize,
    /// How many may run at once.
    parallel: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    running: usize,
    is_closed: bool,
}

impl Queue {
    pub fn new(capacity: usize, parallel: usize) -> Self {
        Self { capacity, parallel, state: Mutex::default(), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.waiting.retain(|job| !job.events.is_closed());
        state
    }

    pub fn push(&self, job: Job) -> Result<(), ApiError> {
        let mut state = self.lock();
        if state.is_closed {
            return Err(ApiError::unavailable("shutting_down", "the server is shutting down"));
        } else if state.waiting.len() + state.running >= self.capacity.saturating_add(self.parallel)
        {
            let message = format!("the model is busy, and its queue of {} is full", self.capacity);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        state.waiting.push_back(job);
        self.changed.notify_one();
        Ok(())
    }

    /// The jobs that can start, which count as running until [`Queue::finish`]. It waits if there
    /// is nothing to do, and `None` is the end.
    pub fn take(&self) -> Option<Vec<Job>> {
        let is_idle = |it: &State| it.waiting.is_empty() && it.running == 0;
        let waited = self.changed.wait_while(self.lock(), |it| is_idle(it) && !it.is_closed);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let count = state.waiting.len().min(self.parallel - state.running);
        state.running += count;
        (state.running > 0).then(|| state.waiting.drain(..count).collect())
    }

    pub fn finish(&self) {
        self.lock().running -= 1;
    }

    pub fn close(&self) {
        self.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// How many are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.lock();
        (state.running, state.waiting.len())
    }
}
