//! Takes typed values from names and texts.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use aotload::ByteSize;

/// An option's name, and one value for it.
pub type Named = (String, OsString);

/// It says what is wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidOption(String);

pub(super) type Result<T> = std::result::Result<T, InvalidOption>;

/// Notes each name that is asked for, so that any other can be refused.
pub struct Reader<'a> {
    given: &'a [Named],
    known: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    /// `read` is one of this module's functions.
    pub fn read<T>(given: &'a [Named], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut reader = Self { given, known: Vec::new() };
        let settings = read(&mut reader)?;
        match given.iter().find(|(name, _)| !reader.known.contains(&name.as_str())) {
            None => Ok(settings),
            Some((name, _)) => {
                reader.known.sort_unstable();
                let known = reader.known.join(", ");
                Err(InvalidOption(format!("there is no option {name:?} here, only {known}")))
            }
        }
    }

    fn values(&mut self, name: &'static str) -> impl Iterator<Item = &'a OsStr> + use<'a> {
        self.known.push(name);
        self.given.iter().filter(move |(given, _)| given == name).map(|(_, value)| &**value)
    }

    pub(super) fn paths(&mut self, name: &'static str) -> impl Iterator<Item = PathBuf> + use<'a> {
        self.values(name).map(PathBuf::from)
    }

    /// `expected` completes "the option is ...".
    fn parsed<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>> {
        let parsed = |value: &OsStr| {
            let wrong = || InvalidOption(format!("the option {name} is {expected}, not {value:?}"));
            value.to_str().and_then(&parse).ok_or_else(wrong)
        };
        self.values(name).map(parsed).collect()
    }

    pub(super) fn texts(&mut self, name: &'static str) -> Result<Vec<String>> {
        self.parsed(name, "a text in UTF-8", |text| Some(text.into()))
    }

    /// Fortran pads what it prints with spaces.
    fn value<T: FromStr>(&mut self, name: &'static str, expected: &str) -> Result<Option<T>> {
        Ok(self.parsed(name, expected, |text| text.trim().parse().ok())?.pop())
    }

    pub(super) fn count<T: FromStr>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.value(name, "a whole number from 0")
    }

    pub(super) fn number(&mut self, name: &'static str) -> Result<Option<f64>> {
        self.value(name, "a number such as 0.5")
    }

    pub(super) fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.value(name, "true or false")
    }

    pub(super) fn size(&mut self, name: &'static str) -> Result<Option<u64>> {
        Ok(self.value(name, "a size such as 512MiB, 24GB or 4096")?.map(|ByteSize(bytes)| bytes))
    }

    /// `None` for "auto", too.
    pub(super) fn automatic<T>(
        &mut self,
        name: &'static str,
        others: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: &str| match text.trim() {
            "auto" => Some(None),
            other => parse(other).map(Some),
        };
        Ok(self.parsed(name, &format!("one of auto, {others}"), parse)?.pop().flatten())
    }

    pub(super) fn choice<T: Copy + Display>(
        &mut self,
        name: &'static str,
        choices: &[T],
    ) -> Result<Option<T>> {
        let names = Vec::from_iter(choices.iter().map(T::to_string)).join(", ");
        self.automatic(name, &names, |text| {
            choices.iter().copied().find(|it| it.to_string() == text)
        })
    }
}
