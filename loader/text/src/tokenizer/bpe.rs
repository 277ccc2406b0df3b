//! The plain byte-pair model of a `tokenizer.json`. For 200,000 tokens, the library's own delays the
//! first token by 0.4 s more: see `benches/tokenizer.rs`. It still serves any other model.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::path::{Path, PathBuf};

use ahash::RandomState;
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use tokenizers::models::bpe::BpeTrainer;
use tokenizers::{Model, Token};

pub(super) struct Bpe {
    ids: HashMap<String, u32, RandomState>,
    texts: Vec<String>,
    /// The rank and the result of each pair that merges.
    merges: HashMap<(u32, u32), (u32, u32), RandomState>,
    has_byte_fallback: bool,
    takes_whole_words: bool,
}

#[derive(Deserialize)]
struct File<'a> {
    r#type: String,
    vocab: HashMap<String, u32, RandomState>,
    #[serde(borrow)]
    merges: Vec<Merge<'a>>,
    dropout: Option<f32>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

impl<'de> Deserialize<'de> for Bpe {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        File::deserialize(deserializer)?.try_into().map_err(de::Error::custom)
    }
}

impl TryFrom<File<'_>> for Bpe {
    type Error = &'static str;

    fn try_from(file: File) -> Result<Self, Self::Error> {
        const OTHER: &str = "it is no plain BPE model";
        let (ids, has_byte_fallback) = (file.vocab, file.byte_fallback == Some(true));
        let knows_all_bytes = || (0..=u8::MAX).all(|byte| ids.contains_key(&byte_token(byte)));
        let affixes = [file.continuing_subword_prefix, file.end_of_word_suffix];
        if file.r#type != "BPE"
            || file.dropout.is_some()
            || affixes.iter().flatten().any(|it| !it.is_empty())
            || if has_byte_fallback { !knows_all_bytes() } else { file.unk_token.is_some() }
        {
            return Err(OTHER);
        }
        let mut texts = vec![String::new(); ids.len()];
        for (text, &id) in &ids {
            texts.get_mut(id as usize).ok_or(OTHER)?.clone_from(text);
        }
        let mut merges = HashMap::with_capacity_and_hasher(file.merges.len(), RandomState::new());
        let mut joined = String::new();
        for (rank, Merge(left, right)) in (0..).zip(&file.merges) {
            joined.clear();
            joined.extend([&**left, right]);
            let id = |text: &str| ids.get(text).copied().ok_or(OTHER);
            merges.insert((id(left)?, id(right)?), (rank, id(&joined)?));
        }
        Ok(Self {
            ids,
            texts,
            merges,
            has_byte_fallback,
            takes_whole_words: file.ignore_merges == Some(true),
        })
    }
}

/// A link in a word's chain of tokens. One that has been merged away has no id.
#[derive(Clone, Copy)]
struct Link {
    id: Option<u32>,
    previous: usize,
    next: usize,
}

impl Bpe {
    fn ids_of(&self, word: &str) -> Vec<u32> {
        if let Some(id) = self.takes_whole_words.then(|| self.token_to_id(word)).flatten() {
            return vec![id];
        }
        let mut singles = Vec::new();
        for letter in word.split_inclusive(|_| true) {
            match self.token_to_id(letter) {
                None if self.has_byte_fallback => {
                    singles
                        .extend(letter.bytes().filter_map(|it| self.token_to_id(&byte_token(it))));
                }
                known => singles.extend(known),
            }
        }
        let link = |(at, id): (usize, u32)| Link {
            id: Some(id),
            previous: at.wrapping_sub(1),
            next: at + 1,
        };
        let mut chain = Vec::from_iter(singles.into_iter().enumerate().map(link));
        let merge_at = |chain: &[Link], at: usize| {
            let left = chain.get(at)?;
            let &(rank, result) = self.merges.get(&(left.id?, chain.get(left.next)?.id?))?;
            Some(Reverse((rank, at, result)))
        };
        let mut queue =
            BinaryHeap::from_iter((0..chain.len()).filter_map(|at| merge_at(&chain, at)));
        while let Some(merge @ Reverse((_, at, result))) = queue.pop() {
            if merge_at(&chain, at) != Some(merge) {
                continue; // One of the two has changed since.
            }
            let right = chain[at].next;
            let after = chain[right].next;
            (chain[at].id, chain[at].next, chain[right].id) = (Some(result), after, None);
            if let Some(link) = chain.get_mut(after) {
                link.previous = at;
            }
            queue
                .extend([chain[at].previous, at].into_iter().filter_map(|at| merge_at(&chain, at)));
        }
        chain.into_iter().filter_map(|link| link.id).collect()
    }
}

impl Model for Bpe {
    type Trainer = BpeTrainer;

    /// We ask for nothing but the ids.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        Ok(self.ids_of(word).into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect())
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.ids.get(token).copied()
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.texts.get(id as usize).cloned()
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.ids.clone().into_iter().collect()
    }

    fn get_vocab_size(&self) -> usize {
        self.ids.len()
    }

    fn save(&self, _folder: &Path, _prefix: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("this model can only be read".into())
    }

    fn get_trainer(&self) -> BpeTrainer {
        BpeTrainer::default()
    }
}

/// Older files write `"a b"`, and newer ones `["a", "b"]`.
struct Merge<'a>(Cow<'a, str>, Cow<'a, str>);

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

fn halves<E: de::Error>(text: &str) -> Result<(&str, &str), E> {
    text.split_once(' ').ok_or_else(|| E::custom("a merge has one part"))
}

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge<'de>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a merge")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Merge<'de>, E> {
        halves(text).map(|(left, right)| Merge(left.into(), right.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Merge<'de>, E> {
        halves(text).map(|(left, right)| Merge(left.to_owned().into(), right.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<Merge<'de>, A::Error> {
        let (Text(left), Text(right)) =
            Deserialize::deserialize(de::value::SeqAccessDeserializer::new(pair))?;
        Ok(Merge(left, right))
    }
}
