//! Text to tokens and back, by any of three kinds of file.

mod added;
mod bpe;
mod files;
mod json;
mod sentencepiece;
mod settings;
mod tiktoken;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use added::WithAdded;
pub use files::TokenizerFiles;
use settings::Settings;

use crate::{Error, Result, text_file};

/// What model families call the tokens that end a text, for a tokenizer that comes with no list.
const END_TOKENS: [&str; 11] = [
    "</s>",
    "<eos>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|return|>",
    "<|call|>",
];
const BEGIN_TOKENS: [&str; 3] = ["<|begin_of_text|>", "<s>", "<bos>"];

/// With the error of whichever library reads that kind of file.
type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Gives the character that one in a text stands for.
type Reveal<'a> = &'a dyn Fn(char) -> char;

/// The byte that a piece such as `<0xC3>` stands for, in a vocabulary with byte fallback.
fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|it| it.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// One kind of file, with the tokens that its settings add.
trait Codec: Any + Send + Sync {
    /// The number of ids without the added tokens that follow the file's own, and with them.
    fn sizes(&self) -> (usize, usize);
    /// The tokens that mark structure and are no text.
    fn specials(&self) -> BTreeMap<String, u32>;
    /// As its Python original does for a prompt, with a beginning of sequence if it has one.
    fn encode_prompt(&self, text: &str) -> Outcome<Vec<u32>>;
    /// Reads special tokens from `text`, and adds none. The text between them is revealed first.
    fn encode_marked(&self, text: &str, reveal: Reveal) -> Outcome<Vec<u32>>;
    /// Without special tokens, and without ids that it does not have.
    fn decode(&self, tokens: &[u32]) -> Outcome<String>;
    /// For a token that is stored as bytes, which may be no whole character.
    fn raw_bytes(&self, token: u32) -> Option<Vec<u8>>;
}

/// A `tokenizer.json`, a SentencePiece model or a tiktoken file. Threads can share one.
pub struct Tokenizer {
    codec: Box<dyn Codec>,
    /// For messages.
    name: String,
    settings: Settings,
    specials: BTreeMap<String, u32>,
    spellings: BTreeMap<u32, String>,
    end_tokens: Vec<u32>,
    /// Some tokens with their text, to put before one whose leading space should stay.
    anchor: OnceLock<(Vec<u32>, String)>,
    /// What the first constraint has worked out about the tokens, for the later ones.
    #[cfg(feature = "constraints")]
    pub(crate) for_grammars:
        OnceLock<Result<std::sync::Arc<dyn std::any::Any + Send + Sync>, String>>,
}

impl Tokenizer {
    /// Its kind is told from its content.
    pub fn new(files: TokenizerFiles) -> Result<Self> {
        let TokenizerFiles { name, tokenizer: bytes, settings } = files;
        let codec: Result<Box<dyn Codec>, String> = match text_file::decode(&bytes) {
            Some(text) if text.trim_start().starts_with('{') => json::parse(&text, &settings),
            Some(text) if tiktoken::is_one(&text) => {
                tiktoken::parse(&text).and_then(|it| WithAdded::boxed(it, &settings))
            }
            Some(text) if text.starts_with("version https://git-lfs") => {
                Err("is a Git LFS pointer; fetch the file with `git lfs pull`".into())
            }
            _ => sentencepiece::parse(&bytes).and_then(|it| WithAdded::boxed(it, &settings)),
        };
        let codec = codec.map_err(|problem| Error::BadTokenizer { name: name.clone(), problem })?;
        let specials = codec.specials();
        let mut tokenizer = Self {
            spellings: specials.iter().map(|(text, &token)| (token, text.clone())).collect(),
            codec,
            name,
            settings,
            specials,
            end_tokens: Vec::new(),
            anchor: OnceLock::new(),
            #[cfg(feature = "constraints")]
            for_grammars: OnceLock::new(),
        };
        tokenizer.end_tokens = tokenizer.find_end_tokens();
        Ok(tokenizer)
    }

    /// Its file's path, or "in" and the path of the package that holds it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The model's own. `name` is `default` or `tool_use`.
    pub(crate) fn chat_template(&self, name: &str) -> Option<&str> {
        self.settings.chat_template(name)
    }

    /// The tokens that mark structure and are no text, by their spelling.
    pub fn specials(&self) -> &BTreeMap<String, u32> {
        &self.specials
    }

    /// Whether it is one of [`Self::specials`].
    pub fn is_special(&self, token: u32) -> bool {
        self.spellings.contains_key(&token)
    }

    /// The number of ids.
    pub fn size(&self) -> usize {
        self.codec.sizes().1
    }

