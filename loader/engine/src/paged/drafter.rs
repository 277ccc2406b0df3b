//! Guesses how a text goes on, from where its last tokens stood before.

use std::collections::HashMap;
use std::iter::successors;

/// Of the places with the same last two tokens, so many recent ones are compared.
const MOST_CANDIDATES: usize = 32;
/// A match this long is followed for as long as it holds.
const LONG_MATCH: usize = 24;
/// From this length of a match on, the chance of its next token until the text shows its own.
const FIRST_CHANCES: [(usize, f64); 6] =
    [(2, 0.3), (3, 0.4), (4, 0.5), (6, 0.65), (10, 0.75), (LONG_MATCH, 0.85)];
/// Such a chance counts like so many tries.
const FIRST_TRIES: f64 = 3.0;
/// What is left of a try's weight after the next.
const RETENTION: f64 = 0.98;

/// The text's last `len` tokens also stand before `next`.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    len: usize,
}

#[derive(Default)]
pub(super) struct Drafter {
    /// The last position after each pair of tokens.
    latest: HashMap<[u32; 2], usize>,
    /// For each position, the one before it that follows the same pair.
    earlier: Vec<Option<usize>>,
    guess: Option<Match>,
    /// The hits and the tries of each class of matches. A guess counts even if no step has used it.
    records: [[f64; 2]; FIRST_CHANCES.len()],
}

fn class_of(len: usize) -> usize {
    FIRST_CHANCES.iter().rposition(|it| it.0 <= len).unwrap_or(0)
}

impl Drafter {
    /// The next tokens, each with the chance that it is right if those before it are.
    pub fn guesses(&mut self, tokens: &[u32]) -> impl Iterator<Item = (u32, f64)> {
        let is_first = self.earlier.is_empty();
        for at in self.earlier.len()..tokens.len() {
            let pair = tokens[..at].last_chunk().copied();
            self.earlier.push(pair.and_then(|pair| self.latest.insert(pair, at)));
            if !is_first || at + 1 == tokens.len() {
                self.guess = self.judge(tokens, at).or_else(|| self.search(&tokens[..=at]));
            }
        }
        let records = self.records;
        // A copy that reaches the end of the text goes on with what it has copied.
        self.guess.into_iter().flat_map(move |Match { next, len }| {
            tokens[next..].iter().cycle().zip(len..).map(move |(&token, len)| {
                let ([hits, tries], first) =
                    (records[class_of(len)], FIRST_CHANCES[class_of(len)].1);
                (token, (hits + first * FIRST_TRIES) / (tries + FIRST_TRIES))
            })
        })
    }

    /// Notes whether the guess for `at` was right, and gives a long match that goes on.
    fn judge(&mut self, tokens: &[u32], at: usize) -> Option<Match> {
        let Match { next, len } = self.guess?;
        let (is_hit, [hits, tries]) =
            (tokens[next] == tokens[at], &mut self.records[class_of(len)]);
        (*hits, *tries) = (RETENTION * *hits + f64::from(is_hit), RETENTION * *tries + 1.0);
        (is_hit && len >= LONG_MATCH).then_some(Match { next: next + 1, len })
    }

    /// The latest of the longest matches.
    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let latest = self.latest.get(tokens.last_chunk()?).copied();
        let matched = |next: usize| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONG_MATCH);
            Match { next, len: pairs.take_while(|(one, other)| one == other).count() }
        };
        let candidates = successors(latest, |&it| self.earlier[it]).take(MOST_CANDIDATES);
        candidates.map(matched).max_by_key(|it| (it.len, it.next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(drafter: &mut Drafter, tokens: &[u32], count: usize) -> (Vec<u32>, Vec<f64>) {
        drafter.guesses(tokens).take(count).unzip()
    }

    #[test]
    fn it_copies_what_followed_the_longest_match() {
        let guessed = |tokens| first(&mut Drafter::default(), tokens, 4).0;
        assert_eq!(guessed(&[9, 1, 2, 3, 4, 8, 1, 2, 5, 9, 1, 2]), [3, 4, 8, 1]);
        assert_eq!(guessed(&[1, 2, 3, 1, 2]), [3, 1, 2, 3]);
        assert!(guessed(&[1, 2, 3, 2]).is_empty() && guessed(&[1]).is_empty());
    }

    #[test]
    fn its_chances_follow_how_often_it_was_right() {
        let chance_after = |tokens: &[u32]| {
            let drafter = &mut Drafter::default();
            (1..tokens.len()).for_each(|len| drop(first(drafter, &tokens[..len], 1)));
            first(drafter, tokens, 1).1[0]
        };
        let misleading = Vec::from_iter((3..60).flat_map(|it| [it, 1, 2]));
        let repeating = Vec::from_iter((0..9).cycle().take(120));
        assert!(chance_after(&misleading) < 0.05 && chance_after(&repeating) > 0.98);
    }
}
