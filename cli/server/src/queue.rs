//! The requests that wait for the model. A client that leaves gives up its place.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use aotload_engine::Generated;
use axum::http::StatusCode;
use tokio::sync::mpsc::UnboundedSender;

use super::error::ApiError;
use super::request::Completion;

pub struct Job {
    pub completion: Completion,
    /// The context bounds how many there can be. It closes when the client leaves.
    pub events: UnboundedSender<Event>,
}

pub enum Event {
    Text(String),
    Ended(Result<Generated, ApiError>),
}

pub struct Queue {
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    is_running: bool,
    is_closed: bool,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::default(), changed: Condvar::new() }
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
        } else if state.waiting.len() + usize::from(state.is_running) > self.capacity {
            let message = format!("the model is busy, and its queue of {} is full", self.capacity);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        state.waiting.push_back(job);
        self.changed.notify_one();
        Ok(())
    }

    /// Waits for the next job, which counts as running until [`Queue::finish`]. `None` is the end.
    pub fn take(&self) -> Option<Job> {
        let waited =
            self.changed.wait_while(self.lock(), |it| it.waiting.is_empty() && !it.is_closed);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiting.pop_front().inspect(|_| state.is_running = true)
    }

    pub fn finish(&self) {
        self.lock().is_running = false;
    }

    pub fn close(&self) {
        self.lock().is_closed = true;
        self.changed.notify_one();
    }

    /// How many are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.lock();
        (state.is_running.into(), state.waiting.len())
    }
}