    /// What a token adds in the middle of a text, or a special token's spelling. It is empty for an
    /// id that the tokenizer does not have.
    pub fn bytes_of(&self, token: u32) -> Vec<u8> {
        let spelling = self.spellings.get(&token).map(|text| text.clone().into_bytes());
        spelling.or_else(|| self.codec.raw_bytes(token)).unwrap_or_else(|| {
            let (anchor, anchor_text) = self.anchor.get_or_init(|| {
                let tokens = self.codec.encode_marked("a", &|it| it).unwrap_or_default();
                let text = self.codec.decode(&tokens).unwrap_or_default();
                (tokens, text)
            });
            let text = self.codec.decode(&[anchor, &[token][..]].concat()).unwrap_or_default();
            text.strip_prefix(anchor_text).unwrap_or_default().into()
        })
    }

    /// With the special tokens that the tokenizer adds itself, such as a beginning of sequence.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.codec.encode_prompt(text).map_err(|error| self.cannot("encode the prompt", error))
    }

    /// Refuses a long text that cannot fit `context` tokens. Encoding takes hundreds of bytes for each
    /// token, so this counts them a piece at a time, and stops as soon as it knows.
    pub fn check_length(&self, text: &str, context: usize) -> Result<()> {
        const PIECE_BYTES: usize = 32 << 10;
        /// More than a cut can add, even one through the longest token.
        const SLACK: usize = 64;
        let (mut rest, mut count) = (text, 0);
        while rest.len() > PIECE_BYTES {
            let cut = (0..=PIECE_BYTES).rfind(|&at| rest.is_char_boundary(at)).unwrap_or(0);
            let (piece, after) = rest.split_at(cut);
            (rest, count) = (after, count + self.encode(piece)?.len().saturating_sub(SLACK));
            if count > context {
                return Err(Error::FarTooLong { context });
            }
        }
        Ok(())
    }

    /// A warning, if `tokens` from [`Self::encode`] start with a beginning of sequence twice: the
    /// tokenizer's, and one that the text spelled out.
    pub fn doubled_beginning(&self, tokens: &[u32]) -> Option<String> {
        let [first, second, ..] = tokens else { return None };
        if first != second || self.encode("").ok()?.first() != Some(first) {
            return None;
        }
        let (text, _) = self.specials.iter().find(|(_, id)| *id == first)?;
        Some(format!(
            "the prompt starts with {text}, and the tokenizer adds another; leave it out of the prompt"
        ))
    }

    /// Reads special tokens from `text`, and adds none. The text between them is revealed first.
    pub(crate) fn encode_marked(&self, text: &str, reveal: Reveal) -> Result<Vec<u32>> {
        let tokens = self.codec.encode_marked(text, reveal);
        tokens.map_err(|error| self.cannot("encode the messages", error))
    }

    /// Without special tokens. Bytes that are no whole character become U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.codec.decode(tokens).map_err(|error| self.cannot("decode the model's tokens", error))
    }

    fn cannot(&self, task: &'static str, reason: impl ToString) -> Error {
        Error::TokenizerFailed { name: self.name.clone(), task, reason: reason.to_string() }
    }

    /// Those that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The names that transformers has for tokens, such as `bos_token`, with their texts.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = self.settings.token_names().chain(["bos_token", "eos_token"]);
        names.filter_map(|name| Some((name, self.named(name)?)))
    }

    fn named(&self, name: &str) -> Option<&str> {
        let usual: &[&str] = match name {
            "bos_token" => &BEGIN_TOKENS,
            "eos_token" => &END_TOKENS,
            _ => &[],
        };
        let known = usual.iter().copied().find(|&text| self.specials.contains_key(text));
        self.settings.token(name).or(known)
    }

    /// Models often pad their vocabulary a little, so a tokenizer may be slightly smaller. It may
    /// also add a few tokens that the model lacks, such as one for padding.
    pub fn check_fits(&self, vocabulary: usize) -> Result<()> {
        let (own, size) = self.codec.sizes();
        if own <= vocabulary && vocabulary.abs_diff(size) <= (vocabulary / 16).max(63) {
            return Ok(());
        }
        Err(Error::WrongTokenizer { name: self.name.clone(), size, vocabulary })
    }

    /// Those that the checkpoint names. Only if it lists none, those with a well-known name.
    fn find_end_tokens(&self) -> Vec<u32> {
        let mut tokens = Vec::from_iter(self.settings.end_ids());
        if tokens.is_empty() {
            // gpt-oss's `<|end|>` ends one message of an answer.
            let has_channels = self.specials.contains_key("<|channel|>");
            let names = END_TOKENS.into_iter().filter(|&it| it != "<|end|>" || !has_channels);
            tokens.extend(names.filter_map(|it| self.specials.get(it)));
        }
        tokens.extend(self.settings.token("eos_token").and_then(|text| self.id_of(text)));
        tokens
    }

    /// If `text` is one token, special or not.
    fn id_of(&self, text: &str) -> Option<u32> {
        if let Some(&special) = self.specials.get(text) {
            return Some(special);
        }
        match self.codec.encode_marked(text, &|it| it).ok()?[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}
