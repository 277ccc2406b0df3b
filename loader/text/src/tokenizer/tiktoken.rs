//! Llama 3's `tokenizer.model`: a line for each token, with its bytes in base64 and its id. The
//! file has neither the pattern that splits text nor the special tokens, so those are Llama 3's.

use std::collections::{BTreeMap, HashMap, HashSet};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use tiktoken_rs::CoreBPE;

use super::Outcome;
use super::added::Vocabulary;

const PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// These many ids follow the file's. Those that are not below are reserved.
const SPECIAL_IDS: usize = 256;
const SPECIALS: [(&str, u32); 8] = [
    ("<|begin_of_text|>", 0),
    ("<|end_of_text|>", 1),
    ("<|finetune_right_pad_id|>", 4),
    ("<|start_header_id|>", 6),
    ("<|end_header_id|>", 7),
    ("<|eom_id|>", 8),
    ("<|eot_id|>", 9),
    ("<|python_tag|>", 10),
];

pub(super) struct Tiktoken {
    encoder: CoreBPE,
    first_special: u32,
}

fn entry(line: &str) -> Option<(Vec<u8>, u32)> {
    let (bytes, id) = line.trim().split_once(' ')?;
    BASE64_STANDARD.decode(bytes).ok().zip(id.parse().ok())
}

pub(super) fn is_one(text: &str) -> bool {
    text.trim_start().lines().next().and_then(entry).is_some()
}

pub(super) fn parse(text: &str) -> Result<Tiktoken, String> {
    let invalid = |reason: &str| format!("is not a valid tiktoken file: {reason}");
    let mut ids = HashMap::default();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let (bytes, id) = entry(line).ok_or_else(|| invalid(&format!("see line {number}")))?;
        if id as usize != ids.len() || ids.insert(bytes, id).is_some() {
            return Err(invalid(&format!("line {number} repeats or skips a token")));
        }
    }
    if !(0..=u8::MAX).all(|byte| ids.contains_key(&[byte][..])) {
        return Err(invalid("some bytes have no token"));
    }
    let first_special = ids.len() as u32;
    let specials = specials_from(first_special).collect();
    let encoder = CoreBPE::new(ids, specials, PATTERN).map_err(|it| invalid(&it.to_string()))?;
    Ok(Tiktoken { encoder, first_special })
}

fn specials_from(first: u32) -> impl Iterator<Item = (String, u32)> {
    SPECIALS.into_iter().map(move |(text, offset)| (text.into(), first + offset))
}

impl Vocabulary for Tiktoken {
    fn size(&self) -> usize {
        self.first_special as usize + SPECIAL_IDS
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        specials_from(self.first_special).collect()
    }

    fn encode_plain(&self, text: &str) -> Outcome<Vec<u32>> {
        Ok(self.encoder.encode(text, &HashSet::new())?.0)
    }

    fn id_of(&self, text: &str) -> Option<u32> {
        self.specials().get(text).copied()
    }

    fn beginning(&self) -> Option<u32> {
        Some(self.first_special)
    }

    fn decode(&self, tokens: &[u32]) -> Outcome<String> {
        let plain = Vec::from_iter(tokens.iter().copied().filter(|&id| id < self.first_special));
        Ok(String::from_utf8_lossy(&self.encoder.decode_bytes(&plain)?).into())
    }

    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>> {
        self.encoder.decode_bytes(&[token]).ok()
    }
}
