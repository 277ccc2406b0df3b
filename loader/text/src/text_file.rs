//! Text as people save it: with a byte-order mark, in UTF-16, with any line ends.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, UTF_8};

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
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into()
    })
}

/// The text after any byte-order mark.
pub(crate) fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    // UTF-16 with no mark is valid UTF-8, if its letters are Latin.
    (!is_malformed && !text.contains('\0')).then_some(text)
}

/// The lines of stdin, read as [`read`] does, each as soon as it has come.
pub struct StdinLines {
    /// `None` after the end.
    decoder: Option<Decoder>,
    pending: String,
    /// A line feed that follows a carriage return belongs to it.
    follows_return: bool,
}

impl Default for StdinLines {
    fn default() -> Self {
        Self { decoder: Some(UTF_8.new_decoder()), pending: String::new(), follows_return: false }
    }
}

impl StdinLines {
    /// Gives how much text there was before.
    fn read_more(&mut self, mut decoder: Decoder) -> Result<usize> {
        let (mut stdin, before, name) = (io::stdin().lock(), self.pending.len(), "stdin".into());
        let bytes = match stdin.fill_buf() {
            Ok(_) if before as u64 >= MOST_BYTES => {
                return Err(Error::Unreadable { name, cause: io::ErrorKind::FileTooLarge.into() });
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {
                self.decoder = Some(decoder);
                return Ok(before);
            }
            Err(cause) => return Err(Error::Unreadable { name, cause }),
            Ok(bytes) => bytes,
        };
        self.pending
            .reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (outcome, count) = decoder.decode_to_string_without_replacement(
            bytes,
            &mut self.pending,
            bytes.is_empty(),
        );
        if outcome != DecoderResult::InputEmpty || self.pending[before..].contains('\0') {
            self.pending.clear();
            return Err(Error::NotText { name });
        }
        self.decoder = (count > 0).then_some(decoder);
        stdin.consume(count);
        Ok(before)
    }
}

impl Iterator for StdinLines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut searched = 0;
        loop {
            if !self.pending.is_empty()
                && std::mem::take(&mut self.follows_return)
                && self.pending.starts_with('\n')
            {
                self.pending.remove(0);
            }
            if let Some(end) = self.pending[searched..].find(['\r', '\n']) {
                let mut line = String::from_iter(self.pending.drain(..=searched + end));
                self.follows_return = line.pop() == Some('\r');
                return Some(Ok(line));
            }
            let Some(decoder) = self.decoder.take() else {
                return Some(std::mem::take(&mut self.pending)).filter(|it| !it.is_empty()).map(Ok);
            };
            match self.read_more(decoder) {
                Ok(before) => searched = before,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
