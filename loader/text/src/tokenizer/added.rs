//! Added tokens for the kinds of file that cannot hold any: SentencePiece's and tiktoken's.

use std::collections::BTreeMap;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;

use super::{Codec, Outcome, Reveal, Settings};

/// Merges with no text. Put before a text, it takes the space that SentencePiece gives to a start.
const SHIELD: &str = "\u{10fffd}";

/// What such a file can do alone.
pub(super) trait Vocabulary: Send + Sync + 'static {
    /// The number of ids.
    fn size(&self) -> usize;
    /// The tokens that mark structure and are no text.
    fn specials(&self) -> BTreeMap<String, u32>;
    /// Of the token with this spelling.
    fn id_of(&self, text: &str) -> Option<u32>;
    /// The token that begins a prompt.
    fn beginning(&self) -> Option<u32>;
    /// Nothing in `text` becomes a special token, and none is added.
    fn encode_plain(&self, text: &str) -> Outcome<Vec<u32>>;
    /// Without special tokens, and without ids that it does not have.
    fn decode(&self, tokens: &[u32]) -> Outcome<String>;
    /// For a token that is stored as bytes.
    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>>;
}

/// Finds some tokens in a text.
struct Finder {
    patterns: AhoCorasick,
    ids: Vec<u32>,
}

impl Finder {
    fn new(tokens: &BTreeMap<u32, AddedToken>) -> Result<Self, String> {
        let patterns = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.values().map(|token| &token.content))
            .map_err(|error| format!("has too many added tokens: {error}"))?;
        Ok(Self { patterns, ids: tokens.keys().copied().collect() })
    }
}

pub(super) struct WithAdded<V> {
    vocabulary: V,
    /// Those of the settings, and the file's own special ones.
    tokens: BTreeMap<u32, AddedToken>,
    /// Only those of the settings: the original libraries read no special token from a prompt.
    in_prompts: Finder,
    in_templates: Finder,
    /// `None` is SentencePiece's own way: a space before each run of text.
    prefix_space: Option<PrependScheme>,
    /// What goes before a prompt, and after it.
    frame: [Option<u32>; 2],
}

impl<V: Vocabulary> WithAdded<V> {
    pub fn boxed(vocabulary: V, settings: &Settings) -> Result<Box<dyn Codec>, String> {
        let mut tokens = settings.added.clone();
        for special in settings.special_tokens() {
            if let Some(token) = tokens.values_mut().find(|it| it.content == special.content) {
                token.special = true;
            } else {
                let after = tokens.keys().last().map_or(0, |id| id.saturating_add(1));
                let new = after.max(vocabulary.size() as u32);
                tokens.entry(vocabulary.id_of(&special.content).unwrap_or(new)).or_insert(special);
            }
        }
        tokens.retain(|_, token| !token.content.is_empty());
        let in_prompts = Finder::new(&tokens)?;
        for (text, id) in vocabulary.specials() {
            if !text.is_empty() && !tokens.values().any(|token| token.content == text) {
                tokens.entry(id).or_insert_with(|| AddedToken::from(text, true));
            }
        }
        let (in_templates, prefix_space) = (Finder::new(&tokens)?, settings.prefix_space());
        let end = settings.token("eos_token").unwrap_or("</s>");
        let end = tokens.iter().find(|(_, token)| token.content == end).map(|(&id, _)| id);
        let frame = [
            vocabulary.beginning().filter(|_| settings.flag("add_bos_token") != Some(false)),
            end.filter(|_| settings.flag("add_eos_token") == Some(true)),
        ];
        Ok(Box::new(Self { vocabulary, tokens, in_prompts, in_templates, prefix_space, frame }))
    }

    fn encode(&self, text: &str, finder: &Finder, reveal: Reveal) -> Outcome<Vec<u32>> {
        let between = |start: usize, text: &str| {
            let text = String::from_iter(text.chars().map(reveal));
            let gets_space = self.prefix_space.is_none_or(|scheme| match scheme {
                _ if text.starts_with([' ', '▁']) => false,
                PrependScheme::First => start == 0,
                scheme => scheme == PrependScheme::Always,
            });
            if !gets_space && !text.is_empty() {
                let shielded = self.vocabulary.encode_plain(&format!("{SHIELD}{text}"))?;
                if let Some(ids) = shielded.strip_prefix(&*self.vocabulary.encode_plain(SHIELD)?) {
                    return Ok(ids.to_vec());
                }
            }
            self.vocabulary.encode_plain(&text)
        };
        let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        let (mut ids, mut done) = (Vec::new(), 0);
        for found in finder.patterns.find_iter(text) {
            let id = finder.ids[found.pattern()];
            let (token, before, after) =
                (&self.tokens[&id], &text[..found.start()], &text[found.end()..]);
            if token.single_word && (before.ends_with(is_in_word) || after.starts_with(is_in_word))
            {
                continue;
            }
            let before = before.get(done..).unwrap_or_default();
            ids.extend(between(done, if token.lstrip { before.trim_end() } else { before })?);
            ids.push(id);
            done = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
        }
        ids.extend(between(done, &text[done..])?);
        Ok(ids)
    }
}

impl<V: Vocabulary> Codec for WithAdded<V> {
    fn sizes(&self) -> (usize, usize) {
        let own = self.vocabulary.size();
        (own, self.tokens.keys().last().map_or(own, |&id| own.max(id as usize + 1)))
    }

    fn specials(&self) -> BTreeMap<String, u32> {
        let specials = self.tokens.iter().filter(|(_, token)| token.special);
        specials.map(|(&id, token)| (token.content.clone(), id)).collect()
    }

    fn encode_prompt(&self, text: &str) -> Outcome<Vec<u32>> {
        let ids = self.encode(text, &self.in_prompts, &|letter| letter)?;
        let [beginning, end] = self.frame;
        Ok(beginning.into_iter().chain(ids).chain(end).collect())
    }

    fn encode_marked(&self, text: &str, reveal: Reveal) -> Outcome<Vec<u32>> {
        self.encode(text, &self.in_templates, reveal)
    }

    fn decode(&self, tokens: &[u32]) -> Outcome<String> {
        let is_text = |id: &u32| self.tokens.get(id).is_none_or(|token| !token.special);
        let tokens = Vec::from_iter(tokens.iter().copied().filter(is_text));
        let mut text = String::new();
        for run in tokens.split_inclusive(|id| self.tokens.contains_key(id)) {
            let added = run.last().and_then(|id| self.tokens.get(id));
            let own = &run[..run.len() - usize::from(added.is_some())];
            if text.is_empty() && self.prefix_space != Some(PrependScheme::Never) {
                text = self.vocabulary.decode(own)?;
            } else {
                // Alone, the run would lose the space at its start.
                let shield = self.vocabulary.encode_plain(SHIELD)?;
                let both = self.vocabulary.decode(&[&shield, own].concat())?;
                text += both.strip_prefix(&self.vocabulary.decode(&shield)?).unwrap_or(&both);
            }
            text += added.map_or("", |token| &token.content);
        }
        Ok(text)
    }

    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>> {
        let added = self.tokens.get(&token).map(|added| added.content.clone().into_bytes());
        added.or_else(|| self.vocabulary.raw_bytes(token))
    }
}
