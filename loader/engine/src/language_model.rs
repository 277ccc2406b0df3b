//! A loaded model, and what it says about itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aotload::{Constant, Model, Tensor};

use crate::single::convention;
use crate::{Error, Result};

/// Only the packages of `aotload export` have this key.
const FORMAT_KEY: &str = "aotload.format_version";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// torchchat's or transformers' own export, which gives the logits of every position.
    Stock,
    /// The same call, but it gives the last position's logits alone.
    One,
    /// A flat batch, with the KV cache as an input.
    Two,
}

pub(crate) struct LanguageModel {
    pub model: Model,
    path: PathBuf,
    pub format: Format,
    /// The most positions that it computes.
    pub context: usize,
    /// Some stock models tell it only by their logits.
    pub vocabulary: Option<usize>,
}

/// The most tokens in a text, if a model with this metadata and these constants is a language model.
#[doc(hidden)]
pub fn context_of(metadata: &BTreeMap<String, String>, constants: &[Constant]) -> Option<usize> {
    let stated = || metadata.get("aotload.context_length")?.parse().ok().filter(|&it| it > 0);
    convention::context_of(constants).or_else(stated).map(|it| it.min(i32::MAX as usize))
}

impl LanguageModel {
    pub fn format_of(model: &Model, path: &Path) -> Result<Format> {
        let model_name = path.display().to_string();
        let format = match model.metadata().get(FORMAT_KEY).map(String::as_str) {
            None => Format::Stock,
            Some("1") => Format::One,
            Some("2") => Format::Two,
            Some(found) => {
                return Err(Error::UnknownFormat { model: model_name, found: found.into() });
            }
        };
        let incompatibility = match (format, model.input_names().len()) {
            (Format::Two, 6) => None,
            (Format::Two, inputs) => Some(format!("has format 2, yet takes {inputs} inputs")),
            _ => convention::incompatibility(model),
        };
        incompatibility.map_or(Ok(format), |incompatibility| {
            Err(Error::NotALanguageModel { model: model_name, incompatibility })
        })
    }

    pub fn new(mut model: Model, path: &Path) -> Result<Self> {
        model.prefer_cuda_graphs();
        let format = Self::format_of(&model, path)?;
        let embedding = model.constants().iter().find(|constant| constant.is_token_embedding());
        let vocabulary = embedding.map(|embedding| embedding.shape()[0]);
        let context = context_of(model.metadata(), model.constants()).unwrap_or(0);
        let mut this = Self { model, path: path.into(), format, context, vocabulary };
        if format == Format::Two {
            let count =
                |text: &str| text.parse::<i32>().ok().filter(|&it| it > 0).map(|it| it as usize);
            this.context = this.setting("context_length", count)?;
            this.vocabulary = Some(this.setting("vocabulary_size", count)?);
        }
        Ok(this)
    }

    /// One of the values that the exporter has noted in the package.
    pub fn setting<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = self.model.metadata().get(&format!("aotload.{name}"));
        value.and_then(|it| parse(it)).ok_or_else(|| Error::NotALanguageModel {
            model: self.shown_path(),
            incompatibility: format!("has no valid aotload.{name} in its metadata"),
        })
    }

    pub fn shown_path(&self) -> String {
        self.path.display().to_string()
    }

    pub fn name(&self) -> String {
        let stem = || self.path.file_stem().unwrap_or_default().to_string_lossy().into();
        self.model.metadata().get("aotload.model").cloned().unwrap_or_else(stem)
    }

    pub fn bytes_per_token(&self) -> u64 {
        let is_read = |constant: &&Constant| !constant.is_kv_cache() && !constant.is_lookup_table();
        let counted = || self.model.constants().iter().filter(is_read).map(Constant::bytes).sum();
        self.setting("bytes_per_token", |it| it.parse().ok()).unwrap_or_else(|_| counted())
    }

    /// A bad index poisons a GPU's context, and under libtorch it can end the process.
    pub fn check_token(&self, token: i64) -> Result<u32> {
        let vocabulary = self.vocabulary.unwrap_or(i32::MAX as usize);
        match i32::try_from(token) {
            Ok(token) if token >= 0 && (token as usize) < vocabulary => Ok(token.cast_unsigned()),
            _ => Err(Error::TokenOutOfRange { model: self.shown_path(), token, vocabulary }),
        }
    }

    /// `rows` are the sizes that should come before the vocabulary.
    pub fn no_logits(&self, outputs: &[Tensor], rows: String) -> Error {
        let kinds = outputs.iter().map(|it| format!("{} {:?}", it.dtype(), it.shape()));
        let outputs =
            kinds.reduce(|all, next| format!("{all} and {next}")).unwrap_or("nothing".into());
        Error::NoLogits { model: self.shown_path(), outputs, rows }
    }
}
