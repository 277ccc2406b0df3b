//! Text as people save it: with a byte-order mark, in UTF-16, with any line ends.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

/// Several times the largest real tokenizer, so that a model given by mistake is not read whole.
const MOST_BYTES: u64 = 256 << 20;

/// `-` is stdin.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    match source.take(MOST_BYTES).read_to_end(&mut bytes)? as u64 {
        MOST_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        _ => Ok(bytes),
    }
}

/// With every line ending in a line feed.
pub fn read(path: &Path) -> Result<String> {
    let name = if path == Path::new("-") { "stdin".into() } else { path.to_string_lossy() };
    let bytes = read_bytes(path).with_context(|| format!("{name} cannot be read"))?;
    let text = decode(&bytes).map_err(|problem| anyhow!("{name} {problem}; save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The text after any byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, &'static str> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text =
            char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| odd.is_empty()).map(Cow::Owned)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Cow::Borrowed),
    };
    // UTF-16 with no mark is valid UTF-8, if its letters are Latin.
    text.filter(|text| !text.contains('\0'))
        .ok_or("is neither UTF-8 nor UTF-16 with a byte-order mark")
}
