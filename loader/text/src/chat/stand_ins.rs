//! Characters that take the place of a user's while a template is rendered, so that the user's
//! text matches no special token. One stands for one, so lengths and slices stay right.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// The last of Unicode's planes, which is for private use.
const FIRST: u32 = 0x10_0000;

#[derive(Default)]
pub(super) struct StandIns {
    originals: Vec<char>,
    given: BTreeMap<char, char>,
}

impl StandIns {
    /// Enough to reveal with, from what [`Self::originals`] gave.
    pub fn of(originals: &str) -> Self {
        Self { originals: originals.chars().collect(), given: BTreeMap::new() }
    }

    pub fn originals(&self) -> String {
        self.originals.iter().collect()
    }

    /// Replaces the characters that `is_hidden` picks by their byte offsets, and any that could be
    /// taken for a stand-in.
    pub fn hide(&mut self, text: &str, is_hidden: impl Fn(usize, char) -> bool) -> Result<String> {
        let mut replace = |(at, letter): (usize, char)| {
            if (letter as u32) < FIRST && !is_hidden(at, letter) {
                return Some(letter);
            }
            let next = char::from_u32(FIRST + self.originals.len() as u32)?;
            Some(*self.given.entry(letter).or_insert_with(|| {
                self.originals.push(letter);
                next
            }))
        };
        let hidden: Option<String> = text.char_indices().map(&mut replace).collect();
        hidden.ok_or_else(|| Error::MessagesRefused("they have too many private characters".into()))
    }

    pub fn original(&self, letter: char) -> char {
        let index = (letter as u32).checked_sub(FIRST);
        index.and_then(|index| self.originals.get(index as usize)).copied().unwrap_or(letter)
    }

    pub fn reveal(&self, text: &str) -> String {
        text.chars().map(|letter| self.original(letter)).collect()
    }
}
