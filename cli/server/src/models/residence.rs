//! Carries out what the scheduler decides: starts loads, hands out leases and unloads.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokio::sync::oneshot;

use super::budget::Size;
use super::scheduler::{Action, InstanceId, Need, Reason, Scheduler};
use super::{Failure, Lease, Limits, Models, Revision};
use crate::error::ApiError;
use crate::lock;
use crate::worker::{self, Loaded};

type Reply = oneshot::Sender<Result<Lease, ApiError>>;

pub struct Residents {
    scheduler: Scheduler<Arc<Ticket>, Arc<Loaded>>,
    is_closing: bool,
}

impl Residents {
    pub(super) fn new(scheduler: Scheduler<Arc<Ticket>, Arc<Loaded>>) -> Self {
        Self { scheduler, is_closing: false }
    }
}

/// A request that waits for its model.
pub(super) struct Ticket {
    revision: Arc<Revision>,
    since: Instant,
    reply: Mutex<Option<Reply>>,
}

impl Ticket {
    /// `None` tells the request to look at the file again.
    fn answer(&self, outcome: Option<Result<Lease, ApiError>>) {
        let reply = lock(&self.reply).take();
        drop(reply.zip(outcome).map(|(reply, outcome)| reply.send(outcome)));
    }

    fn is_abandoned(&self) -> bool {
        lock(&self.reply).as_ref().is_none_or(Reply::is_closed)
    }
}

/// When a request stops waiting, those that were held back for its sake can go on.
struct Waiting<'a>(&'a Arc<Models>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.change(|_| ());
    }
}

/// What is loaded and who waits, for `/metrics`.
pub struct Occupancy {
    pub loaded: Vec<Arc<Loaded>>,
    pub waiting: usize,
    pub allotted: Size,
}

impl Models {
    /// What follows from a change is done without the lock, as dropping a lease takes that again.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Residents) -> T) -> T {
        let mut residents = lock(&self.residents);
        residents.scheduler.waiting.retain(|it| !it.ticket.is_abandoned());
        let outcome = change(&mut residents);
        let is_closing = residents.is_closing;
        let actions = residents.scheduler.next_actions(is_closing);
        if is_closing && residents.scheduler.is_empty() {
            self.emptied.notify_one();
        }
        drop(residents);
        actions.into_iter().for_each(|action| self.carry_out(action));
        outcome
    }

    fn carry_out(self: &Arc<Self>, action: Action<Arc<Ticket>, Arc<Loaded>>) {
        match action {
            Action::Grant(waiter, id, loaded) => {
                self.metrics.count_lease(waiter.need.model, !waiter.has_waited);
                let lease = Lease::new(Arc::clone(self), id, loaded, waiter.ticket.since);
                waiter.ticket.answer(Some(Ok(lease)));
            }
            Action::Load { id, need, ticket, is_alone_on_gpu } => {
                let mut limits = need.allotment.limits;
                // Rather than be slow, a model that could fit makes others leave.
                limits.offload &= is_alone_on_gpu;
                let revision = Arc::clone(&ticket.revision);
                worker::spawn(Load { models: Arc::clone(self), id, need, revision, limits });
            }
            Action::Refuse(waiter) => {
                let name = self.entries[waiter.need.model].name();
                let message = format!("{name} does not fit beside the models that hold a state");
                waiter.ticket.answer(Some(Err(ApiError::unavailable("out_of_memory", message))));
            }
            Action::Unload { model, loaded, reason, has_state } => {
                if has_state && reason == Reason::Replaced {
                    log::warn!(
                        "{} is loaded afresh, and its state is lost",
                        self.entries[model].name()
                    );
                }
                self.metrics.count_unload(model, reason);
                Loaded::close(loaded);
            }
        }
    }

    /// `None` if the request should look at the file again.
    pub(super) async fn wait_for(
        self: &Arc<Self>,
        need: Need,
        revision: Arc<Revision>,
        since: Instant,
    ) -> Result<Option<Lease>, ApiError> {
        // It is dropped after the receiver, by which the scheduler sees that the client has left.
        let _waiting = Waiting(self);
        let answer = self.enqueue(need, revision, since)?;
        answer.await.ok().transpose()
    }

    fn enqueue(
        self: &Arc<Self>,
        need: Need,
        revision: Arc<Revision>,
        since: Instant,
    ) -> Result<oneshot::Receiver<Result<Lease, ApiError>>, ApiError> {
        let (reply, answer) = oneshot::channel();
        let places = self.settings.queue_size.saturating_add(self.settings.parallel);
        self.change(|Residents { scheduler, is_closing }| {
            if *is_closing {
                return Err(ApiError::unavailable("shutting_down", "the server is shutting down"));
            } else if scheduler.waiting.iter().filter(|it| it.need.model == need.model).count()
                >= places
            {
                let message = format!("{places} requests are waiting for the model to load");
                return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
            }
            scheduler
                .enqueue(need, Arc::new(Ticket { revision, since, reply: Some(reply).into() }));
            Ok(answer)
        })
    }

    pub(super) fn release(self: &Arc<Self>, id: InstanceId) {
        self.change(|it| it.scheduler.release(id));
    }

    pub(super) fn retire(self: &Arc<Self>, reason: Reason, is_chosen: impl Fn(&Need) -> bool) {
        self.change(|it| it.scheduler.retire(reason, |_, need| is_chosen(need)));
    }

    pub(super) fn is_loaded(&self, model: usize) -> bool {
        lock(&self.residents).scheduler.all_loaded().any(|(need, _)| need.model == model)
    }

    pub fn occupancy(self: &Arc<Self>) -> Occupancy {
        self.change(|Residents { scheduler, .. }| Occupancy {
            loaded: scheduler.all_loaded().map(|(_, loaded)| Arc::clone(loaded)).collect(),
            waiting: scheduler.waiting.len(),
            allotted: scheduler.used(),
        })
    }

    /// Never ends.
    pub async fn unload_idle(self: Arc<Self>, timeout: Duration) {
        loop {
            tokio::time::sleep((timeout / 4).min(Duration::from_secs(1))).await;
            self.change(|_| ());
        }
    }

    /// Refuses new requests from now on.
    pub fn close(self: &Arc<Self>) {
        self.change(|it| it.is_closing = true);
    }

    /// Ends after [`Models::close`], once every request has ended and every model is unloaded.
    pub async fn closed(&self) {
        self.emptied.notified().await;
    }
}

