//! How an engine is made.

use std::path::PathBuf;

use aotload::LoadOptions;
use aotload_text::Variables;

/// The most tokens of prompts in one step, by default, except in format 2 on a GPU or from storage.
pub const PREFILL_CHUNK: u32 = 128;

/// The settings of an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
pub struct EngineOptions {
    pub(crate) load: LoadOptions,
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) tokenizer_need: TokenizerNeed,
    pub(crate) tokenizer_folders: Vec<PathBuf>,
    pub(crate) chat_template: Option<PathBuf>,
    pub(crate) template_arguments: Option<Variables>,
    pub(crate) warms_up: bool,
    pub(crate) parallel: usize,
    pub(crate) kv_memory: Option<u64>,
    pub(crate) prefill_chunk: Option<usize>,
    pub(crate) speculates: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            load: LoadOptions::new(),
            tokenizer: None,
            tokenizer_need: TokenizerNeed::Optional,
            tokenizer_folders: Vec::new(),
            chat_template: None,
            template_arguments: None,
            warms_up: true,
            parallel: 8,
            kv_memory: None,
            prefill_chunk: None,
            speculates: true,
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
    /// the load's `memory`.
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
        self.prefill_chunk = Some(tokens.max(1));
        self
    }

    /// Whether a step may also check tokens that are guessed from the text so far. That changes no
    /// result, and is on by default for a package of format 2 on the CPU.
    pub fn speculation(mut self, is_on: bool) -> Self {
        self.speculates = is_on;
        self
    }

    pub(crate) fn usual_chunk(&self) -> usize {
        self.prefill_chunk.unwrap_or(PREFILL_CHUNK as usize)
    }
}

/// What the `aotload` command needs beyond the public interface. It may change in any release.
#[doc(hidden)]
impl EngineOptions {
    pub fn tokenizer_need(mut self, need: TokenizerNeed) -> Self {
        self.tokenizer_need = need;
        self
    }

    /// Where to look for a tokenizer before the artifact's own folder.
    pub fn tokenizer_folder(mut self, folder: PathBuf) -> Self {
        self.tokenizer_folders.push(folder);
        self
    }

    pub fn template_arguments(mut self, arguments: Variables) -> Self {
        self.template_arguments = Some(arguments);
        self
    }

    /// If not, the load reads no weights and never calls the model.
    pub fn warm_up(mut self, will_run: bool) -> Self {
        self.warms_up = will_run;
        self
    }

    pub fn map_load_options(mut self, change: impl FnOnce(LoadOptions) -> LoadOptions) -> Self {
        self.load = change(self.load);
        self
    }
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenizerNeed {
    Unused,
    Optional,
    Required,
}
