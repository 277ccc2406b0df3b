//! Tokens for a model that embeds a text, or scores a pair of them.

use tokenizers::{Encoding, Token, Tokenizer, TruncationParams, truncate_encodings};

use crate::{Error, Result};

/// More tokens than a cut through a word can change.
const SLACK: usize = 128;
/// Few texts have more bytes in a token.
const TOKEN_BYTES: usize = 8;

/// A text or a pair with its special tokens.
#[derive(Debug, PartialEq)]
pub struct Encoded {
    /// Their ids.
    pub tokens: Vec<u32>,
    /// Which text of a pair each belongs to.
    pub types: Vec<u32>,
}

/// The `tokenizer.json` that the exporter has written for an encoder.
pub struct EncoderTokenizer {
    inner: Tokenizer,
    name: String,
    /// The special tokens before and after a single text.
    frame: [Vec<u32>; 2],
}

impl EncoderTokenizer {
    /// The memory that each byte of a text takes while it is read.
    pub const GROWTH: usize = 400;

    /// `name` is for messages.
    pub fn new(json: &[u8], name: String) -> Result<Self> {
        let read = || -> tokenizers::Result<_> {
            let mut inner = Tokenizer::from_bytes(json)?;
            inner.with_padding(None).with_truncation(None)?;
            let framed = inner.encode_fast("a", true)?;
            let (ids, marks) = (framed.get_ids(), framed.get_special_tokens_mask().iter());
            let before = marks.clone().take_while(|&&it| it == 1).count();
            let after = marks.skip(before).rev().take_while(|&&it| it == 1).count();
            Ok((inner, [ids[..before].into(), ids[ids.len() - after..].into()]))
        };
        match read() {
            Ok((inner, frame)) => Ok(Self { inner, name, frame }),
            Err(error) => {
                Err(Error::BadTokenizer { name, problem: format!("is not valid: {error}") })
            }
        }
    }

    /// The special tokens before and after a single text.
    pub fn frame(&self) -> &[Vec<u32>; 2] {
        &self.frame
    }

    /// Without special tokens. It reads only as far as gives more than `limit` tokens. `will_read` hears of each length first.
    pub fn words<E: From<Error>>(
        &self,
        text: &str,
        limit: usize,
        mut will_read: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let enough = limit.saturating_add(SLACK);
        let mut len = enough.saturating_mul(TOKEN_BYTES);
        loop {
            let end = (0..=len.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
            will_read(end)?;
            let words =
                self.inner.encode_fast(&text[..end], false).map_err(|it| self.failed(it))?;
            if end == text.len() || words.len() > enough {
                return Ok(words.get_ids().into());
            }
            len = len.saturating_mul(2);
        }
    }

    /// With the special tokens, in at most `limit`. Of a pair, the longer text is cut first. The flag
    /// tells whether anything was cut.
    pub fn join(
        &self,
        first: &[u32],
        second: Option<&[u32]>,
        limit: usize,
    ) -> Result<(Encoded, bool)> {
        // Beyond the limit, it matters only which text is the longer.
        let start_of = |text: &[u32], other: &[u32], type_id| {
            let kept = text.iter().take(limit.saturating_add((text.len() > other.len()).into()));
            let tokens = kept.map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), type_id)
        };
        let join = || -> tokenizers::Result<_> {
            let nothing = second.map(|_| Encoding::default());
            let specials = self.inner.post_process(Encoding::default(), nothing, true)?.len();
            let max_length = limit.checked_sub(specials).filter(|&it| it > 1);
            let max_length = max_length.ok_or("the limit leaves no room for it")?;
            let is_cut = first.len() + second.map_or(0, <[_]>::len) > max_length;
            let (mut first, mut second) = truncate_encodings(
                start_of(first, second.unwrap_or_default(), 0),
                second.map(|it| start_of(it, first, 1)),
                &TruncationParams { max_length, ..Default::default() },
            )?;
            // Otherwise each part that was cut off is joined with each of the other text's.
            [&mut first].into_iter().chain(&mut second).for_each(|it| drop(it.take_overflowing()));
            let whole = self.inner.post_process(first, second, true)?;
            Ok((
                Encoded { tokens: whole.get_ids().into(), types: whole.get_type_ids().into() },
                is_cut,
            ))
        };
        join().map_err(|error| self.failed(error))
    }

    fn failed(&self, reason: impl ToString) -> Error {
        let name = format!("the tokenizer {}", self.name);
        Error::TokenizerFailed { name, task: "encode the text", reason: reason.to_string() }
    }
}
