//! Loads the server's models as the flags say, within what the server allots to each.

use std::path::Path;

use anyhow::Result;
use aotload::{LoadOptions, Model};
use aotload_engine::Engine;
use aotload_server::{Examination, Failure, Limits, Loader};

use super::allocator;
use crate::check_arguments::CheckArguments;
use crate::failure::help_for;
use crate::language_arguments::LanguageArguments;
use crate::template_arguments::TemplateArguments;

pub struct FlagLoader {
    pub language: LanguageArguments,
    pub template: TemplateArguments,
    pub checks: CheckArguments,
    pub parallel: usize,
    pub is_for_one_model: bool,
    pub has_memory_limit: bool,
}

impl FlagLoader {
    fn flags(&self, artifact: &Path, limits: &Limits) -> LanguageArguments {
        let mut flags = self.language.clone();
        (flags.load, flags.kv_memory) = (flags.load.for_artifact(artifact), limits.kv_memory);
        // For a lone model on the CPU, a GPU's flag is a mistake that the load should remark on.
        let is_on_cpu = limits.reserve.is_none();
        if !(is_on_cpu && self.is_for_one_model && !self.has_memory_limit) {
            let loading = &mut flags.load.loading;
            (loading.device_memory, loading.reserve) = (limits.device_memory, limits.reserve);
            loading.offload = limits.offload;
        }
        flags
    }

    fn try_examine(&self, artifact: &Path) -> Result<Examination> {
        let mut flags = self.language.clone();
        flags.load = flags.load.for_artifact(artifact);
        let options = flags.load.options()?;
        Ok(Examination {
            inspection: options.inspect(artifact)?,
            survey: flags.load.survey()?,
            // If a language model has none that can be read, its load says so.
            tokenizer_bytes: flags.tokenizer_files().map_or(0, |it| it.bytes() as u64),
            ring_bytes: options.ring_bytes(),
        })
    }

    fn try_engine(&self, artifact: &Path, limits: &Limits) -> Result<Engine> {
        let (mut engine, tokenizer) =
            self.flags(artifact, limits).load_found_with_tokenizer(self.parallel, true)?;
        // A lone model's is named in the server's first line.
        if !self.is_for_one_model {
            self.language.name_if_found(&tokenizer);
        }
        if let Some(template) = self.template.find(&tokenizer)? {
            engine.set_chat_template(template);
        }
        limits.working_memory.inspect(|&bytes| engine.model().limit_working_memory(bytes));
        Ok(engine)
    }
}

impl Loader for FlagLoader {
    fn examine(&self, artifact: &Path) -> Result<Examination, Failure> {
        self.try_examine(artifact).map_err(|error| failure_of(&error))
    }

    fn load_engine(&self, artifact: &Path, limits: &Limits) -> Result<Engine, Failure> {
        self.try_engine(artifact, limits).map_err(|error| failure_of(&error))
    }

    fn load_model(&self, artifact: &Path, limits: &Limits) -> Result<Model, Failure> {
        let options = self
            .language
            .sampling()
            .seed
            .into_iter()
            .fold(self.checks.options(), LoadOptions::seed);
        let model = self
            .flags(artifact, limits)
            .load
            .load(options)
            .map_err(|error| Failure::from(&error))?;
        limits.working_memory.inspect(|&bytes| model.limit_working_memory(bytes));
        Ok(model)
    }

    fn release_memory(&self) {
        allocator::release_free_pages();
    }
}

fn failure_of(error: &anyhow::Error) -> Failure {
    let failure =
        help_for(error).into_iter().fold(Failure::new(format!("{error:#}")), Failure::with_help);
    let kind = (error.downcast_ref().map(aotload::Error::kind))
        .or_else(|| error.downcast_ref().and_then(aotload_engine::Error::model_failure));
    kind.into_iter().fold(failure, Failure::caused_by)
}
