//! `aotload_options`, and how a function takes from them the names that it knows.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use aotload::ByteSize;

use crate::arguments::{Out, Text};
use crate::boundary::call;
use crate::error::{Error, Result};
use crate::object::{Mut, Opaque, Ref};

/// The names that take several values.
const REPEATABLE: [&str; 3] = ["weights", "op_library", "stop"];

#[derive(Default)]
pub struct Options(Vec<(String, OsString)>);

impl Opaque for Options {
    const NAME: &str = "aotload_options";
    const TAG: [u8; 8] = *b"aotOPTNS";
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_new(options: Out<Mut<Options>>) -> Mut<Error> {
    options.make("options", || Ok(Options::default()))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_set(
    mut options: Mut<Options>,
    name: Text,
    value: Text,
) -> Mut<Error> {
    call(|| {
        // SAFETY: the header forbids other threads to use them now.
        let Options(given) = unsafe { options.get_mut("options") }?;
        let (name, value) = (name.utf8("name")?, OsStr::from_bytes(value.bytes("value")?));
        if !REPEATABLE.contains(&name) {
            given.retain(|(earlier, _)| earlier != name);
        }
        given.push((name.into(), value.into()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_options_free(options: Mut<Options>) {
    options.free();
}

/// Notes each name that is asked for, so that any other can be refused.
pub struct Reader<'a> {
    given: &'a [(String, OsString)],
    known: Vec<&'static str>,
}

impl<'a> Reader<'a> {
    pub fn read<T>(
        options: &'a Ref<Options>,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let given = options.optional("options")?.map_or(&[][..], |options| &options.0);
        let mut reader = Self { given, known: Vec::new() };
        let settings = read(&mut reader)?;
        match given.iter().find(|(name, _)| !reader.known.contains(&name.as_str())) {
            None => Ok(settings),
            Some((name, _)) => {
                reader.known.sort_unstable();
                let known = reader.known.join(", ");
                Err(Error::argument(format!("there is no option {name:?} here, only {known}")))
            }
        }
    }

    fn values(&mut self, name: &'static str) -> impl Iterator<Item = &'a OsStr> + use<'a> {
        self.known.push(name);
        self.given.iter().filter(move |(given, _)| given == name).map(|(_, value)| &**value)
    }

    pub fn paths(&mut self, name: &'static str) -> impl Iterator<Item = PathBuf> + use<'a> {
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
            let wrong =
                || Error::argument(format!("the option {name} is {expected}, not {value:?}"));
            value.to_str().and_then(&parse).ok_or_else(wrong)
        };
        self.values(name).map(parsed).collect()
    }

    pub fn texts(&mut self, name: &'static str) -> Result<Vec<String>> {
        self.parsed(name, "a text in UTF-8", |text| Some(text.into()))
    }

    /// Fortran pads what it prints with spaces.
    fn value<T: FromStr>(&mut self, name: &'static str, expected: &str) -> Result<Option<T>> {
        Ok(self.parsed(name, expected, |text| text.trim().parse().ok())?.pop())
    }

    pub fn count<T: FromStr>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.value(name, "a whole number from 0")
    }

    pub fn number(&mut self, name: &'static str) -> Result<Option<f64>> {
        self.value(name, "a number such as 0.5")
    }

    pub fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.value(name, "true or false")
    }

    pub fn size(&mut self, name: &'static str) -> Result<Option<u64>> {
        Ok(self.value(name, "a size such as 512MiB, 24GB or 4096")?.map(|ByteSize(bytes)| bytes))
    }

    /// `None` for "auto", too.
    pub fn automatic<T>(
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

    pub fn choice<T: Copy + Display>(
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
