//! Hugging Face's `tokenizer.json`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde_json::Value;

use crate::failure::with_help;

/// The file itself does not say which tokens end a text. These are what model families call them.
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

/// Several times the largest real one, so that a model given by mistake is not read whole.
const MOST_BYTES: u64 = 256 << 20;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub const FILE_NAME: &str = "tokenizer.json";

    /// Opens a file, or the one in a folder.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(Self::FILE_NAME) } else { path.into() };
        let refuse = |problem: String| {
            let help = "give the model's tokenizer.json with --tokenizer-path, or token ids with --prompt-ids";
            with_help(format!("the tokenizer {} {problem}", path.display()), help)
        };
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes))
            .map_err(|error| refuse(format!("cannot be read: {error}")))?;
        let json = json_text(&bytes).map_err(|problem| refuse(problem.into()))?;
        let mut inner: tokenizers::Tokenizer = json
            .parse()
            .map_err(|error| refuse(format!("is not a valid tokenizer.json: {error}")))?;
        // Left over from training, these would silently cut or pad the prompt.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let end_tokens = find_end_tokens(&inner, &path);
        Ok(Self { inner, path, end_tokens })
    }

    /// With the special tokens that the tokenizer adds itself, such as a beginning of sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, true);
        Ok(encoding
            .map_err(|error| anyhow!("{} cannot encode the prompt: {error}", self.path.display()))?
            .get_ids()
            .to_vec())
    }

    /// Without special tokens. Bytes that are no whole character become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner
            .decode(tokens, true)
            .map_err(|error| anyhow!("{} cannot decode {tokens:?}: {error}", self.path.display()))
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Models often pad their vocabulary a little, so a tokenizer may be slightly smaller.
    pub fn check_fits(&self, vocabulary: usize) -> Result<()> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        let size =
            added.map(|&id| id as usize + 1).fold(self.inner.get_vocab_size(false), usize::max);
        if size <= vocabulary && vocabulary - size <= (vocabulary / 16).max(63) {
            return Ok(());
        }
        let path = self.path.display();
        Err(with_help(
            format!(
                "the tokenizer {path} does not fit the model: it has {size} tokens, and the model {vocabulary}"
            ),
            "give the tokenizer.json of the model that was exported with --tokenizer-path",
        ))
    }
}

/// The text of a JSON object, after any byte-order mark.
fn json_text(bytes: &[u8]) -> Result<&str, &'static str> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err("is UTF-16; save it as UTF-8");
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err("is not JSON; SentencePiece and tiktoken files are not supported");
    }
    str::from_utf8(bytes).map_err(|_| "is not UTF-8")
}

/// Those with a well-known name, and those that the configuration files beside `path` name.
fn find_end_tokens(tokenizer: &tokenizers::Tokenizer, path: &Path) -> Vec<u32> {
    let field = |file: &str, name: &str| -> Option<Value> {
        let bytes = fs::read(path.with_file_name(file)).ok()?;
        serde_json::from_str::<Value>(json_text(&bytes).ok()?).ok()?.get(name).cloned()
    };
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let mut tokens: Vec<u32> =
        END_TOKENS.iter().filter_map(|&name| added.get(name).copied()).collect();
    if let Some(token) = field("tokenizer_config.json", "eos_token") {
        tokens.extend(
            token
                .as_str()
                .or(token["content"].as_str())
                .and_then(|name| tokenizer.token_to_id(name)),
        );
    }
    if let Some(ids) = field("generation_config.json", "eos_token_id") {
        let ids = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
        tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }
    tokens
}
