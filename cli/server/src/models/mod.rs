//! The models that the operator has named, and the leases that keep them loaded.

mod budget;
mod entry;
mod lease;
mod listing;
mod profile;
mod residence;
mod scheduler;
mod source;
mod triton;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
pub use budget::Budget;
pub use entry::{Entry, Revision};
pub use lease::{Lease, LoadedModel};
pub use residence::Occupancy;
use residence::Residents;
use scheduler::Scheduler;
use scheduler::{Reason, Requirement};
pub use source::ModelSource;

use crate::error::ApiError;
use crate::failure::Failure;
use crate::kind::Kind;
use crate::loader::Loader;
use crate::metrics::Metrics;
use crate::off_thread;
use crate::worker::{Cores, Setback};

/// How often an examination or a load starts again because the model's file changed under it.
const MOST_TRIES: usize = 8;
/// Each call after the first has twice the working memory, or a file that has changed.
const MOST_CALLS: usize = 40;

/// The flags of `aotload serve` that are about the models.
#[derive(Clone, Default)]
pub struct ModelSettings {
    pub memory: Option<u64>,
    pub device_memory: Option<u64>,
    pub kv_memory: Option<u64>,
    pub reserve: Option<u64>,
    /// The most of `memory` that is set aside for bodies.
    pub most_body_bytes: u64,
    pub offload: bool,
    pub idle_timeout: Option<Duration>,
    pub trusts_inputs: bool,
    /// Whether what a call writes to a model's buffers stays for the next.
    pub is_stateful: bool,
    pub parallel: usize,
    pub queue_size: usize,
    /// The most that one model computes on.
    pub threads: usize,
    /// How many models can have that many cores at once.
    pub lanes: usize,
    /// For the only model, in place of its own.
    pub served_name: Option<String>,
}

/// What a request wants of a model.
#[derive(Clone, Copy, Default)]
pub struct ModelRequest {
    /// `None` takes any.
    pub kind: Option<Kind>,
    pub working_bytes: u64,
}

pub struct Models {
    pub entries: Vec<Entry>,
    pub settings: ModelSettings,
    pub budget: Budget,
    loader: Arc<Loader>,
    cores: Arc<Cores>,
    /// Set once the server listens.
    pub is_serving: AtomicBool,
    pub metrics: Metrics,
    /// Why no model can run on the GPU until the process ends.
    pub gpu_failure: OnceLock<String>,
    residents: Mutex<Residents>,
    emptied: tokio::sync::Notify,
}

impl Models {
    /// Examines every model, and loads none.
    pub fn new(
        sources: Vec<ModelSource>,
        loader: Loader,
        settings: ModelSettings,
    ) -> Result<Self, Failure> {
        let mut names = BTreeSet::new();
        if let Some(second) = sources.iter().find(|source| !names.insert(&source.name)) {
            let (name, path) = (&second.name, second.path.display());
            return Err(Failure::new(format!("{path} is the second model that is called {name}"))
                .with_help(
                    "a model goes by the name of its file; rename one, or give a link to it",
                ));
        }
        let mut entries =
            Vec::from_iter(sources.into_iter().map(|it| Entry::new(it, &loader, &settings)));
        let revisions = Vec::from_iter(entries.iter().map(Entry::latest));
        let profiles = Vec::from_iter(revisions.iter().map(|it| it.profile().ok()));
        let exported =
            Vec::from_iter(profiles.iter().map(|it| it.and_then(|it| it.exported_name.clone())));
        give_aliases(&mut entries, &exported, settings.served_name.clone());
        let budget = Budget::new(&settings, &profiles)?;
        (loader.release_memory)();
        Ok(Self {
            residents: Residents::new(Scheduler::new(budget.capacity, settings.idle_timeout))
                .into(),
            metrics: Metrics::new(entries.iter().map(Entry::name)),
            cores: Cores::new(settings.lanes.max(1) * settings.threads).into(),
            is_serving: false.into(),
            gpu_failure: OnceLock::new(),
            emptied: Default::default(),
            entries,
            settings,
            budget,
            loader: loader.into(),
        })
    }

    /// The index of a model. A name is only ever compared, and never taken for a path.
    pub fn find(&self, name: &str) -> Result<usize, ApiError> {
        let is_called = |it: &Entry| it.name() == name || it.alias.as_deref() == Some(name);
        self.entries.iter().position(is_called).ok_or_else(|| {
            let shown = String::from_iter(name.chars().take(200));
            let message = format!("there is no model called {shown}; {}", self.listed());
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        })
    }

    /// For OpenAI's routes. With one model, the name is not checked, and the only model of a kind needs none.
    pub fn choose(&self, name: Option<&str>, kind: Kind) -> Result<usize, ApiError> {
        // One that cannot be read may be the one that was meant.
        let may_be_meant =
            |at: &usize| !self.entries[*at].latest().profile().is_ok_and(|it| it.kind != kind);
        match name {
            _ if self.entries.len() == 1 => Ok(0),
            Some(name) => self.find(name),
            None => match Vec::from_iter((0..self.entries.len()).filter(may_be_meant))[..] {
                [only] => Ok(only),
                _ => Err(ApiError::invalid("model", format!("give a model; {}", self.listed()))),
            },
        }
    }

