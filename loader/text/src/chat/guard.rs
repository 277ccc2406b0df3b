//! Keeps what users write from becoming special tokens. Only the template makes those.
//!
//! A special token that a user spells out is hidden before the template is rendered. But a template
//! can also assemble one: it joins the parts of a message, puts brackets around a key, or deletes
//! a word. So if any text could be a piece of a special token in the result, the template is
//! rendered again with those pieces hidden too, and the two results are compared.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::AhoCorasick;
use serde_json::Value;

use super::Variables;
use super::jinja::Jinja;
use super::stand_ins::StandIns;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Guard {
    specials: AhoCorasick,
}

impl Guard {
    pub fn new<'a>(specials: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        let specials = AhoCorasick::new(specials);
        Ok(Self { specials: specials.map_err(|error| Error::BadTemplate(error.to_string()))? })
    }

    /// The prompt, in which every special token is the template's, and the stand-ins that it has.
    /// `trusted` reaches the template as it is.
    pub fn render(
        &self,
        template: &Jinja,
        given: &Variables,
        trusted: &Variables,
    ) -> Result<(String, StandIns)> {
        let render = |variables: &Variables, stand_ins: &StandIns| {
            template.render([variables, trusted].into_iter().flatten(), stand_ins)
        };
        let mut stand_ins = StandIns::default();
        let plain = with_texts(given, &mut |text| {
            let starts = self.starts_in(text);
            stand_ins.hide(text, |at, _| starts.contains(&at))
        })?;
        let prompt = render(&plain, &stand_ins)?;

        let found = self.count(&prompt);
        let firsts = BTreeSet::from_iter(found.keys().filter_map(|it| it.chars().next()));
        let strict = with_texts(given, &mut |text| {
            let mut starts = self.starts_in(text);
            // The template's own words, such as "user" and "content", steer it.
            if !template.mentions(text) && !super::Role::is_known(text) {
                let rest = text.trim_start();
                if found.keys().any(|special| could_continue(rest.trim_end(), special)) {
                    starts.insert(text.len() - rest.len());
                }
            }
            stand_ins.hide(text, |at, letter| firsts.contains(&letter) || starts.contains(&at))
        })?;
        if strict == plain {
            return Ok((prompt, stand_ins));
        }

        let strict_prompt = render(&strict, &stand_ins)?;
        let allowed = self.count(&strict_prompt);
        match found.iter().find(|&(special, count)| Some(count) > allowed.get(special)) {
            None => Ok((prompt, stand_ins)),
            Some(_) if stand_ins.reveal(&strict_prompt) == stand_ins.reveal(&prompt) => {
                Ok((strict_prompt, stand_ins))
            }
            Some((special, _)) => Err(Error::MessagesRefused(format!(
                "their text would become the special token {special}"
            ))),
        }
    }

    fn starts_in(&self, text: &str) -> BTreeSet<usize> {
        self.specials.find_overlapping_iter(text).map(|found| found.start()).collect()
    }

    fn count<'a>(&self, prompt: &'a str) -> BTreeMap<&'a str, usize> {
        let mut counts = BTreeMap::new();
        for found in self.specials.find_overlapping_iter(prompt) {
            *counts.entry(&prompt[found.range()]).or_default() += 1;
        }
        counts
    }
}

/// Whether `text` fits after some beginning of `special`, in either case of its letters.
fn could_continue(text: &str, special: &str) -> bool {
    let fits = |(at, _)| {
        special[at..].bytes().zip(text.bytes()).all(|(one, other)| one.eq_ignore_ascii_case(&other))
    };
    !text.is_empty() && special.char_indices().skip(1).any(fits)
}

type Change<'a> = dyn FnMut(&str) -> Result<String> + 'a;

/// A copy, with every string and every key changed.
fn with_texts(variables: &Variables, change: &mut Change) -> Result<Variables> {
    variables.iter().map(|(name, value)| Ok((name.clone(), changed(value, change)?))).collect()
}

fn changed(value: &Value, change: &mut Change) -> Result<Value> {
    match value {
        Value::String(text) => change(text).map(Value::String),
        Value::Array(items) => items.iter().map(|item| changed(item, change)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, item)| Ok((change(key)?, changed(item, change)?))).collect()
        }
        other => Ok(other.clone()),
    }
}
