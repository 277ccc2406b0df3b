//! A model with torchchat's calling convention: `tokens` int32 `[1, S]` and `input_pos` int32
//! `[S]` give logits `[1, S, vocabulary]`, and the KV cache is state inside the model.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use aotload::{Constant, ErrorKind, LoadReport, Model, Tensor, WorkingMemory};

use crate::failure::{tell, with_help};

/// The most tokens in one call, by default. The logits of a chunk are the largest working memory.
pub const PREFILL_CHUNK: u32 = 128;

pub struct LanguageModel {
    model: Model,
    path: PathBuf,
    context: usize,
    vocabulary: Option<usize>,
    /// The most tokens in one call. It falls when the model turns out to be static, or to lack
    /// the memory.
    chunk: usize,
}

fn is_kv_cache(constant: &Constant) -> bool {
    ["k_cache", "v_cache"].iter().any(|suffix| constant.name().ends_with(suffix))
}

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(aotload::Error::kind);
    matches!(kind, Some(ErrorKind::OutOfMemory { .. }))
}

/// The number of positions in its KV cache, if it has one.
fn context_of(model: &Model) -> Option<usize> {
    let caches = model.constants().iter().filter(|constant| is_kv_cache(constant));
    let lengths = caches.filter_map(|cache| match cache.shape() {
        &[_batch, _heads, context, _width] => Some(context),
        _ => None,
    });
    lengths.min().filter(|&context| context > 0)
}

impl LanguageModel {
    pub fn can_drive(model: &Model) -> bool {
        model.input_names().len() == 2 && context_of(model).is_some()
    }

    pub fn new(model: Model, path: &Path) -> Result<Self> {
        let Some(context) = context_of(&model).filter(|_| Self::can_drive(&model)) else {
            let found = match model.input_names().len() {
                2 => "has no KV cache".into(),
                inputs => format!("takes {inputs} inputs"),
            };
            return Err(with_help(
                format!(
                    "{} is not a language model that generate can drive: it {found}",
                    path.display()
                ),
                "the model must take tokens and input_pos, and keep buffers named k_cache and v_cache",
            ));
        };
        let embedding = model.constants().iter().find(|constant| constant.is_token_embedding());
        let vocabulary = embedding.map(|embedding| embedding.shape()[0]);
        Ok(Self { model, path: path.into(), context, vocabulary, chunk: PREFILL_CHUNK as usize })
    }

    pub fn set_prefill_chunk(&mut self, tokens: usize) {
        self.chunk = tokens.max(1);
    }

    pub fn working_memory(&self) -> WorkingMemory {
        self.model.working_memory()
    }

    pub fn load_report(&self) -> &LoadReport {
        self.model.report()
    }

    /// The number of positions in the KV cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Known from the load for most models, and for all after [`LanguageModel::find_vocabulary`].
    pub fn vocabulary(&self) -> Option<usize> {
        self.vocabulary
    }

    /// If the vocabulary is still unknown, reads it off the logits of token 0, which is always valid.
    pub fn find_vocabulary(&mut self) -> Result<()> {
        if self.vocabulary.is_none() {
            self.vocabulary = Some(self.call(&[0], 0)?.shape()[2]);
        }
        Ok(())
    }

    /// The weights that a decoding step reads. Of an embedding it reads one row, unless the same
    /// table also gives the logits.
    pub fn bytes_per_token(&self) -> u64 {
        let is_read = |constant: &&Constant| !is_kv_cache(constant) && !constant.is_lookup_table();
        self.model.constants().iter().filter(is_read).map(Constant::bytes).sum()
    }

    /// The prompt's tokens, if the model can take them.
    pub fn check_prompt(&self, prompt: &[i64]) -> Result<Vec<u32>> {
        if prompt.is_empty() {
            bail!("the prompt is empty, and the model needs at least one token to continue");
        }
        if prompt.len() > self.context {
            let (len, path, context) = (prompt.len(), self.path.display(), self.context);
            return Err(with_help(
                format!("the prompt has {len} tokens, and the context of {path} holds {context}"),
                "shorten the prompt, or export the model with a larger --max-seq-length",
            ));
        }
        prompt.iter().map(|&token| Ok(self.check_token(token)?.cast_unsigned())).collect()
    }

    /// An artifact that meets a bad index inside a parallel kernel ends the process, and on a GPU
    /// it poisons the context.
    fn check_token(&self, token: i64) -> Result<i32> {
        let vocabulary = self.vocabulary.unwrap_or(i32::MAX as usize);
        match i32::try_from(token) {
            Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token),
            _ => bail!(
                "token {token} is out of range: {} has a vocabulary of {vocabulary}",
                self.path.display()
            ),
        }
    }

    /// Feeds `tokens`, which are not empty, from `position` on. Gives the logits of the next one.
    pub fn logits_after(&mut self, mut tokens: &[u32], mut position: usize) -> Result<Vec<f32>> {
        loop {
            let offered = tokens.len().min(self.chunk);
            let logits = match self.call(&tokens[..offered], position) {
                // Feeding the same positions again overwrites whatever the failed call had cached.
                Err(error) if offered > 1 && is_out_of_memory(&error) => {
                    self.chunk = offered / 2;
                    tell(format_args!("note: {error}; trying a prefill chunk of {}", self.chunk));
                    continue;
                }
                outcome => outcome?,
            };
            // A static export reads the first token and ignores the rest.
            let taken = logits.shape()[1];
            if taken < offered {
                self.chunk = taken;
            }
            if taken == tokens.len() {
                return Ok(logits.select(0, 0)?.select(0, taken - 1)?.to_f32_vec()?);
            }
            (tokens, position) = (&tokens[taken..], position + taken);
        }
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
        let tokens: Vec<i32> =
            tokens.iter().map(|&token| self.check_token(token.into())).collect::<Result<_>>()?;
        let positions: Vec<i32> =
            (position..position + len).map(i32::try_from).collect::<Result<_, _>>()?;
        let inputs =
            [Tensor::from_slice(&[1, len], &tokens)?, Tensor::from_slice(&[len], &positions)?];
        let mut outputs = self.model.run(&inputs)?;
        match outputs.first().map(Tensor::shape) {
            Some(&[1, taken, (1..)]) if taken == len || taken == 1 => Ok(outputs.swap_remove(0)),
            _ => bail!("{path} gave {outputs:?}, not logits of shape [1, {len}, vocabulary]"),
        }
    }
}
