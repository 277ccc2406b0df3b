//! Turns tokens into text as they come, never splitting a character.

use crate::{Result, Tokenizer};

/// A token's text depends on the one before it: a leading space may be dropped at the start, and
/// a character may span several tokens. So new tokens are decoded behind some that are done.
/// Every call must get the same tokenizer.
pub struct TextStream {
    /// The tokens that are done, then the new ones.
    window: Vec<u32>,
    done: usize,
    done_text: String,
}

impl TextStream {
    /// A stream of the text that follows `prompt`.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let done_text = tokenizer.decode(prompt)?;
        Ok(Self { window: prompt.to_vec(), done: prompt.len(), done_text })
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.new_text(tokenizer)?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.done);
        self.done = self.window.len();
        self.done_text = tokenizer.decode(&self.window)?;
        Ok(text)
    }

    /// What was held back. A character that was never completed is U+FFFD.
    pub fn finish(self, tokenizer: &Tokenizer) -> Result<String> {
        self.new_text(tokenizer)
    }

    fn new_text(&self, tokenizer: &Tokenizer) -> Result<String> {
        let text = tokenizer.decode(&self.window)?;
        if let Some(new) = text.strip_prefix(&self.done_text) {
            return Ok(new.into());
        }
        // With byte fallback, one bad byte spoils the whole run of bytes before it.
        tokenizer.decode(&self.window[self.done..])
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;
    use crate::TokenizerFiles;

    fn open(folder: &std::path::Path) -> Tokenizer {
        Tokenizer::new(TokenizerFiles::read(folder).unwrap()).unwrap()
    }

    fn pieces(tokenizer: &Tokenizer, prompt: &[u32], tokens: &[u32]) -> Vec<String> {
        let mut stream = TextStream::after(tokenizer, prompt).unwrap();
        let mut pieces: Vec<String> =
            tokens.iter().map(|&token| stream.push(tokenizer, token).unwrap()).collect();
        pieces.push(stream.finish(tokenizer).unwrap());
        pieces
    }

    #[test]
    fn characters_of_several_tokens_come_whole() {
        let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/demo");
        let tokenizer = open(demo.as_ref());
        let tokens = tokenizer.encode("é你😀").unwrap();
        let expected = ["", "é", "", "", "你", "", "", "", "😀", ""];
        assert_eq!(pieces(&tokenizer, &tokens[..1], &tokens[1..]), expected);
        assert_eq!(pieces(&tokenizer, &tokens[..1], &tokens[1..4]), ["", "é", "", "\u{fffd}"]);
    }

    #[test]
    fn llama_2_spaces_and_byte_fallback_survive() {
        let file = json!({
            "added_tokens": [{"id": 0, "content": "<s>", "special": true, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false}],
            "model": {"type": "BPE", "merges": [], "byte_fallback": true,
                "vocab": {"<s>": 0, "▁a": 1, "▁": 2, "<0xC3>": 3, "<0xA9>": 4}},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        });
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
        let tokenizer = open(folder.path());
        assert_eq!(pieces(&tokenizer, &[0, 1], &[1, 0, 1, 2, 1]).concat(), " a a  a");
        assert_eq!(pieces(&tokenizer, &[1], &[3, 4, 3, 4, 3, 1]).concat(), "éé\u{fffd} a");
    }
}
