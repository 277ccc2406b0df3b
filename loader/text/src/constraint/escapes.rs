//! JSON can spell any character of a string as an escape, and llguidance's grammars know one
//! spelling of each. So escapes are decoded on their way to the grammar.

use std::ops::RangeInclusive;

use llguidance::toktrie::Recognizer;
use regex_syntax::utf8::{Utf8Range, Utf8Sequences};

const DELETE: u8 = 0x7f;
/// Free text can hold this byte, and JSON cannot.
const NOT_IN_JSON: u8 = 0x01;

/// Whether a grammar may read the token differently once its escapes are decoded.
pub(super) fn needs_decoding(token: &[u8]) -> bool {
    token.ends_with(b"\\")
        || token.contains(&DELETE)
        || token.windows(2).any(|pair| matches!(pair, b"\\u" | b"\\/"))
}

/// Where the next byte of an answer stands.
#[derive(Clone, Copy, Default)]
pub(super) enum Place {
    #[default]
    Outside,
    InString,
    /// With what has followed the backslash: at most `uD83D\uDE00`.
    InEscape([u8; 11], usize),
}

/// A grammar that takes every spelling of its strings.
pub(super) struct Unescaper<'a, R> {
    grammar: &'a mut R,
    /// After each byte, with how many the grammar had taken by then.
    places: Vec<(Place, usize)>,
    /// What the grammar has taken.
    pub decoded: Vec<u8>,
}

impl<'a, R: Recognizer> Unescaper<'a, R> {
    pub fn new(grammar: &'a mut R, place: Place) -> Self {
        Self { grammar, places: vec![(place, 0)], decoded: Vec::new() }
    }

    pub fn place(&self) -> Place {
        self.places[self.places.len() - 1].0
    }

    fn read(&mut self, byte: u8) -> Option<Place> {
        match (self.place(), byte) {
            (Place::Outside, b'"') if !self.grammar.byte_allowed(NOT_IN_JSON) => {
                self.pass(&[byte]).then_some(Place::InString)
            }
            (Place::InString, b'"') => self.pass(&[byte]).then_some(Place::Outside),
            (Place::InString, b'\\') => self.read_escape([0; 11], 0),
            (Place::InString, DELETE) => self.pass_char(DELETE.into()).then_some(Place::InString),
            (Place::InEscape(mut escape, len), _) => {
                escape[len] = byte;
                self.read_escape(escape, len + 1)
            }
            (place, _) => self.pass(&[byte]).then_some(place),
        }
    }

    fn read_escape(&mut self, escape: [u8; 11], len: usize) -> Option<Place> {
        match Escape::parse(&escape[..len])? {
            Escape::Whole(letter) => self.pass_char(letter).then_some(Place::InString),
            Escape::Begun(ranges) => {
                let may_end = ranges.into_iter().any(|range| self.takes_any(range));
                may_end.then_some(Place::InEscape(escape, len))
            }
        }
    }

    /// All of the bytes, or none.
    fn pass(&mut self, bytes: &[u8]) -> bool {
        let taken = bytes.iter().take_while(|&&byte| self.grammar.try_push_byte(byte)).count();
        match taken == bytes.len() {
            true => self.decoded.extend(bytes),
            false => self.grammar.pop_bytes(taken),
        }
        taken == bytes.len()
    }

    fn pass_char(&mut self, letter: char) -> bool {
        // No writer escapes these. A model that is held to a name would, to put off writing it.
        if (letter.is_ascii_alphanumeric() || "_-. ".contains(letter))
            && !self.grammar.byte_allowed(b'\\')
        {
            return false;
        } else if !matches!(letter, '\0'..' ' | '"' | '\\' | '\x7f') {
            return self.pass(letter.encode_utf8(&mut [0; 4]).as_bytes());
        }
        let quoted = serde_json::Value::from(letter.to_string()).to_string();
        // llguidance has this one plain in a property's name, and escaped in a value.
        self.pass(&quoted.as_bytes()[1..quoted.len() - 1])
            || letter == '\x7f' && self.pass(br"\u007f")
    }

