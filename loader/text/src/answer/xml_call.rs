//! Reads `<function=f><parameter=a>…</parameter></function>`, and gives the arguments as JSON.

use std::mem::take;

use serde_json::{Value, json};

use super::Tools;
use super::call::{MOST_NAME_BYTES, Nesting, Step};
use super::marker::Symbol;
use super::parameter::Parameter;

pub(super) const FUNCTION: [&str; 2] = ["<function=", "</function>"];
pub(super) const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];

#[derive(Clone)]
enum Phase {
    /// With the text that announced the call.
    Head(String),
    Between,
    Value {
        name: String,
        is_text: bool,
        is_fresh: bool,
        /// Set where the value is JSON, whose strings may hold the closing tag.
        nesting: Option<Nesting>,
    },
}

#[derive(Clone)]
pub(super) struct XmlReader {
    phase: Phase,
    /// What has been read in this phase, and not passed on.
    held: String,
    function: String,
    has_arguments: bool,
}

impl XmlReader {
    pub fn new(marker: &str) -> Self {
        Self {
            phase: Phase::Head(marker.into()),
            held: String::new(),
            function: String::new(),
            has_arguments: false,
        }
    }

    /// All that was read, unless it is known to be a call.
    pub fn take_unread(&mut self) -> Option<String> {
        let Phase::Head(marker) = &mut self.phase else { return None };
        Some(take(marker) + &take(&mut self.held))
    }

    pub fn read(&mut self, symbol: Symbol, tools: &Tools) -> Step {
        if let Phase::Head(_) = self.phase {
            return self
                .read_head(symbol)
                .unwrap_or_else(|| Step::NoCall(self.take_unread().unwrap_or_default()));
        }
        let start = self.held.len();
        match symbol {
            Symbol::Char(letter) => self.held.push(letter),
            Symbol::Special(text) => self.held += text,
        }
        let (text, is_whole) = match self.phase {
            Phase::Value { .. } => (self.read_value(start, tools), false),
            _ if [FUNCTION[1], "</tool_call>"].iter().any(|it| self.held.ends_with(it)) => {
                ("}".into(), true)
            }
            _ => (self.begin_value(tools).unwrap_or_default(), false),
        };
        Step::Arguments { text, is_whole }
    }

    fn read_head(&mut self, symbol: Symbol) -> Option<Step> {
        let Symbol::Char(letter) = symbol else { return None };
        let so_far = self.held.trim_start();
        match so_far.strip_prefix(FUNCTION[0]) {
            Some(name) if letter == '>' && !name.is_empty() => {
                (self.function, self.phase) = (name.into(), Phase::Between);
                self.held.clear();
                return Some(Step::Begun {
                    name: self.function.clone(),
                    arguments: "{".into(),
                    is_whole: false,
                });
            }
            Some(name)
                if !letter.is_whitespace()
                    && !"<>".contains(letter)
                    && name.len() < MOST_NAME_BYTES => {}
            None if so_far.is_empty() && letter.is_whitespace() => {}
            None if FUNCTION[0][so_far.len()..].starts_with(letter) => {}
            _ => return None,
        }
        self.held.push(letter);
        Some(Step::Nothing)
    }

    fn parameter<'a>(&self, name: &str, tools: &'a Tools) -> Parameter<'a> {
        match tools.functions.iter().find(|it| it.name == self.function) {
            Some(function) => Parameter::of(&function.parameters, name, tools.binds(function)),
            None => Parameter::of(&Value::Null, name, false),
        }
    }

    fn begin_value(&mut self, tools: &Tools) -> Option<String> {
        self.held.strip_suffix('>')?;
        let tag = take(&mut self.held);
        let name = tag[..tag.len() - 1].split_once(PARAMETER[0])?.1;
        let parameter = self.parameter(name, tools);
        let (is_text, nesting) = (parameter.is_text(), parameter.is_quoted.then(Nesting::default));
        self.phase = Phase::Value { name: name.into(), is_text, is_fresh: true, nesting };
        let comma = if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "" };
        Some(format!("{comma}{}: {}", json!(name), if is_text { "\"" } else { "" }))
    }

    /// What is held from `start` on is new. The line breaks around a value are no part of it.
    fn read_value(&mut self, start: usize, tools: &Tools) -> String {
        let Phase::Value { name, is_text, is_fresh, nesting } = &mut self.phase else {
            return String::new();
        };
        if take(is_fresh) && self.held == "\n" {
            self.held.clear();
        }
        // A value that does not start as JSON is one of a list of plain texts.
        nesting.take_if(|_| !self.held.is_empty() && !self.held.starts_with(['"', '[', '{']));
        let is_in_string = nesting.as_mut().is_some_and(|nesting| {
            self.held[start..].chars().for_each(|letter| nesting.push(letter));
            nesting.is_in_string
        });
        let unquoted = |text: &str| {
            let quoted = json!(text).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        if let Some(value) = self.held.strip_suffix(PARAMETER[1]).filter(|_| !is_in_string) {
            let (value, name) = (value.strip_suffix('\n').unwrap_or(value), take(name));
            let rest = if *is_text {
                unquoted(value) + "\""
            } else {
                self.parameter(&name, tools).to_json(value)
            };
            (self.phase, self.held) = (Phase::Between, String::new());
            return rest;
        } else if !*is_text {
            return String::new();
        }
        let may_close =
            |rest: &str| PARAMETER[1].starts_with(rest.strip_prefix('\n').unwrap_or(rest));
        let unsure = self.held.char_indices().find(|&(at, _)| may_close(&self.held[at..]));
        let kept = self.held.split_off(unsure.map_or(self.held.len(), |it| it.0));
        unquoted(&std::mem::replace(&mut self.held, kept))
    }
}
