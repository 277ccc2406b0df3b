//! How an engine is made.

use std::path::{Path, PathBuf};

use aotload::{LoadOptions, Model};
use aotload_text::{ChatTemplate, Tokenizer, TokenizerFiles};

use crate::generation_config::GenerationConfig;
use crate::language_model::{Format, LanguageModel};
use crate::{Engine, Error, Result};

/// The most tokens of prompts in one step, by default.
pub const PREFILL_CHUNK: u32 = 128;

/// The settings of an [`Engine`].
#[derive(Clone, Debug)]
pub struct EngineOptions {
    load: LoadOptions,
    tokenizer: Option<PathBuf>,
    chat_template: Option<PathBuf>,
    pub(crate) parallel: usize,
    pub(crate) kv_memory: Option<u64>,
    pub(crate) prefill_chunk: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            load: LoadOptions::new(),
            tokenizer: None,
            chat_template: None,
            parallel: 8,
            kv_memory: None,
            prefill_chunk: PREFILL_CHUNK as usize,
        }
    }
}

impl EngineOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device, the threads and whatever else the load needs.
    pub fn load_options(mut self, options: LoadOptions) -> Self {
        self.load = options;
        self
    }

    /// A tokenizer's file or folder. By default, the package's own or the one beside it.
    pub fn tokenizer(mut self, path: impl Into<PathBuf>) -> Self {
        self.tokenizer = Some(path.into());
        self
    }

    /// `llama2`, `llama3`, `chatml` or a Jinja file. By default, the model's own.
    pub fn chat_template(mut self, name_or_path: impl Into<PathBuf>) -> Self {
        self.chat_template = Some(name_or_path.into());
        self
    }

    /// The most sequences in one step of a package of format 2. The default is 8, and 0 means 1.
    pub fn parallel(mut self, sequences: usize) -> Self {
        self.parallel = sequences.max(1);
        self
    }

    /// The most bytes in the KV cache of a package of format 2, which are taken as tokens fill them.
    /// By default there is room for a full context of each parallel sequence, within a quarter of
    /// the available memory.
    ///
    /// On a GPU the cache is allocated at once, and counts against the load's `device_memory`. Its
    /// default is within half of what the weights and the reserve leave there.
    pub fn kv_memory(mut self, bytes: u64) -> Self {
        self.kv_memory = Some(bytes);
        self
    }

    /// The most tokens of prompts in one step. It bounds the working memory, and how long a prompt
    /// holds up the texts that are being written. 0 means 1.
    pub fn prefill_chunk(mut self, tokens: usize) -> Self {
        self.prefill_chunk = tokens.max(1);
        self
    }

    /// Loads a language model with its tokenizer. If it has none, it takes only token ids.
    ///
    /// # Safety
    /// An artifact is native code, and loading it runs that code. You must trust the file.
    #[expect(unsafe_code, reason = "the caller's trust is passed on")]
    pub unsafe fn load(&self, path: impl AsRef<Path>) -> Result<Engine> {
        let path = path.as_ref();
        // SAFETY: the caller trusts the file, and the engine checks the inputs that it makes.
        let model = unsafe { self.load.clone().check_inputs(false).load(path) }?;
        let mut engine = self.around(model, path)?;
        engine.prepare()?;
        if let Some(files) = self.tokenizer_files(path, &[])? {
            let tokenizer = Tokenizer::new(files)?;
            // A template that cannot be used need not keep plain text from working.
            let template = ChatTemplate::find(self.chat_template.as_deref(), &tokenizer);
            let template = template.and_then(|it| it.ok_or(aotload_text::Error::NoTemplate));
            engine.set_tokenizer(tokenizer.into())?;
            engine.template = template.map_err(Error::from);
        }
        match &engine.template {
            Err(error) if self.chat_template.is_some() => Err(error.clone()),
            _ => Ok(engine),
        }
    }

    /// For the command, which loads `model` from `path` itself. Its input checks must be off, so
    /// that a static export shows itself.
    #[doc(hidden)]
    pub fn around(&self, model: Model, path: &Path) -> Result<Engine> {
        let model = LanguageModel::new(model, path)?;
        let config = match model.format {
            Format::Stock | Format::One => GenerationConfig::torchchats(),
            Format::Two => {
                let json = self.load.attachment(path, "generation_config.json")?;
                let bad =
                    |problem| Error::BadGenerationConfig { model: model.shown_path(), problem };
                GenerationConfig::parse(json.as_deref().unwrap_or(b"{}")).map_err(bad)?
            }
        };
        Engine::new(model, config, self)
    }

    /// The tokenizer that was given, or else the package's own, the first in `folders`, or the one
    /// beside the artifact.
    #[doc(hidden)]
    pub fn tokenizer_files(
        &self,
        artifact: &Path,
        folders: &[PathBuf],
    ) -> Result<Option<TokenizerFiles>> {
        if let Some(path) = &self.tokenizer {
            return Ok(Some(TokenizerFiles::read(path)?));
        }
        if let Some(files) = TokenizerFiles::among(self.load.attachments(artifact)?, artifact)? {
            return Ok(Some(files));
        }
        let beside = artifact.with_file_name("");
        let mut paths = folders.iter().chain([&beside]).map(|it| TokenizerFiles::path_in(it));
        // A broken link counts, so that it is reported and not passed over.
        let found = paths.find(|path| path.symlink_metadata().is_ok());
        Ok(found.map(|path| TokenizerFiles::read(&path)).transpose()?)
    }
}
