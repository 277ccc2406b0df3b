//! A language model, with the tokens that are in its KV cache.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use aotload::{Constant, DType, ErrorKind, LoadReport, Model, Tensor, WorkingMemory};

use super::BadTokens;
use super::convention::{context_of, index_types, indices, obstacle};
use crate::failure::{tell, with_help};

/// Only the packages of `aotload export` have this key. They give the last position's logits alone.
const FORMAT_KEY: &str = "aotload.format_version";
const FORMAT_VERSION: &str = "1";

/// How much of what the KV cache holds may serve for a new prompt that starts alike.
#[derive(Clone, Copy)]
pub enum Reuse {
    Nothing,
    /// Only what the same calls would compute again. Calls of other lengths round differently.
    Exact,
    Everything,
}

/// The most tokens in one call, by default. The logits of a chunk are the largest working memory.
pub const PREFILL_CHUNK: u32 = 128;

pub struct LanguageModel {
    model: Model,
    path: PathBuf,
    context: usize,
    vocabulary: Option<usize>,
    index_types: [DType; 2],
    /// The tokens of a whole chunk. It falls to 1 when the model turns out to be static.
    chunk: usize,
    /// What is fed instead, since a call ran out of memory.
    smaller_chunk: Option<usize>,
    gives_last_logits: bool,
    /// The tokens in the KV cache.
    cached: Vec<u32>,
    /// How many of them came in whole chunks from the start.
    cached_in_chunks: usize,
}

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(aotload::Error::kind);
    matches!(kind, Some(ErrorKind::OutOfMemory { .. }))
}

impl LanguageModel {
    pub fn can_drive(model: &Model) -> bool {
        obstacle(model).is_none()
    }

    pub fn new(model: Model, path: &Path, prefill_chunk: u32) -> Result<Self> {
        if let Some(found) = obstacle(&model) {
            return Err(with_help(
                format!(
                    "{} is not a language model that generate can drive: it {found}",
                    path.display()
                ),
                "the model must take tokens [1, S] and positions [S], and keep its own KV cache; `aotload run` calls any other",
            ));
        }
        let embedding = model.constants().iter().find(|constant| constant.is_token_embedding());
        let vocabulary = embedding.map(|embedding| embedding.shape()[0]);
        let format = model.metadata().get(FORMAT_KEY);
        if let Some(format) = format.filter(|it| *it != FORMAT_VERSION) {
            let problem = format!(
                "{} has format {format}, and this aotload reads format {FORMAT_VERSION}",
                path.display()
            );
            return Err(with_help(problem, "install a later aotload"));
        }
        let lengths = model.inputs().iter().filter_map(|input| input.shape().last());
        let chunk = lengths.map(|it| *it.end()).fold(prefill_chunk as usize, usize::min).max(1);
        Ok(Self {
            path: path.into(),
            context: context_of(model.constants()).unwrap_or(0),
            vocabulary,
            index_types: index_types(&model),
            chunk,
            smaller_chunk: None,
            gives_last_logits: format.is_some(),
            cached: Vec::new(),
            cached_in_chunks: 0,
            model,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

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
    pub fn check_prompt(&self, prompt: &[i64]) -> Result<Vec<u32>, BadTokens> {
        if prompt.is_empty() {
            return Err(BadTokens::Empty);
        }
        if prompt.len() > self.context {
            return Err(BadTokens::TooMany { len: prompt.len(), context: self.context });
        }
        prompt.iter().map(|&token| Ok(self.check_token(token)?.cast_unsigned())).collect()
    }

    /// A bad index poisons a GPU's context, and under libtorch it can end the process.
    pub fn check_token(&self, token: i64) -> Result<i32, BadTokens> {
        let vocabulary = self.vocabulary.unwrap_or(i32::MAX as usize);
        match i32::try_from(token) {
            Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token),
            _ => Err(BadTokens::OutOfRange { token, vocabulary }),
        }
    }

    /// Forgets the cached tokens that cannot serve for `prompt`, and gives the number left.
    pub(super) fn rewind_for(&mut self, prompt: &[u32], reuse: Reuse) -> usize {
        if matches!(reuse, Reuse::Exact) {
            // How this prompt is cut must not depend on what an earlier one ran into.
            self.smaller_chunk = None;
        }
        // The last token is always fed, for its logits.
        let pairs = self.cached.iter().zip(&prompt[..prompt.len().saturating_sub(1)]);
        let common = pairs.take_while(|(cached, wanted)| cached == wanted).count();
        self.cached_in_chunks = self.cached_in_chunks.min(common) / self.chunk * self.chunk;
        let kept = match reuse {
            Reuse::Nothing => 0,
            Reuse::Exact => self.cached_in_chunks,
            Reuse::Everything => common,
        };
        self.cached_in_chunks = self.cached_in_chunks.min(kept);
        self.cached.truncate(kept);
        kept
    }

    /// Feeds the next chunk of `tokens`, which go on from those in the cache. Once it has fed them
    /// all, it gives the logits of the next one.
    pub(super) fn advance(&mut self, tokens: &[u32]) -> Result<Option<Vec<f32>>> {
        let position = self.cached.len();
        let most = self.smaller_chunk.unwrap_or(usize::MAX).min(self.chunk);
        let offered = &tokens[position..tokens.len().min(position + most)];
        let logits = match self.call(offered, position) {
            // Feeding the same positions again overwrites whatever the failed call had cached.
            Err(error) if offered.len() > 1 && is_out_of_memory(&error) => {
                let half = offered.len() / 2;
                tell(format_args!("note: {error}; trying a prefill chunk of {half}"));
                self.smaller_chunk = Some(half);
                return Ok(None);
            }
            outcome => outcome?,
        };
        // A static export reads the first token and ignores the rest.
        let rows = logits.shape()[1];
        let taken = if self.gives_last_logits { offered.len() } else { rows };
        if taken < offered.len() {
            self.chunk = taken;
        }
        if taken == self.chunk && self.cached_in_chunks == position {
            self.cached_in_chunks += taken;
        }
        self.cached.extend(&offered[..taken]);
        if self.cached.len() < tokens.len() {
            return Ok(None);
        }
        Ok(Some(logits.select(0, 0)?.select(0, rows - 1)?.to_f32_vec()?))
    }

    fn call(&mut self, tokens: &[u32], position: usize) -> Result<Tensor> {
        let (len, path) = (tokens.len(), self.path.display());
        if position + len > self.context {
            bail!(
                "position {} is out of range: {path} has a context of {}",
                position + len - 1,
                self.context
            );
        }
        let checked = tokens.iter().map(|&token| self.check_token(token.into()));
        let tokens: Vec<i32> =
            checked.collect::<Result<_, _>>().map_err(|bad| bad.explain(&path))?;
        let positions: Vec<i32> =
            (position..position + len).map(i32::try_from).collect::<Result<_, _>>()?;
        let [token_type, position_type] = self.index_types;
        let inputs =
            [indices(token_type, &[1, len], &tokens)?, indices(position_type, &[len], &positions)?];
        let mut outputs = self.model.run(&inputs)?;
        match outputs.first().map(Tensor::shape) {
            Some(&[1, taken, (1..)]) if taken == len || taken == 1 => Ok(outputs.swap_remove(0)),
            _ => bail!("{path} gave {outputs:?}, not logits of shape [1, {len}, vocabulary]"),
        }
    }
}
