//! Reads one tool call: `{"name": "f", "arguments": {…}}`, or Mistral's `f[ARGS]{…}`.

use std::mem::take;

use serde_json::{Map, Value};

use super::Function;
use super::marker::{ARGUMENTS, CALL_ID, Symbol};
use crate::ToolSyntax;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
/// With a call's id and the markers.
pub(super) const MOST_NAME_BYTES: usize = 256;

/// What one symbol has done. The last two have not used it.
pub(super) enum Step {
    Nothing,
    Begun {
        name: String,
        arguments: String,
        is_whole: bool,
    },
    Arguments {
        text: String,
        is_whole: bool,
    },
    Ended,
    /// The call lacks its last braces.
    Interrupted,
    /// With the text that was taken for the start of one.
    NoCall(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Lead,
    /// Mistral's, outside any JSON.
    Name,
    /// The object, up to its arguments.
    Head,
    /// They end when the nesting is back at this depth.
    Arguments(usize),
    /// The rest of the object, such as an id.
    Tail,
}

/// Follows JSON's brackets and strings, and checks nothing.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    depth: usize,
    pub is_in_string: bool,
    is_escaped: bool,
    strings: usize,
}

impl Nesting {
    pub fn is_closed(&self) -> bool {
        self.depth == 0 && !self.is_in_string
    }

    pub fn push(&mut self, letter: char) {
        match letter {
            _ if take(&mut self.is_escaped) => {}
            '"' => {
                self.strings += usize::from(self.is_in_string);
                self.is_in_string = !self.is_in_string;
            }
            _ if self.is_in_string => self.is_escaped = letter == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[derive(Clone)]
pub(super) struct CallReader {
    syntax: Option<ToolSyntax>,
    phase: Phase,
    /// All that was read, until it is known to be a call.
    unread: String,
    /// The name or the object, as far as it has come. A special token is spelled out in a name.
    head: String,
    nesting: Nesting,
    has_met_object: bool,
}

impl CallReader {
    /// `marker` is the text that announced the call.
    pub fn new(syntax: Option<ToolSyntax>, marker: &str) -> Self {
        let (unread, head, nesting) = (marker.into(), String::new(), Nesting::default());
        Self { syntax, phase: Phase::Lead, unread, head, nesting, has_met_object: false }
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(self.phase, Phase::Arguments(_))
    }

    pub fn take_unread(&mut self) -> String {
        take(&mut self.unread)
    }

    pub fn read(&mut self, symbol: Symbol, functions: &[Function]) -> Step {
        let is_in_call = matches!(self.phase, Phase::Arguments(_) | Phase::Tail);
        let letter = match symbol {
            Symbol::Special(text @ (ARGUMENTS | CALL_ID)) if self.phase == Phase::Name => {
                self.head += text;
                return Step::Nothing;
            }
            Symbol::Special(_) if self.nesting.is_in_string => return Step::Nothing,
            Symbol::Char(letter) if letter != '<' || self.nesting.is_in_string => letter,
            _ if is_in_call => return Step::Interrupted,
            _ => return Step::NoCall(self.take_unread()),
        };
        let step = match self.phase {
            Phase::Lead => self.read_lead(letter),
            Phase::Name => self.read_name(letter),
            Phase::Head => self.read_head(letter, functions),
            Phase::Arguments(depth) => {
                self.nesting.push(letter);
                if self.nesting.depth == depth {
                    self.phase = Phase::Tail;
                }
                return Step::Arguments { text: letter.into(), is_whole: self.nesting.depth == 0 };
            }
            Phase::Tail => {
                self.nesting.push(letter);
                return if self.nesting.depth == 0 { Step::Ended } else { Step::Nothing };
            }
        };
        match step {
            Some(Step::Nothing) => self.unread.push(letter),
            Some(_) => self.unread.clear(),
            None => {}
        }
        step.unwrap_or_else(|| Step::NoCall(self.take_unread()))
    }

    /// Like the next two, it gives `None` if this is no call.
    fn read_lead(&mut self, letter: char) -> Option<Step> {
        let is_mistral = matches!(self.syntax, Some(ToolSyntax::Mistral | ToolSyntax::MistralList));
        self.phase = match letter {
            _ if letter == '[' || letter.is_whitespace() => return Some(Step::Nothing),
            '{' => Phase::Head,
            _ if is_mistral => Phase::Name,
            _ => return None,
        };
        if self.phase == Phase::Head {
            self.nesting.push(letter);
        }
        self.head.push(letter);
        Some(Step::Nothing)
    }

    fn read_name(&mut self, letter: char) -> Option<Step> {
        if letter != '{' {
            self.head.push(letter);
            return (self.head.len() <= MOST_NAME_BYTES).then_some(Step::Nothing);
        }
        let name = self.head.split(ARGUMENTS).next()?.split(CALL_ID).next()?.trim().to_owned();
        (!name.is_empty() && !name.contains(char::is_whitespace)).then(|| self.begin(name))
    }

    fn read_head(&mut self, letter: char, functions: &[Function]) -> Option<Step> {
        // Nothing announces Llama's call, so any other JSON must be told from it.
        let is_bare = self.syntax == Some(ToolSyntax::Llama3);
        let parse = |json: &str| {
            let mut fields: Map<String, Value> = serde_json::from_str(json).ok()?;
            let ends_in_arguments = ARGUMENT_KEYS.contains(&&**fields.keys().next_back()?);
            let arguments = ARGUMENT_KEYS.iter().find_map(|&key| fields.remove(key));
            let name = fields.get("name")?.as_str().filter(|it| !it.is_empty())?.to_owned();
            let is_call =
                !is_bare || arguments.is_some() && functions.iter().any(|it| it.name == name);
            is_call.then_some((name, arguments, ends_in_arguments))
        };
        // The arguments can be passed on as they come if the name came first, as it usually does.
        if letter == '{'
            && !self.nesting.is_in_string
            && !std::mem::replace(&mut self.has_met_object, true)
            && let Some((name, _, true)) = parse(&format!("{}{{}}}}", self.head))
        {
            return Some(self.begin(name));
        }
        let strings = self.nesting.strings;
        self.nesting.push(letter);
        self.head.push(letter);
        if is_bare && (strings, self.nesting.strings) == (0, 1) {
            let key: String = serde_json::from_str(&self.head[self.head.find('"')?..]).ok()?;
            let key = key.as_str();
            return (["name", "type"].contains(&key) || ARGUMENT_KEYS.contains(&key))
                .then_some(Step::Nothing);
        } else if self.nesting.depth > 0 {
            return Some(Step::Nothing);
        }
        let (name, arguments, _) = parse(&self.head)?;
        let arguments = match arguments {
            None | Some(Value::Null) => "{}".into(),
            Some(Value::String(json)) => json,
            Some(other) => other.to_string(),
        };
        Some(Step::Begun { name, arguments, is_whole: true })
    }

    /// At the brace that opens the arguments.
    fn begin(&mut self, name: String) -> Step {
        self.phase = Phase::Arguments(self.nesting.depth);
        self.nesting.push('{');
        Step::Begun { name, arguments: "{".into(), is_whole: false }
    }
}
