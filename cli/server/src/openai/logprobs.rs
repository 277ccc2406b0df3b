//! Logprobs in the two shapes that the API has. They can be most of a response, so each is written
//! straight to its text.

use std::collections::BTreeSet;
use std::fmt::Write as _;

use aotload_engine::Logprob;
use aotload_text::Tokenizer;
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

/// What OpenAI gives for a token that cannot come, as JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

/// A token in a text.
pub struct Scored {
    pub token: u32,
    /// The characters before it, from the start of the prompt.
    pub offset: usize,
    /// A prompt's first token has none.
    pub logprob: Option<Logprob>,
}

pub struct Logprobs<'a> {
    pub tokens: Vec<Scored>,
    pub tokenizer: &'a Tokenizer,
    pub is_chat: bool,
}

/// Writes what an iterator gives as a list.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.clone())
    }
}

#[derive(Serialize)]
struct ChatToken {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken>>,
}

/// The alternatives by their texts, and the token itself if it is not among them.
struct TextAlternatives<'a>(&'a Logprob, &'a Tokenizer);

impl Serialize for TextAlternatives<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(Logprob { token, logprob, top, .. }, tokenizer) = self;
        let all = top.iter().copied().chain([(*token, *logprob)]);
        let all = all
            .map(|(token, logprob)| (spelled(&tokenizer.bytes_of(token)), logprob.max(IMPOSSIBLE)));
        let mut seen = BTreeSet::new();
        out.collect_map(all.filter(|(text, _)| seen.insert(text.clone())))
    }
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (tokens, tokenizer) = (self.tokens.iter(), self.tokenizer);
        let logprobs = tokens.clone().map(|it| it.logprob.as_ref());
        let mut fields = out.serialize_map(None)?;
        if self.is_chat {
            let alone = |&(token, logprob): &(u32, f32)| {
                let (bytes, logprob) = (tokenizer.bytes_of(token), logprob.max(IMPOSSIBLE));
                ChatToken { token: spelled(&bytes), logprob, bytes, top_logprobs: None }
            };
            let with_top = |it: &Logprob| ChatToken {
                top_logprobs: Some(it.top.iter().map(alone).collect()),
                ..alone(&(it.token, it.logprob))
            };
            fields.serialize_entry("content", &List(logprobs.flatten().map(with_top)))?;
            fields.serialize_entry("refusal", &())?;
        } else {
            let texts = tokens.clone().map(|it| spelled(&tokenizer.bytes_of(it.token)));
            let own = logprobs.clone().map(|it| it.map(|it| it.logprob.max(IMPOSSIBLE)));
            let top = logprobs.map(|it| it.map(|it| TextAlternatives(it, tokenizer)));
            fields.serialize_entry("tokens", &List(texts))?;
            fields.serialize_entry("token_logprobs", &List(own))?;
            fields.serialize_entry("top_logprobs", &List(top))?;
            fields.serialize_entry("text_offset", &List(tokens.map(|it| it.offset)))?;
        }
        fields.end()
    }
}

/// As at OpenAI, a part of a character is `bytes:\xe2\x80`.
fn spelled(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map(String::from).unwrap_or_else(|_| {
        bytes.iter().fold("bytes:".into(), |mut text, byte| {
            _ = write!(text, "\\x{byte:02x}");
            text
        })
    })
}

/// How many characters start in these bytes.
pub fn characters_in(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

/// Each of a prompt's tokens, with the characters of `text` before it. The tokenizer may have added
/// special tokens and spaces that the text does not have.
pub fn offsets(tokenizer: &Tokenizer, tokens: &[u32], text: &str) -> Vec<(u32, usize)> {
    let (mut rest, mut offset) = (text.as_bytes(), 0);
    let place = |&token: &u32| {
        let bytes = tokenizer.bytes_of(token);
        let len = match rest.starts_with(&bytes) {
            true => bytes.len(),
            false if tokenizer.is_special(token) => 0,
            false => bytes.strip_prefix(b" ").unwrap_or(&bytes).len(),
        };
        let (own, after) = rest.split_at(len.min(rest.len()));
        let start = offset;
        (rest, offset) = (after, offset + characters_in(own));
        (token, start)
    };
    tokens.iter().map(place).collect()
}
