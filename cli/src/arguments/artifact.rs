//! The arguments of every command that loads one artifact.

#![expect(unsafe_code, reason = "here the command line becomes consent to run an artifact's code")]

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use aotload::{LoadOptions, Model, Survey};
use aotload_engine::{Engine, EngineOptions};
use clap::Args;

use super::loading::{Loading, Mode, size};
use crate::export::model_cache::ExportArguments;
use crate::process::budget::with_budget;
use crate::process::crash::{self, Suspect};

#[derive(Args, Clone)]
pub struct LoadArguments {
    #[command(flatten)]
    source: ArtifactPath,

    /// The most host memory to use. Weights that do not fit are read from storage [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Loading")]
    pub memory: Option<u64>,

    /// How weights are read on their way to a GPU, or if they do not fit
    #[arg(long, value_enum, value_name = "MODE", default_value_t, help_heading = "Loading")]
    load_mode: Mode,

    #[command(flatten)]
    pub loading: Loading,

    /// The cache's package, if a name or a checkpoint was given in the artifact's place.
    #[arg(skip)]
    exported: OnceLock<Option<PathBuf>>,
}

#[derive(Args, Clone)]
#[group(required = true, multiple = false)]
// Otherwise it would come under the heading of the flags before it.
#[command(next_help_heading = None::<&str>)]
struct ArtifactPath {
    /// The .so or .pt2 file, or the folder of an unzipped .pt2
    artifact: Option<PathBuf>,

    /// torchchat's way to give the artifact
    #[arg(long, visible_alias = "aoti-package-path", value_name = "ARTIFACT")]
    dso_path: Option<PathBuf>,
}

impl LoadArguments {
    /// From now on, a name or a checkpoint stands for its package in the cache.
    pub fn export_on_demand(&self, export: &ExportArguments) -> anyhow::Result<()> {
        if self.exported.get().is_none() {
            let model = self.source.artifact.as_deref().filter(|_| self.source.dso_path.is_none());
            let package = export.package_for(model, &self.loading.device)?;
            self.exported.get_or_init(|| package);
        }
        Ok(())
    }

    pub fn artifact(&self) -> &Path {
        let ArtifactPath { artifact, dso_path } = &self.source;
        let exported = self.exported.get().and_then(Option::as_deref);
        exported.or(dso_path.as_deref()).or(artifact.as_deref()).unwrap_or(Path::new(""))
    }

    pub fn has_dso_path(&self) -> bool {
        self.source.dso_path.is_some()
    }

    /// What torchchat's command lines have in the artifact's place.
    pub fn model_name(&self) -> Option<&Path> {
        self.source.artifact.as_deref().filter(|_| self.source.dso_path.is_some())
    }

    pub fn options(&self) -> Result<LoadOptions, aotload::Error> {
        self.options_over(LoadOptions::new())
    }

    pub fn options_over(&self, others: LoadOptions) -> Result<LoadOptions, aotload::Error> {
        self.loading.apply(self.with_memory(others), self.load_mode)
    }

    fn with_memory(&self, options: LoadOptions) -> LoadOptions {
        self.memory.into_iter().fold(options, with_budget)
    }

    /// Loads the artifact with these arguments on top of `options`.
    pub fn load(&self, options: LoadOptions) -> Result<Model, aotload::Error> {
        self.loading.load(self.artifact(), self.load_mode, self.with_memory(options))
    }

    /// For another artifact, which is loaded in the same way but with its own weights.
    pub fn options_for_another(&self) -> Result<LoadOptions, aotload::Error> {
        let mut loading = self.loading.clone();
        (loading.model, loading.weights) = (None, Vec::new());
        loading.apply(self.with_memory(LoadOptions::new()), self.load_mode)
    }

    pub fn load_engine(
        &self,
        artifact: &Path,
        options: EngineOptions,
    ) -> Result<Engine, aotload_engine::Error> {
        crash::suspect(Suspect::Artifact);
        // SAFETY: the user asked us to run this file.
        let engine = unsafe { options.load(artifact) }?;
        self.loading.remark_on(engine.model().report(), self.load_mode, self.memory.is_some());
        Ok(engine)
    }

    pub fn check_operators(&self) -> Result<(), aotload::Error> {
        // SAFETY: libtorch is the user's own, and they have named the libraries of operators.
        unsafe { self.options()?.check_operators(self.artifact()) }
    }

    /// Runs the artifact's code, though no kernel. A language model's plan is that of `generate`.
    pub fn survey(&self) -> Result<Survey, aotload::Error> {
        let (options, path) = (self.options()?, self.artifact());
        crash::suspect(Suspect::Artifact);
        // SAFETY: the user asked for what only the file's own code can tell.
        let survey = |options: LoadOptions| unsafe { options.survey(path) };
        let found = survey(options.clone())?;
        if found.manifest.generation().is_none() || self.memory.is_none() {
            return Ok(found);
        }
        survey(EngineOptions::new().load_options(options).parallel(1).model_options(path))
    }
}
