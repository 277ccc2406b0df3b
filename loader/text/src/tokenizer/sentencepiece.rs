//! SentencePiece's `tokenizer.model`, as Llama 2 and Mistral have.

use std::collections::BTreeMap;

use sentencepiece_rust::{PieceType, SentencePieceProcessor};

use super::added::Vocabulary;
use super::{Outcome, fallback_byte};

pub(super) fn parse(bytes: &[u8]) -> Result<SentencePieceProcessor, String> {
    match SentencePieceProcessor::from_bytes(bytes) {
        Ok(processor) if processor.piece_size() > 0 => Ok(processor),
        _ => Err("is no tokenizer.json, tiktoken file or SentencePiece model".into()),
    }
}

impl Vocabulary for SentencePieceProcessor {
    fn size(&self) -> usize {
        self.piece_size()
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        let controls =
            (0..self.size() as i32).filter(|&id| self.vocab().kind(id) == Some(PieceType::Control));
        controls.filter_map(|id| Some((self.id_to_piece(id)?.into(), id.cast_unsigned()))).collect()
    }

    fn encode_plain(&self, text: &str) -> Outcome<Vec<u32>> {
        // Unlike the original, the library gives an empty text a space, and can merge pieces into
        // a control token.
        let (vocabulary, mut ids) = (self.vocab(), Vec::new());
        for id in if text.is_empty() { Vec::new() } else { self.encode(text)? } {
            match self.id_to_piece(id).filter(|_| vocabulary.kind(id) == Some(PieceType::Control)) {
                Some(piece) => ids.extend(
                    piece
                        .bytes()
                        .map(|it| vocabulary.piece_to_id(&[it]).unwrap_or(vocabulary.unk_id)),
                ),
                None => ids.push(id),
            }
        }
        Ok(ids.into_iter().map(i32::cast_unsigned).collect())
    }

    fn id_of(&self, text: &str) -> Option<u32> {
        let mut ids = 0..self.size() as u32;
        ids.find(|id| self.id_to_piece(id.cast_signed()) == Some(text))
    }

    fn beginning(&self) -> Option<u32> {
        self.vocab().bos_id.try_into().ok()
    }

    fn decode(&self, tokens: &[u32]) -> Outcome<String> {
        let known = tokens.iter().filter(|&&id| (id as usize) < self.size());
        Ok(Self::decode(self, &Vec::from_iter(known.map(|id| id.cast_signed())))?)
    }

    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>> {
        let id = i32::try_from(token).ok()?;
        match self.vocab().kind(id)? {
            PieceType::Byte => fallback_byte(self.id_to_piece(id)?).map(|byte| vec![byte]),
            _ => None,
        }
    }
}
