//! A model with torchchat's calling convention: `tokens` int32 `[1, S]` and `input_pos` int32
//! `[S]` give logits `[1, S, vocabulary]`, and the KV cache is state inside the model.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use aotload::{Constant, LoadReport, Model, Tensor};

use crate::failure::with_help;

/// The most tokens in one call. The logits of a chunk are the largest working memory.
const PREFILL_CHUNK: usize = 128;

pub struct LanguageModel {
    model: Model,
    path: PathBuf,
    context: usize,
    vocabulary: Option<usize>,
    /// Whether it takes one token a call. Nothing tells until it has been offered more.
    is_static: bool,
}

fn is_kv_cache(constant: &Constant) -> bool {
    ["k_cache", "v_cache"].iter().any(|suffix| constant.name().ends_with(suffix))
}

/// The table that tokens index, if its name gives it away.
fn token_embedding(model: &Model) -> Option<&Constant> {
    model.constants().iter().find(|constant| {
        let module =
            constant.name().strip_suffix(".weight").and_then(|name| name.rsplit('.').next());
        constant.shape().len() == 2
            && matches!(module, Some("tok_embeddings" | "embed_tokens" | "wte"))
    })
}

impl LanguageModel {
    pub fn new(model: Model, path: &Path) -> Result<Self> {
        let caches = model.constants().iter().filter(|constant| is_kv_cache(constant));
        let context = caches.filter_map(|cache| match cache.shape() {
            &[_batch, _heads, context, _width] => Some(context),
            _ => None,
        });
        let inputs = model.input_names().len();
        let (2, Some(context)) = (inputs, context.min()) else {
            let found = if inputs == 2 {
                "has no KV cache".into()
            } else {
                format!("takes {inputs} inputs")
            };
            return Err(with_help(
                format!(
                    "{} is not a language model that generate can drive: it {found}",
                    path.display()
                ),
                "the model must take tokens and input_pos, and keep buffers named k_cache and v_cache",
            ));
        };
        let vocabulary = token_embedding(&model).map(|embedding| embedding.shape()[0]);
        Ok(Self { model, path: path.into(), context, vocabulary, is_static: false })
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
        let weights = || self.model.constants().iter().filter(|constant| !is_kv_cache(constant));
        let untied = token_embedding(&self.model).filter(|embedding| {
            weights().filter(|constant| constant.shape() == embedding.shape()).count() > 1
        });
        weights().map(Constant::bytes).sum::<u64>() - untied.map_or(0, Constant::bytes)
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
            let offered = tokens.len().min(if self.is_static { 1 } else { PREFILL_CHUNK });
            let logits = self.call(&tokens[..offered], position)?;
            // A static export reads the first token and ignores the rest.
            let taken = logits.shape()[1];
            self.is_static |= taken < offered;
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
