//! The requests that wait for a loaded model. A client that leaves gives up its place.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;

use crate::error::ApiError;
use crate::lock;

pub trait Abandon {
    /// Whether its client has left.
    fn is_abandoned(&self) -> bool;
}

pub struct Queue<Item> {
    capacity: usize,
    /// How many may run at once.
    parallel: usize,
    state: Mutex<State<Item>>,
    changed: Condvar,
}

struct State<Item> {
    waiting: VecDeque<Item>,
    running: usize,
    is_closed: bool,
}

impl<Item: Abandon> Queue<Item> {
    pub fn new(capacity: usize, parallel: usize) -> Self {
        let state = State { waiting: VecDeque::new(), running: 0, is_closed: false };
        Self { capacity, parallel, state: state.into(), changed: Condvar::new() }
    }

    /// They are dropped without the lock: the last lease on a model may close its queue.
    fn drop_abandoned(&self) {
        let mut state = lock(&self.state);
        let (abandoned, kept) = state.waiting.drain(..).partition(Item::is_abandoned);
        state.waiting = kept;
        drop(state);
        drop::<VecDeque<_>>(abandoned);
    }

    pub fn push(&self, job: Item) -> Result<(), ApiError> {
        self.drop_abandoned();
        let mut state = lock(&self.state);
        if state.waiting.len() + state.running >= self.capacity.saturating_add(self.parallel) {
            let message = format!("the model is busy, and its queue of {} is full", self.capacity);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        state.waiting.push_back(job);
        self.changed.notify_all();
        Ok(())
    }

    /// The jobs that can start, which count as running until [`Queue::finish`]. It waits if there
    /// is nothing to do, and `None` is the end.
    pub fn take(&self) -> Option<Vec<Item>> {
        self.drop_abandoned();
        let is_idle = |it: &State<Item>| it.waiting.is_empty() && it.running == 0;
        let waited = self.changed.wait_while(lock(&self.state), |it| is_idle(it) && !it.is_closed);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let count = state.waiting.len().min(self.parallel - state.running);
        state.running += count;
        (state.running > 0).then(|| state.waiting.drain(..count).collect())
    }

    /// For threads that share the queue, and finish what they take before they take more. `choose` gives
    /// the places of the jobs to start, in order, or else how long to wait for others.
    pub fn take_chosen(
        &self,
        choose: impl Fn(&VecDeque<Item>) -> Result<Vec<usize>, Duration>,
    ) -> Option<Vec<Item>> {
        loop {
            self.drop_abandoned();
            let waited = self
                .changed
                .wait_while(lock(&self.state), |it| it.waiting.is_empty() && !it.is_closed);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            state.waiting.front()?;
            match choose(&state.waiting) {
                Ok(places) => {
                    state.running += places.len();
                    let taken =
                        places.iter().enumerate().map(|(gone, at)| state.waiting.remove(at - gone));
                    return taken.collect();
                }
                Err(patience) => drop(self.changed.wait_timeout(state, patience)),
            }
        }
    }

    /// To be called before the client hears of the end, so that its next request finds room.
    pub fn finish(&self) {
        lock(&self.state).running -= 1;
    }

    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_all();
    }

    /// How many are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        self.drop_abandoned();
        let state = lock(&self.state);
        (state.running, state.waiting.len())
    }
}
