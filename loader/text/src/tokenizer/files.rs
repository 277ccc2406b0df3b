//! A tokenizer's file, and the settings that come with it.

use std::collections::BTreeMap;
use std::io;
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

    /// The size of the tokenizer's own file.
    pub fn bytes(&self) -> usize {
        self.tokenizer.len()
    }

    /// Of a file, or of the one in a folder.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { Self::path_in(path) } else { path.into() };
        let name = path.display().to_string();
        let tokenizer = text_file::read_bytes(&path).map_err(|error| Error::BadTokenizer {
            name: name.clone(),
            problem: format!("cannot be read: {error}"),
        })?;
        let read = |name: &str| match text_file::read_bytes(&path.with_file_name(name)) {
            // As in a copy of Hugging Face's cache without its blobs.
            Err(_)
                if path.with_file_name(name).is_symlink()
                    && !path.with_file_name(name).exists() =>
            {
                Err(io::Error::other("it is a link to a file that does not exist"))
            }
            outcome => outcome,
        };
        let settings =
            Settings::parse(read, |name| path.with_file_name(name).display().to_string())?;
        Ok(Self { name, tokenizer, settings })
    }

    /// Of a package's attachments, if a tokenizer is among them.
    pub fn among(
        mut attachments: BTreeMap<String, Vec<u8>>,
        package: &Path,
    ) -> Result<Option<Self>> {
        let Some(tokenizer) = TOKENIZERS.iter().find_map(|&name| attachments.remove(name)) else {
            return Ok(None);
        };
        let name = format!("in {}", package.display());
        // Attachments lie in one folder.
        let read = |name: &str| {
            attachments.get(&name.replace('/', ".")).cloned().ok_or(io::ErrorKind::NotFound.into())
        };
        let settings = Settings::parse(read, |file| format!("{file} {name}"))?;
        Ok(Some(Self { name, tokenizer, settings }))
    }
}
