//! SentencePiece's `tokenizer.model`, as Llama 2 and Mistral have.

use std::collections::BTreeMap;

use anyhow::Result;
use sentencepiece_rs::SentencePieceProcessor;

use super::Engine;

pub(super) fn parse(bytes: &[u8]) -> Result<Box<dyn Engine>, String> {
    match SentencePieceProcessor::from_serialized_model(bytes) {
        Ok(processor) => Ok(Box::new(processor)),
        Err(error) => {
            Err(format!("is no tokenizer.json, tiktoken file or SentencePiece model ({error})"))
        }
    }
}

impl Engine for SentencePieceProcessor {
    fn size(&self) -> usize {
        self.model().vocab_size()
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        let controls = (0..self.size()).filter(|&id| self.model().is_control(id));
        controls.filter_map(|id| Some((self.id_to_piece(id).ok()?.into(), id as u32))).collect()
    }

    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_to_ids(text)?.into_iter().map(|id| id as u32).collect())
    }

    fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.bos_id().map(|id| id as u32).into_iter().chain(self.encode_plain(text)?).collect())
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        let known = tokens.iter().map(|&id| id as usize).filter(|&id| id < self.size());
        Ok(self.decode_ids(&Vec::from_iter(known))?)
    }
}
