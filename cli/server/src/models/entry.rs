//! A model that the operator has named, whether it is loaded or not.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use aotload::DType;
use tokio::sync::OnceCell;

use super::profile::Profile;
use super::source::{ModelSource, Snapshot};
use super::{MOST_TRIES, ModelSettings};
use crate::failure::Failure;
use crate::loader::Loader;
use crate::lock;

/// A file that cannot be examined is tried again after this, since the cause may lie outside it.
const RETRY: Duration = Duration::from_secs(5);

pub struct Entry {
    pub source: ModelSource,
    /// Its other name, which the exporter has noted in the package.
    pub alias: Option<String>,
    /// Whether a client has unloaded it, and nobody has asked for it since.
    pub is_withdrawn: AtomicBool,
    latest: Mutex<Arc<Revision>>,
    /// Held while the file is examined, which takes too long for `latest`.
    refreshing: Mutex<()>,
}

/// A model's file as it was at one time.
pub struct Revision {
    /// Higher is later.
    pub number: u64,
    seen: Instant,
    snapshot: Option<Snapshot>,
    profile: Result<Profile, Failure>,
    /// Why it failed to load when that was last tried, or is expected to.
    load_failure: Mutex<Option<Failure>>,
    /// The position, type and rank of each output, which only a call shows.
    pub outputs: OnceLock<Vec<(usize, DType, usize)>>,
    /// Set once a call has been made only to see them, which is not repeated if it fails.
    pub trial: OnceCell<()>,
}

impl Entry {
    pub fn new(source: ModelSource, loader: &Loader, settings: &ModelSettings) -> Self {
        let latest = Arc::new(Revision::new(0, &source, loader, settings)).into();
        Self {
            source,
            alias: None,
            is_withdrawn: false.into(),
            latest,
            refreshing: Mutex::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.source.name
    }

    /// As it was last seen.
    pub fn latest(&self) -> Arc<Revision> {
        Arc::clone(&lock(&self.latest))
    }

    /// Looks at the file. If it `is_loaded`, a model outlives the deletion of its file.
    pub fn refresh(
        &self,
        is_loaded: bool,
        loader: &Loader,
        settings: &ModelSettings,
    ) -> Arc<Revision> {
        let _refreshing = lock(&self.refreshing);
        let latest = self.latest();
        let is_trusted = latest.profile.is_ok() || latest.seen.elapsed() < RETRY;
        let is_same = match self.source.snapshot() {
            Ok(now) => is_trusted && latest.snapshot == Some(now),
            Err(_) => is_loaded && latest.profile.is_ok() && self.source.config().is_ok(),
        };
        if !is_same {
            *lock(&self.latest) =
                Revision::new(latest.number + 1, &self.source, loader, settings).into();
        }
        self.latest()
    }

    pub fn is_unchanged_since(&self, revision: &Revision) -> bool {
        self.source.snapshot().ok() == revision.snapshot
    }
}

impl Revision {
    /// An examination opens the file several times, so a rename meanwhile would mix two artifacts.
    fn new(number: u64, source: &ModelSource, loader: &Loader, settings: &ModelSettings) -> Self {
        let tries = (0..MOST_TRIES).map(|_| Self::of(number, source.snapshot(), loader, settings));
        let mut settled = tries.filter(|it| it.snapshot == source.snapshot().ok());
        let restless = || Self::of(number, Err(source.keeps_changing()), loader, settings);
        let revision = settled.next().unwrap_or_else(restless);
        if let Some(ignored) = revision
            .profile()
            .ok()
            .map(|it| it.ignored_settings.join(", "))
            .filter(|it| !it.is_empty())
        {
            log::warn!(
                "these settings in the config.pbtxt of {} have no effect: {ignored}",
                source.name
            );
        }
        revision
    }

    fn of(
        number: u64,
        snapshot: Result<Snapshot, Failure>,
        loader: &Loader,
        settings: &ModelSettings,
    ) -> Self {
        let mut problem = None;
        let profile = snapshot.as_ref().map_err(Failure::clone).and_then(|snapshot| {
            let found = loader.choosing(snapshot.model.as_deref()).examine(&snapshot.path)?;
            problem = found.inspection.problems.first().map(Failure::from);
            Profile::of(&found, snapshot, settings)
        });
        let (snapshot, load_failure) = (snapshot.ok(), problem.into());
        Self {
            number,
            seen: Instant::now(),
            snapshot,
            profile,
            load_failure,
            outputs: OnceLock::new(),
            trial: OnceCell::new(),
        }
    }

    pub fn profile(&self) -> Result<&Profile, Failure> {
        self.profile.as_ref().map_err(Failure::clone)
    }

    pub fn version(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|it| it.version.as_str())
    }

    pub fn load_failure(&self) -> Option<Failure> {
        lock(&self.load_failure).clone()
    }

    pub fn note_load(&self, failure: Option<&Failure>) {
        *lock(&self.load_failure) = failure.filter(|it| !it.is_passing).cloned();
    }
}