    fn rewind(&mut self, len: usize) {
        self.grammar.pop_bytes(self.decoded.len() - len);
        self.decoded.truncate(len);
    }

    /// Whether the grammar would take one of these code points.
    fn takes_any(&mut self, range: RangeInclusive<u32>) -> bool {
        let ((first, last), len) = (range.into_inner(), self.decoded.len());
        let takes_ascii = (first..=last.min(0x7f)).any(|it| self.pass_char(char::from(it as u8)));
        self.rewind(len);
        let (first, last) = (first.max(0x80), char::from_u32(last).unwrap_or('\u{d7ff}'));
        takes_ascii
            || char::from_u32(first).filter(|&first| first <= last).is_some_and(|first| {
                Utf8Sequences::new(first, last).any(|it| self.takes_bytes(it.as_slice()))
            })
    }

    fn takes_bytes(&mut self, ranges: &[Utf8Range]) -> bool {
        let [first, rest @ ..] = ranges else { return true };
        (first.start..=first.end).any(|byte| {
            self.grammar.try_push_byte(byte) && {
                let takes_rest = self.takes_bytes(rest);
                self.grammar.pop_bytes(1);
                takes_rest
            }
        })
    }
}

impl<R: Recognizer> Recognizer for Unescaper<'_, R> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let place = self.read(byte);
        self.places.extend(place.map(|place| (place, self.decoded.len())));
        place.is_some()
    }

    fn pop_bytes(&mut self, count: usize) {
        self.places.truncate(self.places.len() - count);
        self.rewind(self.places[self.places.len() - 1].1);
    }

    fn collapse(&mut self) {}

    fn trie_started(&mut self, label: &str) {
        self.grammar.trie_started(label);
    }

    fn trie_finished(&mut self) {
        self.grammar.trie_finished();
    }
}

enum Escape {
    Whole(char),
    /// With the code points that it may yet stand for.
    Begun(Vec<RangeInclusive<u32>>),
}

impl Escape {
    /// Of what follows a backslash. A lone surrogate is no character.
    fn parse(text: &[u8]) -> Option<Self> {
        if let [short] = text
            && let Some(at) = br#""\/bfnrt"#.iter().position(|it| it == short)
        {
            return Some(Self::Whole(b"\"\\/\x08\x0c\n\r\t"[at].into()));
        }
        let (first, second) = text.split_at(text.len().min(5));
        let (least, most) = code_units(b"u", first)?;
        let (least_low, most_low) = code_units(br"\u", second)?;
        let (high, low) =
            (least.max(0xd800)..=most.min(0xdbff), least_low.max(0xdc00)..=most_low.min(0xdfff));
        let pair = |high: u32, low: u32| 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
        let pairs = (!high.is_empty() && !low.is_empty())
            .then(|| pair(*high.start(), *low.start())..=pair(*high.end(), *low.end()));
        match (text.len(), char::from_u32(least)) {
            (5, Some(letter)) => Some(Self::Whole(letter)),
            (11, _) => char::from_u32(*pairs?.start()).map(Self::Whole),
            _ => Some(Self::Begun([least..=most].into_iter().chain(pairs).collect())),
        }
    }
}

/// The least and the greatest UTF-16 code unit whose spelling, after `lead`, can start with `text`.
fn code_units(lead: &[u8], text: &[u8]) -> Option<(u32, u32)> {
    let (start, digits) = text.split_at(text.len().min(lead.len()));
    let add = |sum: u32, &digit: &u8| Some(sum << 4 | char::from(digit).to_digit(16)?);
    let (known, open_bits) = (digits.iter().try_fold(0, add)?, 4 * (4 - digits.len()));
    lead.starts_with(start).then_some((known << open_bits, ((known + 1) << open_bits) - 1))
}
