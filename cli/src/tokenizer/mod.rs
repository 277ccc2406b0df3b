//! Text to tokens and back, by any of three kinds of file.

mod bpe;
mod files;
mod json;
mod sentencepiece;
mod settings;
mod tiktoken;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
pub use files::TokenizerFiles;
use settings::Settings;

use crate::failure::with_help;
use crate::text_file;

/// No file says which tokens end a text. These are what model families call them.
const END_TOKENS: [&str; 9] = [
    "</s>",
    "<eos>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
];
const BEGIN_TOKENS: [&str; 3] = ["<|begin_of_text|>", "<s>", "<bos>"];

/// One kind of file.
trait Engine: Send {
    /// The number of ids.
    fn size(&self) -> usize;
    /// The tokens that mark structure and are no text.
    fn specials(&self) -> BTreeMap<String, u32>;
    /// Nothing in `text` becomes a special token, and none is added.
    fn encode_plain(&self, text: &str) -> Result<Vec<u32>>;
    /// As its Python original does for a prompt, with a beginning of sequence if it has one.
    fn encode_prompt(&self, text: &str) -> Result<Vec<u32>>;
    /// With special tokens read from `text`, if it has a way of its own to do that.
    fn encode_marked(&self, _text: &str) -> Option<Result<Vec<u32>>> {
        None
    }
    /// Without special tokens, and without ids that it does not have.
    fn decode(&self, tokens: &[u32]) -> Result<String>;
}

pub struct Tokenizer {
    engine: Box<dyn Engine>,
    /// For messages.
    name: String,
    settings: Settings,
    specials: BTreeMap<String, u32>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Its kind is told from its content.
    pub fn new(files: TokenizerFiles) -> Result<Self> {
        let TokenizerFiles { name, tokenizer: bytes, settings } = files;
        let engine: Result<Box<dyn Engine>, String> = match text_file::decode(&bytes) {
            Ok(text) if text.trim_start().starts_with('{') => json::parse(&text),
            Ok(text) if tiktoken::is_one(&text) => tiktoken::parse(&text),
            Ok(text) if text.starts_with("version https://git-lfs") => {
                Err("is a Git LFS pointer; fetch the file with `git lfs pull`".into())
            }
            _ => sentencepiece::parse(&bytes),
        };
        let engine = engine.map_err(|problem| files::refusal(&name, &problem))?;
        let specials = engine.specials();
        let mut tokenizer = Self { engine, name, settings, specials, end_tokens: Vec::new() };
        tokenizer.end_tokens = tokenizer.find_end_tokens();
        Ok(tokenizer)
    }

    /// The model's own.
    pub fn chat_template(&self) -> Option<&str> {
        self.settings.chat_template()
    }

    pub fn specials(&self) -> &BTreeMap<String, u32> {
        &self.specials
    }

    /// With the special tokens that the tokenizer adds itself, such as a beginning of sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.engine.encode_prompt(text).with_context(|| self.cannot("encode the prompt"))
    }

    /// Nothing in `text` becomes a special token, and none is added.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.engine.encode_plain(text).with_context(|| self.cannot("encode the messages"))
    }

    /// With special tokens read from `text` in transformers' way, if it is a `tokenizer.json`.
    pub fn encode_marked(&self, text: &str) -> Result<Option<Vec<u32>>> {
        self.engine
            .encode_marked(text)
            .transpose()
            .with_context(|| self.cannot("encode the messages"))
    }

    /// Without special tokens. Bytes that are no whole character become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.engine.decode(tokens).with_context(|| self.cannot("decode the model's tokens"))
    }

    fn cannot(&self, what: &str) -> String {
        format!("{} cannot {what}", self.name)
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The text of the token that transformers calls `name`, such as `bos_token`.
    pub fn named(&self, name: &str) -> Option<&str> {
        let usual: &[&str] = match name {
            "bos_token" => &BEGIN_TOKENS,
            "eos_token" => &END_TOKENS,
            _ => &[],
        };
        let known = usual.iter().copied().find(|&text| self.specials.contains_key(text));
        self.settings.token(name).or(known)
    }

    /// Models often pad their vocabulary a little, so a tokenizer may be slightly smaller.
    pub fn check_fits(&self, vocabulary: usize) -> Result<()> {
        let (size, name) = (self.engine.size(), &self.name);
        if size <= vocabulary && vocabulary - size <= (vocabulary / 16).max(63) {
            return Ok(());
        }
        Err(with_help(
            format!(
                "the tokenizer {name} does not fit the model: it has {size} tokens, and the model {vocabulary}"
            ),
            "give the tokenizer of the model that was exported with --tokenizer-path",
        ))
    }

    /// Those with a well-known name, and those that the configuration names.
    fn find_end_tokens(&self) -> Vec<u32> {
        let mut tokens =
            Vec::from_iter(END_TOKENS.iter().filter_map(|&it| self.specials.get(it)).copied());
        tokens.extend(self.named("eos_token").and_then(|text| self.id_of(text)));
        tokens.extend(self.settings.end_ids());
        tokens
    }

    /// If `text` is one token, special or not.
    fn id_of(&self, text: &str) -> Option<u32> {
        if let Some(&special) = self.specials.get(text) {
            return Some(special);
        }
        match self.engine.encode_marked(text)?.ok()?[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}
