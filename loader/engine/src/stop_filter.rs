//! Ends a text before the first stop text, holding back whatever may turn out to start one.

use std::collections::BTreeMap;

use aotload_text::{Reasoning, ReasoningSplitter, Tokenizer};

pub(crate) struct StopFilter {
    stops: Vec<String>,
    /// The special tokens that a stop text spells. They can match, but they are no text.
    specials: BTreeMap<u32, String>,
    held: String,
    /// For each byte of `held`.
    is_special: Vec<bool>,
    has_stopped: bool,
    /// Until the reasoning has ended.
    reasoning: Option<ReasoningSplitter>,
}

impl StopFilter {
    pub fn new(
        stops: &[String],
        tokenizer: Option<&Tokenizer>,
        reasoning: Option<Reasoning>,
    ) -> Self {
        // A stop at the end of the reasoning is meant for it.
        let is_skipped = |it: &Reasoning| {
            !stops.is_empty() && !stops.iter().any(|stop| stop.contains(it.closing_tag()))
        };
        let reasoning = reasoning.filter(is_skipped).zip(tokenizer);
        let all = tokenizer.filter(|_| !stops.is_empty()).into_iter().flat_map(Tokenizer::specials);
        let spelled = all.filter(|(spelling, _)| stops.iter().any(|it| it.contains(*spelling)));
        let specials = spelled.map(|(spelling, &token)| (token, spelling.clone())).collect();
        Self {
            stops: stops.into(),
            specials,
            held: String::new(),
            is_special: Vec::new(),
            has_stopped: false,
            reasoning: reasoning.map(|(it, tokenizer)| ReasoningSplitter::new(it, tokenizer)),
        }
    }

    /// Takes a new token's text. Gives the reasoning in it, and the rest if there is any.
    pub fn skip_reasoning(
        &mut self,
        token: u32,
        text: String,
        is_special: bool,
    ) -> (String, Option<String>) {
        let Some(splitter) = &mut self.reasoning else { return (String::new(), Some(text)) };
        let (reasoning, rest) = splitter.push(token, &text, is_special);
        self.reasoning.take_if(|_| rest.is_some());
        (reasoning, rest)
    }

    /// As [`StopFilter::push`], for a token with this text. No stop runs through a special token that
    /// it does not spell, so the text before such a token comes out with it.
    pub fn push_token(&mut self, token: u32, text: &str, is_special: bool) -> String {
        let passed = self.push(text);
        match self.specials.get(&token).cloned() {
            Some(spelling) => passed + &self.filter(&spelling, true),
            None if is_special => passed + &self.finish(),
            None => passed,
        }
    }

    /// The text that is now known to come before any stop.
    pub fn push(&mut self, piece: &str) -> String {
        self.filter(piece, false)
    }

    fn filter(&mut self, piece: &str, is_special: bool) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.held.extend(self.reasoning.take().map(ReasoningSplitter::finish));
        self.held += piece;
        self.is_special.resize(self.held.len(), is_special);
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(start);
            self.has_stopped = true;
            return self.finish();
        }
        let may_start = |&at: &usize| self.stops.iter().any(|it| it.starts_with(&self.held[at..]));
        let sure = self.held.char_indices().map(|(at, _)| at).find(may_start);
        self.release(sure.unwrap_or(self.held.len()))
    }

    fn release(&mut self, len: usize) -> String {
        let characters = self.held[..len].char_indices().filter(|&(at, _)| !self.is_special[at]);
        let text = characters.map(|(_, character)| character).collect();
        self.held.drain(..len);
        self.is_special.drain(..len);
        text
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// All that is held back.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(stops: &[&str], pieces: &[&str]) -> Vec<String> {
        let stops = Vec::from_iter(stops.iter().map(|it| it.to_string()));
        let mut filter = StopFilter::new(&stops, None, None);
        let mut passed = Vec::from_iter(pieces.iter().map(|piece| filter.push(piece)));
        passed.push(filter.finish());
        passed
    }

    #[test]
    fn a_stop_is_found_across_pieces_and_never_shown() {
        assert_eq!(filtered(&["é你"], &["aé", "é", "你b", "c"]), ["a", "é", "", "", ""]);
        assert_eq!(filtered(&["cd", "bcde"], &["abcdef"]), ["a", ""]);
    }

    #[test]
    fn a_special_token_can_stop_and_is_never_shown() {
        let mut filter = StopFilter::new(&["<s>user".into()], None, None);
        filter.specials.insert(0, "<s>".into());
        let tokens = [(1, "a"), (0, ""), (2, "us"), (3, "!"), (0, ""), (4, "user")];
        assert_eq!(
            tokens.map(|(token, text)| filter.push_token(token, text, token == 0)),
            ["a", "", "", "us!", "", ""]
        );
        assert!(filter.has_stopped());
    }

    #[test]
    fn another_special_token_gives_back_a_false_start() {
        let mut filter = StopFilter::new(&["ab".into()], None, None);
        let tokens = [(1, "a"), (0, ""), (2, "b")];
        assert_eq!(tokens.map(|(id, text)| filter.push_token(id, text, id == 0)), ["", "a", "b"]);
    }

    #[test]
    fn a_false_start_is_given_back() {
        assert_eq!(filtered(&["abc"], &["xab", "x", "a"]), ["x", "abx", "", "a"]);
    }
}
