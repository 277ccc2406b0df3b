//! A model with the calling convention of torchchat and of transformers: tokens `[1, S]` and their
//! positions `[S]` give logits `[1, S, vocabulary]`, and the KV cache is state inside the model.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use aotload::{Constant, DType, ErrorKind, Input, LoadReport, Model, Tensor, WorkingMemory};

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
    /// The most tokens in one call. It falls when the model turns out to be static, or to lack
    /// the memory.
    chunk: usize,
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

/// The number of positions in its KV cache, if it has one.
pub fn context_of(constants: &[Constant]) -> Option<usize> {
    let caches = constants.iter().filter(|constant| constant.is_kv_cache());
    let lengths = caches.filter_map(|cache| match cache.shape() {
        &[_batch, _heads, context, _width] => Some(context),
        _ => None,
    });
    lengths.min().filter(|&context| context > 0)
}

/// What keeps a model from being driven, as far as it tells.
fn obstacle(model: &Model) -> Option<String> {
    let is_index = |input: &Input, rank| {
        let (dtype, shape) = (input.dtype(), input.shape());
        matches!(dtype, DType::I32 | DType::I64)
            && shape.len() == rank
            && shape.iter().all(|it| *it.start() <= 2)
    };
    match (model.input_names().len(), model.inputs()) {
        (2, [tokens, positions]) if !is_index(tokens, 2) || !is_index(positions, 1) => {
            Some(format!("takes {tokens} and {positions}"))
        }
        (2, _) => context_of(model.constants()).is_none().then(|| "has no KV cache".into()),
        (inputs, _) => Some(format!("takes {inputs} inputs")),
    }
}

/// Of the tokens and of the positions. If it is too old to tell, the names of its caches show
/// whether it is torchchat's or transformers'.
fn index_types(model: &Model) -> [DType; 2] {
    let is_torchchats = model.constants().iter().any(|it| it.name().ends_with("k_cache"));
    let usual = if is_torchchats { DType::I32 } else { DType::I64 };
    [0, 1].map(|at| model.inputs().get(at).map_or(usual, Input::dtype))
}

fn indices(dtype: DType, shape: &[usize], values: &[i32]) -> Result<Tensor, aotload::Error> {
    match dtype {
        DType::I64 => {
            Tensor::from_slice(shape, &Vec::from_iter(values.iter().map(|&it| i64::from(it))))
        }
        _ => Tensor::from_slice(shape, values),
    }
}

impl LanguageModel {
    pub fn can_drive(model: &Model) -> bool {
        obstacle(model).is_none()
    }

    pub fn new(model: Model, path: &Path) -> Result<Self> {
        if let Some(found) = obstacle(&model) {
            return Err(with_help(
                format!(
                    "{} is not a language model that generate can drive: it {found}",
                    path.display()
                ),
                "the model must take tokens [1, S] and positions [S], and keep its own KV cache; `aotload run` calls any other",
            ));
        }
        let (context, index_types) =
            (context_of(model.constants()).unwrap_or(0), index_types(&model));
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
        let mut model = Self {
            gives_last_logits: format.is_some(),
            model,
            path: path.into(),
            context,
            vocabulary,
            index_types,
            chunk: 1,
            cached: Vec::new(),
            cached_in_chunks: 0,
        };
        model.set_prefill_chunk(PREFILL_CHUNK as usize);
        Ok(model)
    }

    pub fn set_prefill_chunk(&mut self, tokens: usize) {
        let bounds = self.model.inputs().iter().filter_map(|input| input.shape().last());
        self.chunk = bounds.fold(tokens, |chunk, sizes| chunk.min(*sizes.end())).max(1);
    }

    pub fn working_memory(&self) -> WorkingMemory {
        self.model.working_memory()
    }

    /// What the exporter called it, or else the name of its file.
    pub fn name(&self) -> String {
        let stem = || self.path.file_stem().unwrap_or_default().to_string_lossy().into();
        self.model.metadata().get("aotload.model").cloned().unwrap_or_else(stem)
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
    pub fn check_token(&self, token: i64) -> Result<i32> {
        let vocabulary = self.vocabulary.unwrap_or(i32::MAX as usize);
        match i32::try_from(token) {
            Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token),
            _ => bail!(
                "token {token} is out of range: {} has a vocabulary of {vocabulary}",
                self.path.display()
            ),
        }
    }

    /// Forgets the cached tokens that cannot serve for `prompt`, and gives the number left.
    pub(super) fn rewind_for(&mut self, prompt: &[u32], reuse: Reuse) -> usize {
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
        let offered = &tokens[position..tokens.len().min(position + self.chunk)];
        let logits = match self.call(offered, position) {
            // Feeding the same positions again overwrites whatever the failed call had cached.
            Err(error) if offered.len() > 1 && is_out_of_memory(&error) => {
                self.chunk = offered.len() / 2;
                tell(format_args!("note: {error}; trying a prefill chunk of {}", self.chunk));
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
        let last = || Ok(logits.select(0, 0)?.select(0, rows - 1)?.to_f32_vec()?);
        (self.cached.len() == tokens.len()).then(last).transpose()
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
