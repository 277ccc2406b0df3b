//! A request's hold on a loaded model.

use std::sync::Arc;
use std::time::Instant;

use super::scheduler::{InstanceId, Need};
use super::{Models, Revision};
use crate::worker::Loaded;

/// The model stays loaded until every clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<Held>);

struct Held {
    // Dropped first, so that an unloaded model's tokenizer is gone when its memory is counted as free.
    loaded: Arc<Loaded>,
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
        loaded: Arc<Loaded>,
        since: Instant,
    ) -> Self {
        Self(Arc::new(Held { loaded, user: User { models, instance }, since }))
    }

    pub fn loaded(&self) -> &Loaded {
        &self.0.loaded
    }

    fn need(&self) -> &Need {
        &self.loaded().need
    }

    /// What clients know the model by.
    pub fn name(&self) -> &str {
        self.0.user.models.entries[self.need().model].name()
    }

    pub fn revision(&self) -> &Arc<Revision> {
        &self.loaded().revision
    }

    /// When the request first asked for the model.
    pub fn since(&self) -> Instant {
        self.0.since
    }

    /// The working memory to ask for after a call that ran out at `needed` bytes, if there is more.
    pub fn more_working(&self, needed: u64) -> Option<u64> {
        let (profile, had) = (self.revision().profile().ok()?, self.need().allotment.working_bytes);
        self.0.user.models.budget.more_working(profile, had, needed)
    }
}
