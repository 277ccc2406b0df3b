//! A tokenizer's file, and the settings that come with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::settings::Settings;
use crate::{Error, Result, text_file};

const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", "original/tokenizer.model"];

/// What a [`Tokenizer`](crate::Tokenizer) is made from.
pub struct TokenizerFiles {
    /// For messages.
    pub(super) name: String,
    pub(super) tokenizer: Vec<u8>,
    pub(super) settings: Settings,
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
        let tokenizer = text_file::read_bytes(&path).map_err(|error| Error::BadTokenizer {
            name: name.clone(),
            problem: format!("cannot be read: {error}"),
        })?;
        let settings = Settings::parse(|it| text_file::read_bytes(&path.with_file_name(it)).ok());
        Ok(Self { name, tokenizer, settings })
    }

    /// Of a package's attachments, if a tokenizer is among them.
    pub fn among(mut attachments: BTreeMap<String, Vec<u8>>, package: &Path) -> Option<Self> {
        let tokenizer = TOKENIZERS.iter().find_map(|&name| attachments.remove(name))?;
        let settings = Settings::parse(|name| attachments.get(name).cloned());
        Some(Self { name: format!("in {}", package.display()), tokenizer, settings })
    }
}
