//! Forbids the tokens that a grammar does not allow next. llguidance does the work.

mod escapes;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use escapes::{Place, Unescaper};
use llguidance::api::TopLevelGrammar;
use llguidance::earley::Parser;
use llguidance::toktrie::{ApproximateTokEnv, Recognizer, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, panic_utils};

use crate::{Error, Result, Tokenizer};

/// In a row of the parser. An optional property takes four.
const MOST_ROW_ITEMS: usize = 8192;
/// Each takes about 1 KiB, and llguidance fails if more than 65,525 are left after its optimizer.
const MOST_SYMBOLS: usize = 100_000;
/// llguidance's trie cannot hold a longer token.
const MOST_TOKEN_BYTES: usize = 1000;
const MOST_MESSAGE_CHARS: usize = 500;
const NOTHING_FITS: &str = "no text fits it";

/// What a parser keeps for each byte that it has read, and for each item of its rows.
const BYTES_PER_BYTE: usize = 256;
const BYTES_PER_ITEM: usize = 32;

/// Follows one answer through its grammar. Clone a fresh one for each answer.
#[derive(Clone)]
pub struct Constraint {
    vocabulary: Arc<Vocabulary>,
    /// The alternatives that the answer still fits.
    matchers: Vec<Matcher>,
    tokens_read: usize,
}

impl Constraint {
    /// If the grammar `has_json`, its strings may be spelled with any escapes.
    pub(crate) fn new(
        grammar: TopLevelGrammar,
        has_json: bool,
        tokenizer: &Tokenizer,
    ) -> Result<Self, String> {
        let vocabulary =
            tokenizer.for_grammars.get_or_init(|| Ok(Vocabulary::of(tokenizer)?)).clone()?;
        let vocabulary =
            vocabulary.downcast::<Vocabulary>().map_err(|_| "the tokenizer has no trie")?;
        let parser = vocabulary.factory.create_parser(grammar).map_err(brief)?.parser;
        let matchers = vec![Matcher { parser, place: has_json.then(Place::default), bytes: 0 }];
        let mut constraint = Self { vocabulary, matchers, tokens_read: 0 };
        // Some faults show only now, and they should refuse the request and not fail it.
        constraint.allowed_after(&[]).map(|_| constraint)
    }

    pub(crate) fn or(mut self, other: Self) -> Self {
        self.matchers.extend(other.matchers);
        self
    }

    /// Sets the logits of the forbidden tokens to `-∞`. `tokens` is the whole answer so far.
    /// Gives about how many bytes of memory it has grown by.
    pub fn apply(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<usize> {
        let before = self.bytes();
        let allowed = self.allowed_after(tokens).map_err(Error::ConstraintFailed)?;
        // A model may have more logits than its tokenizer has tokens.
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, &word) in logits.chunks_mut(32).zip(words) {
            match word {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    let forbidden =
                        logits.iter_mut().zip(0..).filter(|(_, at)| word >> at & 1 == 0);
                    forbidden.for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
                }
            }
        }
        Ok(self.bytes().saturating_sub(before))
    }

    /// About what it holds beyond its grammar. Clones share their lexers, whose tables double as
    /// they grow.
    pub fn bytes(&self) -> usize {
        self.matchers.iter().map(|it| it.bytes + 2 * it.parser.lexer_stats().num_bytes).sum()
    }

    fn allowed_after(&mut self, tokens: &[u32]) -> Result<SimpleVob, String> {
        let (vocabulary, new) = (&self.vocabulary, tokens.get(self.tokens_read..).unwrap_or(&[]));
        self.tokens_read = tokens.len();
        let (mut allowed, mut problem) = (None::<SimpleVob>, String::new());
        self.matchers.retain_mut(|matcher| {
            let step = || {
                new.iter().try_for_each(|&token| matcher.read(token, vocabulary))?;
                matcher.allowed(vocabulary)
            };
            let mask = panic_utils::catch_unwind(AssertUnwindSafe(|| Ok({ step }())));
            let mask = mask.map_err(brief).flatten();
            match (&mask, &mut allowed) {
                (Ok(mask), Some(allowed)) => allowed.or(mask),
                (Ok(mask), None) => allowed = Some(mask.clone()),
                (Err(error), _) => problem.clone_from(error),
            }
            mask.is_ok()
        });
        allowed.ok_or(problem)
    }
}

#[derive(Clone)]
struct Matcher {
    parser: Parser,
    /// If the grammar has JSON.
    place: Option<Place>,
    /// What the parser has kept of the answer.
    bytes: usize,
}

