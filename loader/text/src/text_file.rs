//! Text as people save it: with a byte-order mark, in UTF-16, with any line ends.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::{Error, Result};

/// Several times the largest real tokenizer, so that a model given by mistake is not read whole.
const MOST_BYTES: u64 = 256 << 20;

/// `-` is stdin.
pub(crate) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    match source.take(MOST_BYTES).read_to_end(&mut bytes)? as u64 {
        MOST_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        _ => Ok(bytes),
    }
}

/// With every line ending in a line feed. `-` is stdin.
pub fn read(path: &Path) -> Result<String> {
    let name = || if path == Path::new("-") { "stdin".into() } else { path.display().to_string() };
    let bytes = read_bytes(path).map_err(|cause| Error::Unreadable { name: name(), cause })?;
    let text = decode(&bytes).ok_or_else(|| Error::NotText { name: name() })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The text after any byte-order mark.
pub(crate) fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 with no mark is valid UTF-8, if its letters are Latin.
    (!is_malformed && !text.contains('\0')).then_some(text)
}
