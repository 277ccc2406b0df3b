//! Hugging Face's `tokenizer.json`.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use super::Engine;
use super::bpe::Bpe;

type Pipeline<M> =
    TokenizerImpl<M, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// Whether it reads special tokens from text is a setting, and no argument.
struct Json<M>(RefCell<Pipeline<M>>);

pub(super) fn parse(text: &str) -> Result<Box<dyn Engine>, String> {
    let parsed = parse_with::<Bpe>(text).or_else(|_| parse_with::<ModelWrapper>(text));
    parsed.map_err(|error| format!("is not a valid tokenizer.json: {error}"))
}

fn parse_with<M: Model + DeserializeOwned + Send + 'static>(
    text: &str,
) -> tokenizers::Result<Box<dyn Engine>> {
    let mut tokenizer: Pipeline<M> = serde_json::from_str(text)?;
    // Left over from training, these would silently cut or pad the prompt.
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(Box::new(Json(tokenizer.into())))
}

impl<M: Model> Json<M> {
    fn encode(&self, text: &str, reads_specials: bool, adds_specials: bool) -> Result<Vec<u32>> {
        let mut tokenizer = self.0.borrow_mut();
        tokenizer.set_encode_special_tokens(!reads_specials);
        let encoding =
            tokenizer.encode_fast(text, adds_specials).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_ids().to_vec())
    }
}

impl<M: Model + Send> Engine for Json<M> {
    fn size(&self) -> usize {
        let tokenizer = self.0.borrow();
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|&id| id as usize + 1).fold(tokenizer.get_vocab_size(false), usize::max)
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        let added = self.0.borrow().get_added_tokens_decoder().into_iter();
        let specials = added.filter(|(_, token)| token.special && !token.content.is_empty());
        specials.map(|(id, token)| (token.content, id)).collect()
    }

    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, false, false)
    }

    fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, true, true)
    }

    fn encode_marked(&self, text: &str) -> Option<Result<Vec<u32>>> {
        Some(self.encode(text, true, false))
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.borrow().decode(tokens, true).map_err(|error| anyhow!(error))
    }
}
