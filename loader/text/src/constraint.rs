//! Forbids the tokens that a grammar does not allow next. llguidance does the work.

use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::{Error, Result, Tokenizer};

/// llguidance recurses for each property and each reference. Only the pages that it uses are taken.
const COMPILER_STACK: usize = 128 << 20;
/// In a row of the parser. An optional property takes four.
const MOST_ROW_ITEMS: usize = 8192;
/// Each takes about 1 KiB, and llguidance fails if more than 65,525 are left after its optimizer.
const MOST_SYMBOLS: usize = 100_000;
/// llguidance's trie cannot hold a longer token.
const MOST_TOKEN_BYTES: usize = 1000;
const MOST_MESSAGE_CHARS: usize = 500;

/// Follows one answer through its grammar. Clone a fresh one for each answer.
#[derive(Clone)]
pub struct Constraint {
    /// The alternatives that the answer still fits.
    matchers: Vec<Matcher>,
    tokens_read: usize,
}

impl Constraint {
    pub(crate) fn new(grammar: TopLevelGrammar, tokenizer: &Tokenizer) -> Result<Self, String> {
        let compile = || {
            let factory = tokenizer.parser_factory.get_or_init(|| parser_factory(tokenizer));
            let parser = factory.as_ref().map_err(String::clone)?.create_parser(grammar);
            let mut matcher = Matcher::new(Ok(parser.map_err(brief)?));
            // Some faults show only now, and they should refuse the request and not fail it.
            matcher.compute_mask_or_eos().map_err(brief)?;
            Ok(Self { matchers: vec![matcher], tokens_read: 0 })
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK);
            let compiler = compiler.spawn_scoped(scope, compile).map_err(brief)?;
            compiler.join().unwrap_or_else(|_| Err("it could not be compiled".into()))
        })
    }

    pub(crate) fn or(mut self, other: Self) -> Self {
        self.matchers.extend(other.matchers);
        self
    }

    /// Sets the logits of the forbidden tokens to `-∞`. `tokens` is the whole answer so far.
    pub fn apply(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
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
        Ok(())
    }

    fn allowed_after(&mut self, tokens: &[u32]) -> Result<SimpleVob, String> {
        let new = tokens.get(self.tokens_read..).unwrap_or_default();
        self.tokens_read = tokens.len();
        let (mut allowed, mut problem) = (None::<SimpleVob>, String::new());
        self.matchers.retain_mut(|matcher| {
            let read = if new.is_empty() { Ok(()) } else { matcher.consume_tokens(new) };
            match (read.and_then(|()| matcher.compute_mask_or_eos()), &mut allowed) {
                (Ok(mask), Some(allowed)) => allowed.or(&mask),
                (Ok(mask), None) => allowed = Some(mask),
                (Err(error), _) => problem = brief(error),
            }
            !matcher.is_error()
        });
        allowed.ok_or(problem)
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
    let mut message = error.to_string().replace("NoExtensionBias", "no text fits it");
    if message.contains("grammar.symbols.len()") {
        return "its grammar has too many symbols".into();
    }
    for tail in ["<backtrace>", "<non-verbose/>", "; consider making", ". Enable 'coerce"] {
        message.truncate(message.find(tail).unwrap_or(message.len()));
    }
    let words = Vec::from_iter(message.split_whitespace().take(MOST_MESSAGE_CHARS));
    words.join(" ").chars().take(MOST_MESSAGE_CHARS).collect()
}