impl Matcher {
    fn read(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<(), String> {
        let trie = vocabulary.trie();
        let mut bytes = trie.decode_raw(&[token]);
        if let Some(place) = self.place.as_mut().filter(|_| !trie.is_special_token(token)) {
            let decoded = self.parser.with_recognizer(|grammar| {
                let mut unescaper = Unescaper::new(grammar, *place);
                unescaper.trie_started("token");
                let fits = bytes.iter().all(|&byte| unescaper.try_push_byte(byte));
                unescaper.trie_finished();
                fits.then(|| (unescaper.place(), unescaper.decoded))
            });
            (*place, bytes) = decoded.ok_or(NOTHING_FITS)?;
        }
        let items = self.parser.stats().all_items;
        self.parser.apply_token(&bytes, token).map_err(brief)?;
        self.bytes += bytes.len() * BYTES_PER_BYTE;
        self.bytes += (self.parser.stats().all_items - items) * BYTES_PER_ITEM;
        Ok(())
    }

    fn allowed(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob, String> {
        let (trie, is_whole) = (vocabulary.trie(), self.parser.is_accepting());
        if is_whole && !self.parser.can_advance() {
            return Ok(trie.eos_token_set());
        }
        let mut allowed = self.parser.compute_bias(&*vocabulary.factory.slicer(), &[]);
        if let Some(place) = self.place {
            let is_in_escape = matches!(place, Place::InEscape(..));
            let (escaping, escaping_trie) = &vocabulary.escaping;
            if is_in_escape {
                allowed.set_all(false)
            } else {
                allowed.sub(escaping)
            }
            let candidates = if is_in_escape { trie } else { escaping_trie };
            self.parser.with_recognizer(|grammar| {
                candidates.add_bias(&mut Unescaper::new(grammar, place), &mut allowed, &[]);
            });
        }
        if is_whole {
            allowed.or(&trie.eos_token_set());
        }
        match self.parser.get_error() {
            Some(error) => Err(brief(error.message())),
            None if allowed.is_zero() => Err(NOTHING_FITS.into()),
            None => Ok(allowed),
        }
    }
}

/// A tokenizer's tokens, as grammars need them.
pub(crate) struct Vocabulary {
    factory: ParserFactory,
    /// Those with an escape that must be decoded.
    escaping: (SimpleVob, TokTrie),
}

impl Vocabulary {
    fn of(tokenizer: &Tokenizer) -> Result<Arc<Self>, String> {
        let factory = parser_factory(tokenizer)?;
        let trie = factory.tok_env().tok_trie();
        let mut escaping = trie.alloc_token_set();
        for token in (0..trie.vocab_size() as u32).filter(|&it| !trie.is_special_token(it)) {
            escaping.set(token as usize, escapes::needs_decoding(trie.token(token)));
        }
        let escaping_trie = trie.filter(&escaping);
        Ok(Arc::new(Self { factory, escaping: (escaping, escaping_trie) }))
    }

    fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }
}

/// Its tokenizer counts as not canonical. With a canonical one, llguidance first spells out all the
/// text that a grammar forces, and `a{1000000000}` would hold up the model for everyone.
fn parser_factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let ends = tokenizer.end_tokens().iter().copied();
    let ends = Vec::from_iter(ends.filter(|&it| (it as usize) < tokenizer.size()));
    let first_end = *ends.first().ok_or("the tokenizer has no token that ends a text")?;
    let word = |token| {
        let mut bytes = tokenizer.bytes_of(token);
        if tokenizer.is_special(token) || ends.contains(&token) {
            bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        } else if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
            // It is in no UTF-8 text, and would pass for the start of a special token.
            bytes.clear();
        }
        if bytes.len() > MOST_TOKEN_BYTES { Vec::new() } else { bytes }
    };
    let words = Vec::from_iter((0..tokenizer.size() as u32).map(word));
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
    let limits = factory.quiet().limits_mut();
    (limits.verbose_errors, limits.max_items_in_row) = (false, MOST_ROW_ITEMS);
    limits.max_grammar_size = MOST_SYMBOLS;
    Ok(factory)
}

/// llguidance's messages can quote a whole grammar, or give advice that a client cannot follow.
fn brief(error: impl ToString) -> String {
    let mut message = error.to_string();
    if message.contains("grammar.symbols.len()") {
        return "its grammar has too many symbols".into();
    }
    for tail in ["<backtrace>", "<non-verbose/>", "; consider making", ". Enable 'coerce"] {
        message.truncate(message.find(tail).unwrap_or(message.len()));
    }
    let words = Vec::from_iter(message.split_whitespace().take(MOST_MESSAGE_CHARS));
    words.join(" ").chars().take(MOST_MESSAGE_CHARS).collect()
}
