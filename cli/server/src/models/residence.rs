//! Carries out what the scheduler decides: starts loads, hands out leases and unloads.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aotload_engine::Encoder;
use axum::http::StatusCode;
use tokio::sync::oneshot;

use super::budget::Size;
use super::scheduler::{Action, InstanceId, Reason, Requirement, Scheduler};
use super::{Lease, LoadedModel, Models, Revision};
use crate::error::ApiError;
use crate::failure::Failure;
use crate::loader::Limits;
use crate::lock;
use crate::metrics::ModelMetrics;
use crate::worker::{self, Assignment, Interface, LoadObserver, Supervisor, WorkerHandle};

type Reply = oneshot::Sender<Result<Lease, ApiError>>;

pub struct Residents {
    scheduler: Scheduler<Arc<Ticket>, Arc<LoadedModel>>,
    is_closing: bool,
}

impl Residents {
    pub(super) fn new(scheduler: Scheduler<Arc<Ticket>, Arc<LoadedModel>>) -> Self {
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
    pub loaded: Vec<Arc<LoadedModel>>,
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

    fn carry_out(self: &Arc<Self>, action: Action<Arc<Ticket>, Arc<LoadedModel>>) {
        match action {
            Action::Grant(waiter, id, loaded) => {
                self.metrics.models[waiter.need.model].leases[usize::from(waiter.has_waited)].inc();
                let lease = Lease::new(Arc::clone(self), id, loaded, waiter.ticket.since);
                waiter.ticket.answer(Some(Ok(lease)));
            }
            Action::Load { id, need, ticket, is_alone_on_gpu } => {
                let mut limits = need.allotment.limits;
                // Rather than be slow, a model that could fit makes others leave.
                limits.offload &= is_alone_on_gpu;
                let revision = Arc::clone(&ticket.revision);
                let load = Load { models: Arc::clone(self), id, need, revision, limits };
                match load.assignment() {
                    Ok(assignment) => worker::spawn(assignment, &load),
                    Err(failure) => load.failed(Some(failure)),
                }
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
                self.metrics.models[model].unloads[reason as usize].inc();
                // All else is dropped first, so that its thread can give that memory back too.
                let close = loaded.worker.closer();
                drop(loaded);
                close();
            }
        }
    }

    /// `None` if the request should look at the file again.
    pub(super) async fn wait_for(
        self: &Arc<Self>,
        need: Requirement,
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
        need: Requirement,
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

    pub(super) fn retire(
        self: &Arc<Self>,
        reason: Reason,
        is_chosen: impl Fn(&Requirement) -> bool,
    ) {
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

/// One load, which its worker reports to.
#[derive(Clone)]
struct Load {
    models: Arc<Models>,
    id: InstanceId,
    need: Requirement,
    revision: Arc<Revision>,
    limits: Limits,
}

impl Load {
    fn name(&self) -> &str {
        self.models.entries[self.need.model].name()
    }

    fn metrics(&self) -> &ModelMetrics {
        &self.models.metrics.models[self.need.model]
    }

    fn assignment(&self) -> Result<Assignment, Failure> {
        let (Models { settings, loader, cores, .. }, profile) =
            (&*self.models, self.revision.profile()?);
        // Weights that come from storage are read for one call at a time.
        let instances = if self.limits.memory.is_some() { 1 } else { profile.instances };
        let threads = (settings.threads / instances).max(1);
        Ok(Assignment {
            name: self.name().into(),
            path: profile.path.clone(),
            kind: profile.kind,
            signature: profile.signature.clone(),
            instances,
            threads,
            is_stateful: settings.is_stateful,
            queue_size: settings.queue_size,
            limits: self.limits.shared_by(instances, threads),
            loader: loader.choosing(profile.model.as_deref()),
            cores: (!profile.is_on_gpu).then(|| Arc::clone(cores)),
            metrics: self.metrics().clone(),
        })
    }
}

impl LoadObserver for Load {
    fn is_stale(&self) -> bool {
        !self.models.entries[self.need.model].is_unchanged_since(&self.revision)
    }

    fn loaded(&self, worker: WorkerHandle, duration: Duration) {
        self.revision.note_load(None);
        self.metrics().loads[0].inc();
        self.metrics().load_seconds.observe(duration.as_secs_f64());
        if let Interface::Language { encoder, .. } = &worker.interface {
            remark_on(self.name(), encoder, self.models.is_serving.load(Relaxed));
        }
        let loaded = LoadedModel { need: self.need, revision: Arc::clone(&self.revision), worker };
        self.models.change(|it| it.scheduler.loaded(self.id, Arc::new(loaded)));
    }

    fn failed(&self, failure: Option<Failure>) {
        let could_offload = self.need.allotment.limits.offload && !self.limits.offload;
        let lacking = failure.as_ref().and_then(|it| it.lacking_device_bytes);
        let lacking = lacking.filter(|&it| it < u64::MAX || could_offload);
        let refused = self.models.change(|it| it.scheduler.failed(self.id, lacking));
        if failure.is_some() && !refused.is_empty() {
            // Until then, a failure is the command's own error.
            if let (Some(failure), true) = (&failure, self.models.is_serving.load(Relaxed)) {
                log::error!("loading {}: {failure}", self.name());
            }
            self.revision.note_load(failure.as_ref());
            self.metrics().loads[1].inc();
        }
        for waiter in refused {
            waiter.ticket.answer(failure.clone().map(|failure| Err(failure.into())));
        }
    }

    fn unloaded(&self) {
        self.models.change(|it| it.scheduler.unloaded(self.id));
    }
}

impl Supervisor for Load {
    fn retire(&self) {
        self.models.change(|it| it.scheduler.retire(Reason::Replaced, |id, _| id == self.id));
    }

    fn note_state(&self) {
        self.models.change(|it| it.scheduler.note_state(self.id));
    }

    fn note_poisoned_gpu(&self, reason: String) -> &str {
        self.models.gpu_failure.get_or_init(|| reason)
    }

    fn more_working(&self, needed: u64) -> Option<u64> {
        let (profile, had) = (self.revision.profile().ok()?, self.need.allotment.working_bytes);
        self.models.budget.more_working(
            profile,
            had,
            needed.saturating_mul(profile.instances as u64),
        )
    }
}

/// Before it `is_serving`, the server's first line names the tokenizer.
fn remark_on(name: &str, encoder: &Encoder, is_serving: bool) {
    // A wrong one gives gibberish, and no other clue. The name of a package's own is no path.
    if let Ok(tokenizer) = encoder.tokenizer()
        && is_serving
        && Path::new(tokenizer.name()).exists()
    {
        log::warn!("the tokenizer is {}", tokenizer.name());
    }
    if let Err(aotload_engine::Error::Text(error)) = encoder.template()
        && !matches!(*error, aotload_text::Error::NoTemplate)
    {
        log::warn!("{name} takes only plain text: {error}");
    }
}
