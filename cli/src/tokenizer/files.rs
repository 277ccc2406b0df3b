//! A tokenizer's file, and the settings that come with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::failure::with_help;
use crate::text_file;

const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", "original/tokenizer.model"];
const SETTINGS: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

pub struct TokenizerFiles {
    /// For messages.
    name: String,
    tokenizer: Vec<u8>,
    settings: BTreeMap<String, Vec<u8>>,
}

pub(super) fn refusal(name: &str, problem: &str) -> anyhow::Error {
    let help = "give the model's tokenizer.json or tokenizer.model with --tokenizer-path, or token ids with --prompt-ids";
    with_help(format!("the tokenizer {name} {problem}"), help)
}

impl TokenizerFiles {
    /// The tokenizer in a folder, or else where the usual one would be.
    pub fn path_in(folder: &Path) -> PathBuf {
        let mut paths = TOKENIZERS.iter().map(|name| folder.join(name));
        paths.find(|path| path.is_file()).unwrap_or_else(|| folder.join(TOKENIZERS[0]))
    }

    /// Of a file, or of the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { Self::path_in(path) } else { path.into() };
        let name = path.display().to_string();
        let tokenizer = text_file::read_bytes(&path)
            .map_err(|error| refusal(&name, &format!("cannot be read: {error}")))?;
        let setting =
            |it: &str| Some((it.into(), text_file::read_bytes(&path.with_file_name(it)).ok()?));
        Ok(Self { name, tokenizer, settings: SETTINGS.into_iter().filter_map(setting).collect() })
    }

    /// Of a package's attachments, if a tokenizer is among them.
    pub fn among(mut settings: BTreeMap<String, Vec<u8>>, package: &Path) -> Option<Self> {
        let tokenizer = TOKENIZERS.iter().find_map(|&name| settings.remove(name))?;
        Some(Self { name: format!("in {}", package.display()), tokenizer, settings })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn take_tokenizer(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.tokenizer)
    }

    pub fn text(&self, file: &str) -> Option<String> {
        text_file::decode(self.settings.get(file)?).ok().map(String::from)
    }

    pub fn field(&self, file: &str, name: &str) -> Option<Value> {
        Some(serde_json::from_str::<Value>(&self.text(file)?).ok()?.get_mut(name)?.take())
    }
}
