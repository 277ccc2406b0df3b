//! Whether an answer starts with reasoning.

use crate::Tokenizer;

pub(super) type Tags = [&'static str; 2];

const TAGS: [Tags; 2] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];
/// gpt-oss writes several messages, and the header of each names its channel.
pub(crate) const CHANNELS: Tags = ["<|channel|>", "<|message|>"];
/// Enough for a tag that is spelled a byte at a time, and the white space after it.
const TAIL_TOKENS: usize = 16;

/// How an answer marks its reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reasoning {
    pub(crate) tags: Tags,
    /// Whether the prompt has opened it already.
    pub has_begun: bool,
}

/// Those that a template spells. A vocabulary may have tags that its model was never trained with.
pub(super) fn tags_of(template: &str, tokenizer: &Tokenizer) -> Option<Tags> {
    let is_token = |tag: &&str| template.contains(tag) && tokenizer.specials().contains_key(*tag);
    if CHANNELS.iter().all(is_token) {
        return Some(CHANNELS);
    }
    TAGS.into_iter().find(|tags| tags.iter().any(|tag| template.contains(tag)))
}

impl Reasoning {
    /// The tag that ends it.
    pub fn closing_tag(&self) -> &'static str {
        self.tags[1]
    }

    /// Whether the answer is messages with headers, which only an [`crate::AnswerReader`] can tell apart.
    pub fn has_channels(&self) -> bool {
        self.tags == CHANNELS
    }

    /// `begun` is the start of the answer, which `prompt` ends with.
    pub(super) fn after(
        tags @ [opening, closing]: Tags,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        begun: &str,
    ) -> Option<Self> {
        if tags == CHANNELS {
            return begun.is_empty().then_some(Self { tags, has_begun: true });
        } else if !begun.trim().is_empty() {
            return (begun.rfind(opening) > begun.rfind(closing))
                .then_some(Self { tags, has_begun: true });
        }
        let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
        let tail = Vec::from_iter(tail.iter().flat_map(|&token| tokenizer.bytes_of(token)));
        let ends_with = |tag: &str| tail.trim_ascii_end().ends_with(tag.as_bytes());
        (!ends_with(closing)).then(|| Self { tags, has_begun: ends_with(opening) })
    }
}
