//! A request's hold on a loaded model.

use std::sync::Arc;
use std::time::Instant;

use super::scheduler::{InstanceId, Requirement};
use super::{Models, Revision};
use crate::worker::{Hold, WorkerHandle};

pub struct LoadedModel {
    pub need: Requirement,
    pub revision: Arc<Revision>,
    pub worker: WorkerHandle,
}

/// The model stays loaded until every clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Held>);

struct Held {
    // Dropped first, so that an unloaded model's tokenizer is gone when its memory is counted as free.
    loaded: Arc<LoadedModel>,
    user: User,
    since: Instant,
}

struct User {
    models: Arc<Models>,
    instance: InstanceId,
}

impl Drop for User {
    fn drop(&mut self) {
        self.models.release(self.instance);
    }
}

impl Lease {
    pub(super) fn new(
        models: Arc<Models>,
        instance: InstanceId,
        loaded: Arc<LoadedModel>,
        since: Instant,
    ) -> Self {
        Self(Arc::new(Held { loaded, user: User { models, instance }, since }))
    }

    pub fn loaded(&self) -> &LoadedModel {
        &self.0.loaded
    }

    fn need(&self) -> &Requirement {
        &self.loaded().need
    }

    /// What clients know the model by.
    pub fn name(&self) -> &str {
        self.0.user.models.entries[self.need().model].name()
    }

    pub fn revision(&self) -> &Arc<Revision> {
        &self.loaded().revision
    }

    /// For the request's place in a worker's queue.
    pub fn hold(&self) -> Hold {
        Hold { since: self.0.since, _lease: Box::new(self.clone()) }
    }
}
