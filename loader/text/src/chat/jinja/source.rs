//! Rewrites the syntax that minijinja lacks. Every line keeps its number.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::machinery::{Span, Token};

/// The filter that stands for `%`, which in Python also formats strings.
pub(super) const PERCENT: &str = "__percent";

/// An expression between brackets, as far as it has been read.
#[derive(Default)]
struct Level {
    /// After `*`, `/`, `//` or `**`, a filter would take only a part of the left operand.
    is_in_product: bool,
    /// The right operand of a `%` has begun.
    is_open: bool,
    follows_tilde: bool,
}

fn bytes(span: &Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

fn is_keyword(word: &str) -> bool {
    ["and", "or", "not", "in", "if", "else", "recursive"].contains(&word)
}

fn ends_operand(token: &Token) -> bool {
    use Token::*;
    match token {
        Ident(word) => !is_keyword(word),
        Str(_) | String(_) | Int(_) | Int128(_) | Float(_) => true,
        other => matches!(other, BracketClose | ParenClose | BraceClose),
    }
}

/// `a % b` becomes a filter, and the operands of `~` are printed by our `string`. `{% generation %}`
/// only marks what to train on, so it becomes a block that does nothing but affect white space.
pub(super) fn rewritten(source: &str, tokens: &[(Token, Span)]) -> String {
    use Token::*;
    let mut edits: Vec<(Range<usize>, std::string::String)> = Vec::new();
    let (mut level, mut outer) = (Level::default(), Vec::new());
    for ((previous, before), (token, span)) in tokens.iter().zip(tokens.iter().skip(1)) {
        let is_factor = matches!(token, Mul | Div | FloorDiv | Mod);
        let ends_term = match (previous, token) {
            (Dot | Ident("is"), Ident(_)) => false,
            (_, Ident(word)) => is_keyword(word),
            (_, Minus) => ends_operand(previous),
            (_, Plus | Tilde | Comma | Colon | Assign | Eq | Ne | Gt | Gte | Lt | Lte) => true,
            _ => matches!(token, BracketClose | ParenClose | BraceClose | VariableEnd | BlockEnd),
        };
        let here = bytes(before).end..bytes(before).end;
        if (is_factor || ends_term) && std::mem::take(&mut level.is_open) {
            edits.push((here.clone(), ")".into()));
        }
        if ends_term {
            let is_joined = level.follows_tilde || matches!(token, Tilde);
            if is_joined && !level.is_in_product && !matches!(previous, Str(_) | String(_)) {
                edits.push((here, "|string".into()));
            }
            level = Level { follows_tilde: matches!(token, Tilde), ..Level::default() };
        }
        match (previous, token) {
            (BlockStart, Ident("generation")) => edits.push((bytes(span), "if true".into())),
            (BlockStart, Ident("endgeneration")) => edits.push((bytes(span), "endif".into())),
            (_, Mod) if !level.is_in_product => {
                edits.push((bytes(span), format!("|{PERCENT}(")));
                level.is_open = true;
            }
            (_, Mul | Div | FloorDiv | Pow) => level.is_in_product |= !level.is_open,
            (_, BracketOpen | ParenOpen | BraceOpen) => outer.push(std::mem::take(&mut level)),
            (_, BracketClose | ParenClose | BraceClose) => level = outer.pop().unwrap_or_default(),
            _ => {}
        }
    }
    let (mut result, mut done) = (std::string::String::new(), 0);
    for (range, new) in &edits {
        result.extend([&source[done..range.start], new]);
        done = range.end;
    }
    result + &source[done..]
}

/// The names, and the strings that are one word.
pub(super) fn words(tokens: &[(Token, Span)]) -> BTreeSet<String> {
    let texts = tokens.iter().filter_map(|(token, _)| match token {
        Token::Ident(text) | Token::Str(text) => Some(*text),
        _ => None,
    });
    let is_word = |text: &&str| text.chars().all(|it| it.is_alphanumeric() || it == '_');
    texts.filter(is_word).map(String::from).collect()
}
