//! A language model, with the tokens that are in its KV cache.

use std::path::{Path, PathBuf};

use aotload::{Constant, DType, ErrorKind, LoadReport, Model, Tensor, WorkingMemory};

use crate::convention::{context_of, incompatibility, index_types, indices};
use crate::kv_cache::{KvCache, Reuse};
use crate::{Error, Result};

/// Only the packages of `aotload export` have this key. They give the last position's logits alone.
const FORMAT_KEY: &str = "aotload.format_version";
const FORMAT_VERSION: &str = "1";

/// The most tokens in one call, by default. The logits of a chunk are the largest working memory.
pub const PREFILL_CHUNK: u32 = 128;

/// A model that takes tokens and their positions, and keeps its own KV cache.
pub struct LanguageModel {
    model: Model,
    path: PathBuf,
    context: usize,
    vocabulary: Option<usize>,
    index_types: [DType; 2],
    gives_last_logits: bool,
    cache: KvCache,
}

/// What one call of the model has achieved.
pub(crate) enum Step {
    /// All the tokens are in the cache, and these are for the next one.
    Logits(Vec<f32>),
    /// Some are still to be fed.
    Unfinished,
}

impl LanguageModel {
    /// Whether [`LanguageModel::new`] would take it for a language model.
    pub fn can_drive(model: &Model) -> bool {
        incompatibility(model).is_none()
    }

    /// `model` was loaded from `path` with its input checks off, so that a static export shows itself.
    pub fn new(model: Model, path: &Path, prefill_chunk: u32) -> Result<Self> {
        let shown = || path.display().to_string();
        if let Some(incompatibility) = incompatibility(&model) {
            return Err(Error::NotALanguageModel { model: shown(), incompatibility });
        }
        let embedding = model.constants().iter().find(|constant| constant.is_token_embedding());
        let vocabulary = embedding.map(|embedding| embedding.shape()[0]);
        let format = model.metadata().get(FORMAT_KEY);
        if let Some(found) = format.filter(|it| *it != FORMAT_VERSION).cloned() {
            return Err(Error::UnknownFormat { model: shown(), found, known: FORMAT_VERSION });
        }
        let lengths = model.inputs().iter().filter_map(|input| input.shape().last());
        let chunk = lengths.map(|it| *it.end()).fold(prefill_chunk as usize, usize::min).max(1);
        Ok(Self {
            path: path.into(),
            context: context_of(model.constants()).unwrap_or(0),
            vocabulary,
            index_types: index_types(&model),
            gives_last_logits: format.is_some(),
            cache: KvCache::new(chunk),
            model,
        })
    }

    fn shown_path(&self) -> String {
        self.path.display().to_string()
    }

    /// What its calls hold, and have held.
    pub fn working_memory(&self) -> WorkingMemory {
        self.model.working_memory()
    }

    /// What the exporter called it, or else the name of its file.
    pub fn name(&self) -> String {
        let stem = || self.path.file_stem().unwrap_or_default().to_string_lossy().into();
        self.model.metadata().get("aotload.model").cloned().unwrap_or_else(stem)
    }

    /// Such as "stories, native on cpu".
    pub fn description(&self) -> String {
        let report = self.load_report();
        format!("{}, {} on {}", self.name(), report.backend, report.device)
    }

    /// Whether its inputs are int64, and not int32.
    pub fn takes_int64(&self) -> bool {
        self.index_types[0] == DType::I64
    }

    /// What the load chose, and what it cost.
    pub fn load_report(&self) -> &LoadReport {
        self.model.report()
    }

    /// The number of positions in the KV cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Known from the load for most models, and for all after [`LanguageModel::prepare`].
    pub fn vocabulary(&self) -> Option<usize> {
        self.vocabulary
    }

    /// For a model that is about to run. If the vocabulary is still unknown, it is read off the
    /// logits of token 0, which is always valid.
    pub fn prepare(&mut self) -> Result<()> {
        self.model.read_ahead();
        if self.vocabulary.is_none() {
            self.vocabulary = Some(self.call(&[0], 0)?.shape()[2]);
        }
        Ok(())
    }