/// One load, as its thread sees it. It must end in `failed`, or in `loaded` and then `unloaded`.
#[derive(Clone)]
pub struct Load {
    pub models: Arc<Models>,
    id: InstanceId,
    pub need: Need,
    pub revision: Arc<Revision>,
    pub limits: Limits,
}

impl Load {
    pub fn is_stale(&self) -> bool {
        !self.models.entries[self.need.model].is_unchanged_since(&self.revision)
    }

    pub fn loaded(&self, loaded: Loaded, duration: Duration) {
        self.revision.note_load(None);
        self.models.metrics.count_load(self.need.model, Some(duration));
        self.models.change(|it| it.scheduler.loaded(self.id, Arc::new(loaded)));
    }

    /// `None` if the file has changed.
    pub fn failed(&self, failure: Option<Failure>) {
        let could_offload = self.need.allotment.limits.offload && !self.limits.offload;
        let lacking = failure.as_ref().and_then(|it| it.lacking_device_bytes);
        let lacking = lacking.filter(|&it| it < u64::MAX || could_offload);
        let refused = self.models.change(|it| it.scheduler.failed(self.id, lacking));
        if failure.is_some() && !refused.is_empty() {
            // The only model's first failure is the command's own error.
            let name = self.models.entries[self.need.model].name();
            let is_logged = self.models.entries.len() > 1 || self.id > 1;
            failure.iter().filter(|_| is_logged).for_each(|it| log::error!("loading {name}: {it}"));
            self.revision.note_load(failure.as_ref());
            self.models.metrics.count_load(self.need.model, None);
        }
        for waiter in refused {
            waiter.ticket.answer(failure.clone().map(|failure| Err(failure.into())));
        }
    }

    /// For a model that cannot be trusted to run again. The next request loads it afresh.
    pub fn retire(&self) {
        self.models.change(|it| it.scheduler.retire(Reason::Replaced, |id, _| id == self.id));
    }

    /// Keeps it loaded from now on.
    pub fn note_state(&self) {
        self.models.change(|it| it.scheduler.note_state(self.id));
    }

    pub fn unloaded(&self) {
        self.models.change(|it| it.scheduler.unloaded(self.id));
    }
}
