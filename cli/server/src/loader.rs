//! Examines and loads the operator's artifacts, within what is allotted to each.

#![expect(unsafe_code, reason = "the operator has named these artifacts, and so vouches for them")]

use std::path::Path;

use aotload::{Inspection, LoadOptions, LoadReport, Model, Survey};
use aotload_engine::{Engine, EngineOptions, MemoryEstimate};
use aotload_text::EncoderTokenizer;

use crate::failure::Failure;

pub struct Loader {
    /// For a language model.
    pub engine: EngineOptions,
    /// For any other, with its input checks on.
    pub model: LoadOptions,
    /// Tells the operator what is remarkable about a load.
    pub on_load: fn(&LoadReport),
    /// Gives the memory of a model that was dropped back to the system.
    pub release_memory: fn(),
}

/// What can be known of an artifact without loading it.
pub struct Examination {
    pub inspection: Inspection,
    pub survey: Survey,
    pub engine_memory: Option<MemoryEstimate>,
    /// The size of its tokenizer's file, or 0.
    pub tokenizer_bytes: u64,
    /// What a load pins, if it is to a GPU.
    pub ring_bytes: u64,
    /// What it needs with every matrix read from storage, apart from its tokenizer and its KV cache.
    pub least_bytes: Option<u64>,
}

/// What one load may take, in bytes. `None` is the loader's or the engine's own default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub kv_memory: Option<u64>,
    /// Set if its weights are to be read from storage as far as they exceed this.
    pub memory: Option<u64>,
    /// For a model on the CPU.
    pub working_memory: Option<u64>,
    pub reserve: Option<u64>,
    /// These two are for one on a GPU.
    pub device_memory: Option<u64>,
    pub offload: bool,
    pub threads: Option<usize>,
}

impl Limits {
    /// For one of several copies of a model, each of which has so many threads.
    pub fn shared_by(self, copies: usize, threads: usize) -> Self {
        let share = |bytes: Option<u64>| bytes.map(|it| it / copies as u64);
        Self {
            working_memory: share(self.working_memory),
            reserve: share(self.reserve),
            device_memory: share(self.device_memory),
            threads: (copies > 1).then_some(threads),
            ..self
        }
    }

    fn apply(&self, options: LoadOptions) -> LoadOptions {
        let options = self.memory.into_iter().fold(options, LoadOptions::memory);
        let options = self.threads.into_iter().fold(options, LoadOptions::threads);
        let options = self.device_memory.into_iter().fold(options, LoadOptions::device_memory);
        self.reserve.into_iter().fold(options, LoadOptions::reserve).offload(self.offload)
    }
}

impl Loader {
    /// For that one of a package's models.
    pub(crate) fn choosing(&self, model: Option<&str>) -> Self {
        let choose = |options| model.into_iter().fold(options, LoadOptions::model);
        Self {
            engine: self.engine.clone().map_load_options(choose),
            model: choose(self.model.clone()),
            ..*self
        }
    }

    pub(crate) fn examine(&self, artifact: &Path) -> Result<Examination, Failure> {
        let inspection = self.model.inspect(artifact)?;
        // SAFETY: the operator trusts the file.
        let survey = unsafe { self.model.survey(artifact) }?;
        let generation = survey.manifest.generation();
        // If a language model has none that can be read, its load says so.
        let tokenizer = generation.and_then(|_| self.engine.tokenizer_files(artifact).ok()?);
        let own = survey.manifest.encoding().and_then(|_| self.encoders_tokenizer(artifact).ok());
        Ok(Examination {
            engine_memory: generation.and_then(|it| MemoryEstimate::of(it, &self.engine)),
            tokenizer_bytes: tokenizer.map(|it| it.bytes()).or(own.map(|it| it.len())).unwrap_or(0)
                as u64,
            ring_bytes: self.model.ring_bytes(),
            least_bytes: survey
                .plan
                .as_ref()
                .ok()
                .map(|it| it.least_budget_bytes + self.engine.first_logits_bytes()),
            inspection,
            survey,
        })
    }

    pub(crate) fn load_engine(&self, artifact: &Path, limits: &Limits) -> Result<Engine, Failure> {
        let options = self.engine.clone().map_load_options(|it| limits.apply(it));
        let options = limits.kv_memory.into_iter().fold(options, EngineOptions::kv_memory);
        // SAFETY: the operator trusts the file.
        Ok(unsafe { options.load(artifact) }.inspect(|it| self.finish(it.model(), limits))?)
    }

    pub(crate) fn load_model(&self, artifact: &Path, limits: &Limits) -> Result<Model, Failure> {
        let options = limits.apply(self.model.clone());
        // SAFETY: the operator trusts the file, and the clients too if their inputs go unchecked.
        Ok(unsafe { options.load(artifact) }.inspect(|model| self.finish(model, limits))?)
    }

    pub(crate) fn load_encoder(
        &self,
        artifact: &Path,
        limits: &Limits,
    ) -> Result<(Model, EncoderTokenizer), Failure> {
        let tokenizer = EncoderTokenizer::new(
            &self.encoders_tokenizer(artifact)?,
            format!("in {}", artifact.display()),
        );
        let tokenizer = tokenizer.map_err(|error| Failure::new(error.to_string()))?;
        let options = limits.apply(self.model.clone()).check_inputs(false);
        // SAFETY: the operator trusts the file, and the server keeps each call within its manifest.
        Ok((
            unsafe { options.load(artifact) }.inspect(|model| self.finish(model, limits))?,
            tokenizer,
        ))
    }

    fn encoders_tokenizer(&self, artifact: &Path) -> Result<Vec<u8>, Failure> {
        let lacking = || Failure::new(format!("{} has no tokenizer", artifact.display()));
        self.model.attachments(artifact)?.remove("tokenizer.json").ok_or_else(lacking)
    }

    fn finish(&self, model: &Model, limits: &Limits) {
        limits.working_memory.inspect(|&bytes| model.limit_working_memory(bytes));
        (self.on_load)(model.report());
    }
}