    /// The weights that a decoding step reads. Of an embedding it reads one row, unless the same
    /// table also gives the logits.
    pub fn bytes_per_token(&self) -> u64 {
        let is_read = |constant: &&Constant| !constant.is_kv_cache() && !constant.is_lookup_table();
        self.model.constants().iter().filter(is_read).map(Constant::bytes).sum()
    }

    /// The prompt's tokens, if the model can take them.
    pub fn check_prompt(&self, prompt: &[i64]) -> Result<Vec<u32>> {
        let (len, context) = (prompt.len(), self.context);
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        } else if len > context {
            return Err(Error::PromptTooLong { model: self.shown_path(), len, context });
        }
        prompt.iter().map(|&token| Ok(self.check_token(token)?.cast_unsigned())).collect()
    }

    /// A bad index poisons a GPU's context, and under libtorch it can end the process.
    pub fn check_token(&self, token: i64) -> Result<i32> {
        let vocabulary = self.vocabulary.unwrap_or(i32::MAX as usize);
        match i32::try_from(token) {
            Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token),
            _ => Err(Error::TokenOutOfRange { model: self.shown_path(), token, vocabulary }),
        }
    }

    /// Forgets the cached tokens that cannot serve for `prompt`, and gives the number left.
    pub(crate) fn rewind_for(&mut self, prompt: &[u32], reuse: Reuse) -> usize {
        self.cache.rewind_for(prompt, reuse);
        self.cache.len()
    }

    /// Feeds the next chunk of `tokens`, which go on from those in the cache.
    pub(crate) fn advance(&mut self, tokens: &[u32]) -> Result<Step> {
        let (logits, offered) = self.call_within_memory(tokens)?;
        let rows = logits.shape()[1];
        // A static export reads the first token and ignores the rest.
        let read = if self.gives_last_logits { offered } else { &offered[..rows] };
        if read.len() < offered.len() {
            self.cache.feed_singly();
        }
        self.cache.push(read);
        if self.cache.len() < tokens.len() {
            return Ok(Step::Unfinished);
        }
        Ok(Step::Logits(logits.select(0, 0)?.select(0, rows - 1)?.to_f32_vec()?))
    }

    /// Halves the call until it fits. A repeat overwrites whatever the failed call had cached.
    fn call_within_memory<'a>(&mut self, tokens: &'a [u32]) -> Result<(Tensor, &'a [u32])> {
        loop {
            let offered = self.cache.next_call(tokens);
            match self.call(offered, self.cache.len()) {
                Err(error)
                    if offered.len() > 1
                        && matches!(error.model_failure(), Some(ErrorKind::OutOfMemory { .. })) =>
                {
                    let half = offered.len() / 2;
                    log::warn!("{error}; trying a prefill chunk of {half}");
                    self.cache.limit_calls(half);
                }
                outcome => return Ok((outcome?, offered)),
            }
        }
    }

    fn call(&mut self, tokens: &[u32], start: usize) -> Result<Tensor> {
        let (len, context) = (tokens.len(), self.context);
        if start + len > context.min(i32::MAX as usize) {
            let position = start + len - 1;
            return Err(Error::PositionOutOfRange { model: self.shown_path(), position, context });
        }
        let tokens: Vec<i32> =
            tokens.iter().map(|&token| self.check_token(token.into())).collect::<Result<_>>()?;
        let positions = Vec::from_iter(start as i32..(start + len) as i32);
        let [token_type, position_type] = self.index_types;
        let inputs =
            [indices(token_type, &[1, len], &tokens)?, indices(position_type, &[len], &positions)?];
        let mut outputs = self.model.run(&inputs)?;
        match outputs.first().map(Tensor::shape) {
            Some(&[1, rows, (1..)]) if rows == len || rows == 1 => Ok(outputs.swap_remove(0)),
            _ => Err(Error::NoLogits {
                model: self.shown_path(),
                outputs: format!("{outputs:?}"),
                len,
            }),
        }
    }
}