    /// Such as "the models are a, b".
    pub fn listed(&self) -> String {
        match &Vec::from_iter(self.entries.iter().map(Entry::name))[..] {
            [only] => format!("the model is {only}"),
            names => format!("the models are {}", names.join(", ")),
        }
    }

    /// The model's file as it is now. Whatever was loaded from an earlier one is retired.
    pub async fn revision(self: &Arc<Self>, model: usize) -> Result<Arc<Revision>, ApiError> {
        let this = Arc::clone(self);
        off_thread(move || {
            let is_loaded = this.is_loaded(model);
            let revision = this.entries[model].refresh(is_loaded, &this.loader, &this.settings);
            this.retire(Reason::Replaced, |it| it.model == model && it.revision < revision.number);
            revision
        })
        .await
    }

    /// Why the model's requests would fail, as far as that is known.
    pub fn known_failure(&self, model: usize, revision: &Revision) -> Option<Failure> {
        self.need(model, revision, ModelRequest::default())
            .err()
            .or_else(|| revision.load_failure())
    }

    fn need(
        &self,
        model: usize,
        revision: &Revision,
        wanted: ModelRequest,
    ) -> Result<Requirement, Failure> {
        let profile = revision.profile()?;
        if let Some(reason) = self.gpu_failure.get().filter(|_| profile.is_on_gpu) {
            return Err(Failure::new(reason));
        }
        let allotment =
            self.budget.allot(self.entries[model].name(), profile, wanted.working_bytes)?;
        Ok(Requirement { model, revision: revision.number, allotment })
    }

    /// Waits until the model is loaded. That may first wait for others to finish and make room.
    pub async fn lease(
        self: &Arc<Self>,
        model: usize,
        wanted: ModelRequest,
    ) -> Result<Lease, ApiError> {
        let (entry, since) = (&self.entries[model], Instant::now());
        for _ in 0..MOST_TRIES {
            let revision = self.revision(model).await?;
            let kind = revision.profile()?.kind;
            if wanted.kind.is_some_and(|it| it != kind) {
                return Err(kind.refusal(entry.name()));
            }
            let need = self.need(model, &revision, wanted)?;
            entry.is_withdrawn.store(false, Relaxed);
            if let Some(lease) = self.wait_for(need, revision, since).await? {
                return Ok(lease);
            }
        }
        Err(entry.source.keeps_changing().into())
    }

    /// Repeats a call that is set back. `call` must give up its lease once it is queued, so that the
    /// model can be loaded again with more memory.
    pub async fn call<T, Call: Future<Output = Result<T, Setback>>>(
        self: &Arc<Self>,
        model: usize,
        kind: Kind,
        call: impl Fn(Lease) -> Call,
    ) -> Result<T, ApiError> {
        let mut wanted = ModelRequest { kind: Some(kind), working_bytes: 0 };
        for _ in 0..MOST_CALLS {
            match call(self.lease(model, wanted).await?).await {
                Ok(answer) => return Ok(answer),
                Err(Setback::Retry { working_bytes }) => wanted.working_bytes = working_bytes,
                Err(Setback::Failed(error)) => return Err(error),
            }
        }
        Err(self.entries[model].source.keeps_changing().into())
    }

    /// Unloads it as soon as its requests have ended.
    pub fn withdraw(self: &Arc<Self>, model: usize) {
        self.entries[model].is_withdrawn.store(true, Relaxed);
        self.retire(Reason::Asked, |it| it.model == model);
    }

    /// An error if the GPU is lost, or if no model can be served.
    pub async fn check_health(self: &Arc<Self>) -> Result<(), ApiError> {
        if let Some(reason) = self.gpu_failure.get() {
            return Err(ApiError::unavailable("model_failed", reason));
        }
        let mut first_failure = None;
        for model in 0..self.entries.len() {
            let Some(failure) = self.known_failure(model, &*self.revision(model).await?) else {
                return Ok(());
            };
            first_failure.get_or_insert(failure);
        }
        first_failure.map_or(Ok(()), |failure| Err(failure.into()))
    }
}

/// The only model goes by the exporter's name for it. Among several, that is a second name for a
/// model if it is no other's.
fn give_aliases(entries: &mut [Entry], exported: &[Option<String>], served: Option<String>) {
    if let ([only], [exported]) = (&mut *entries, exported) {
        let name = served.or(exported.clone().filter(|_| !only.source.has_versions));
        only.alias = name.map(|name| std::mem::replace(&mut only.source.name, name));
        return;
    }
    for (at, name) in exported.iter().enumerate() {
        let is_unique = exported.iter().filter(|it| *it == name).count() == 1
            && entries.iter().all(|it| Some(it.name()) != name.as_deref());
        entries[at].alias = name.clone().filter(|_| is_unique);
    }
}
