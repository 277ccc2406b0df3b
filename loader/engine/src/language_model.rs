//! A loaded model that generates text.

use aotload::manifest::{Generation, Task};
use aotload::{Model, Tensor};

use crate::{Error, Result};

pub(crate) struct LanguageModel {
    pub model: Model,
    pub generation: Generation,
}

impl LanguageModel {
    pub fn new(mut model: Model) -> Result<Self> {
        model.prefer_cuda_graphs();
        let incompatibility = match model.manifest().task.clone() {
            Task::Generate(generation) => return Ok(Self { model, generation }),
            Task::Embed(_) => "embeds texts for `aotload serve`".into(),
            Task::Rerank(_) => "ranks texts for `aotload serve`".into(),
            Task::Tensors(incompatibility) => incompatibility,
        };
        Err(Error::NotALanguageModel { model: model.path().display().to_string(), incompatibility })
    }

    pub fn shown_path(&self) -> String {
        self.model.path().display().to_string()
    }

    pub fn name(&self) -> String {
        let stem = || self.model.path().file_stem().unwrap_or_default().to_string_lossy().into();
        self.model.manifest().name.clone().unwrap_or_else(stem)
    }

    pub fn check_token(&self, token: i64) -> Result<u32> {
        check_token(token, self.generation.vocabulary, || self.shown_path())
    }

    /// `rows` are the sizes that should come before the vocabulary.
    pub fn no_logits(&self, outputs: &[Tensor], rows: String) -> Error {
        let kinds = outputs.iter().map(|it| format!("{} {:?}", it.dtype(), it.shape()));
        let outputs =
            kinds.reduce(|all, next| format!("{all} and {next}")).unwrap_or("nothing".into());
        Error::NoLogits { model: self.shown_path(), outputs, rows }
    }
}

/// A bad index poisons a GPU's context, and under libtorch it can end the process.
pub(crate) fn check_token(
    token: i64,
    vocabulary: Option<usize>,
    model: impl FnOnce() -> String,
) -> Result<u32> {
    let vocabulary = vocabulary.unwrap_or(i32::MAX as usize);
    match i32::try_from(token) {
        Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token.cast_unsigned()),
        _ => Err(Error::TokenOutOfRange { model: model(), token, vocabulary }),
    }
}
