//! Splits an answer into its parts as it comes. It goes a character at a time, so the parts are the
//! same however the text is cut.

use std::mem::take;
use std::sync::Arc;

use super::call::{CallReader, Nesting, Step};
use super::channels::{self, Route};
use super::marker::{ARGUMENTS, CALL_ID, Marker, Symbol};
use super::xml_call::XmlReader;
use super::{AnswerFormat, Tools};
use crate::{Reasoning, Tokenizer, ToolSyntax};

/// A piece of an answer that has become certain.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the content.
    Content(String),
    /// A new call, of the function with this name.
    Call(String),
    /// More of the last call's arguments, which are JSON.
    Arguments(String),
}

#[derive(Clone)]
enum State {
    /// Reasoning may still begin.
    Start,
    Reasoning,
    Content,
    Call(CallReader),
    XmlCall(XmlReader),
    AfterCall,
    /// Of one of gpt-oss's messages, as far as it has come.
    Header(String),
    /// Such a message to a function.
    Arguments,
}

/// Reads one answer. What looks like a call and is none becomes content, so no text is lost.
#[derive(Clone)]
pub struct AnswerReader {
    syntax: Option<ToolSyntax>,
    tools: Option<Arc<Tools>>,
    has_channels: bool,
    /// The markers before and after reasoning, and those before and after a call.
    reasoning: Option<[Marker; 2]>,
    opening: Option<Marker>,
    closing: Option<Marker>,
    specials: Vec<Marker>,
    /// Constrained content may spell a marker.
    calls_follow_content: bool,
    state: State,
    /// The start of what may be a marker.
    held: Vec<Symbol>,
    /// White space, which is dropped if reasoning or the calls end the text that it follows.
    spaces: String,
    keeps_indent: bool,
    /// Whether the reasoning, or after it the content, has begun.
    has_text: bool,
    has_header: bool,
    /// Whether there has been one with content, and one with reasoning.
    has_messages: [bool; 2],
    /// Of the arguments in a message to a function.
    nesting: Nesting,
    has_calls: bool,
    has_unclosed_call: bool,
    parts: Vec<Part>,
}

impl AnswerReader {
    /// For an answer in `format`.
    pub fn new(format: &AnswerFormat, tokenizer: &Tokenizer) -> Self {
        let syntax = format.tools.as_ref().map(|tools| tools.syntax);
        let has_channels = format.reasoning.is_some_and(|it| it.has_channels());
        let marker = |text| Marker::new(text, tokenizer);
        let reasoning = format.reasoning.map(|it| it.tags.map(marker));
        let opening = syntax.and_then(|it| Marker::opening(it, tokenizer));
        let closing = syntax.and_then(|it| Marker::closing(it, tokenizer));
        let markers = reasoning.into_iter().flatten().chain(opening).chain(closing);
        let markers = markers.chain([CALL_ID, ARGUMENTS].map(marker));
        let markers =
            markers.chain(channels::MARKERS.map(marker).into_iter().filter(|_| has_channels));
        Self {
            syntax,
            tools: format.tools.clone().map(Arc::new),
            has_channels,
            reasoning,
            opening,
            closing,
            specials: markers.filter(|it| it.token.is_some()).collect(),
            calls_follow_content: format.content.is_none(),
            state: match format.reasoning {
                _ if has_channels => State::Header(String::new()),
                Some(reasoning) if reasoning.has_begun => State::Reasoning,
                Some(_) => State::Start,
                None => State::Content,
            },
            held: Vec::new(),
            spaces: String::new(),
            keeps_indent: format.keeps_indent,
            has_text: false,
            has_header: false,
            has_messages: [false; 2],
            nesting: Nesting::default(),
            has_calls: false,
            has_unclosed_call: false,
            parts: Vec::new(),
        }
    }

    /// Takes a new token, with the text that it completes.
    pub fn push(&mut self, token: u32, text: &str) -> Vec<Part> {
        text.chars().for_each(|letter| self.read(Symbol::Char(letter)));
        if let Some(marker) = self.specials.iter().find(|it| it.token == Some(token)) {
            self.read(Symbol::Special(marker.text));
        }
        if self.syntax.is_none() && matches!(self.state, State::Content) {
            self.release_spaces();
        }
        take(&mut self.parts)
    }

    /// What was held back in case more came.
    pub fn finish(&mut self) -> Vec<Part> {
        let (is_unclosed, unread) = match &mut self.state {
            State::Call(call) => (call.is_in_arguments(), call.take_unread()),
            State::XmlCall(call) => {
                call.take_unread().map_or((true, String::new()), |it| (false, it))
            }
            // One that has a marker is only a header.
            State::Header(text) if !self.has_header => (false, take(text)),
            State::Arguments => (!self.nesting.is_closed(), String::new()),
            _ => (false, String::new()),
        };
        self.has_unclosed_call |= is_unclosed;
        self.write_all(&unread);
        take(&mut self.held).into_iter().for_each(|symbol| self.write(symbol));
        if !self.has_calls && !matches!(self.state, State::Reasoning) {
            self.release_spaces();
        }
        take(&mut self.parts)
    }

    /// After [`Self::finish`]: whether it has made calls, and none of them was cut short.
    pub fn has_whole_calls(&self) -> bool {
        self.has_calls && !self.has_unclosed_call
    }

    fn read(&mut self, symbol: Symbol) {
        match (&mut self.state, self.reasoning) {
            _ if self.has_channels => self.read_channels(symbol),
            (State::Start, Some([opening, _])) => {
                if self.held.is_empty() && matches!(symbol, Symbol::Char(it) if it.is_whitespace())
                {
                    self.write(symbol);
                } else if self.expects(Some(opening), symbol) {
                    self.begin_text(State::Reasoning);
                }
            }
            (State::Reasoning, Some([_, closing])) => {
                if self.finds(closing, symbol) {
                    self.begin_text(State::Content);
                }
            }
            (State::Call(call), _) => {
                let step = call.read(symbol, self.tools.as_ref().map_or(&[], |it| &it.functions));
                self.has_unclosed_call |=
                    matches!(step, Step::Interrupted) && call.is_in_arguments();
                self.follow(step, symbol);
            }
            (State::XmlCall(call), _) => {
                let step = self.tools.as_ref().map_or(Step::Nothing, |it| call.read(symbol, it));
                self.follow(step, symbol);
            }
            (State::AfterCall, _) => self.read_after_call(symbol),
            _ => self.read_content(symbol),
        }
    }

    fn read_channels(&mut self, symbol: Symbol) {
        self.has_header |= matches!(symbol, Symbol::Special(_));
        match (&mut self.state, symbol) {
            (State::Header(header), Symbol::Special(channels::MESSAGE)) => {
                let header = take(header);
                self.state = match channels::route(&header, self.tools.is_some()) {
                    Route::Reasoning => State::Reasoning,
                    Route::Content => State::Content,
                    Route::Call(name) => {
                        self.parts.push(Part::Call(name.into()));
                        (self.has_calls, self.nesting) = (true, Nesting::default());
                        State::Arguments
                    }
                };
                // Messages of one kind are paragraphs of one text.
                let is_reasoning = usize::from(matches!(self.state, State::Reasoning));
                let has_text = std::mem::replace(&mut self.has_messages[is_reasoning], true);
                self.spaces = if has_text { "\n\n".into() } else { String::new() };
                self.has_text = has_text;
            }
            (State::Header(header), Symbol::Special(_)) => header.push(' '),
            (State::Header(header), Symbol::Char(letter)) => {
                header.push(letter);
                if header.len() > channels::MOST_HEADER_BYTES {
                    let text = take(header);
                    self.state = State::Content;
                    self.write_all(&text);
                }
            }
            (_, Symbol::Special(channels::END | channels::START | channels::CHANNEL)) => {
                self.has_unclosed_call |= !self.nesting.is_closed();
                self.spaces.clear();
                self.state = State::Header(String::new());
            }
            (State::Arguments, Symbol::Char(letter)) => {
                self.nesting.push(letter);
                self.add(Part::Arguments, letter);
            }
            _ => self.write(symbol),
        }
    }

    fn read_content(&mut self, symbol: Symbol) {
        let may_call = self.calls_follow_content || !self.has_text;
        let is_bare_call = self.syntax == Some(ToolSyntax::Llama3) && symbol == Symbol::Char('{');
        if is_bare_call && !self.has_text {
            self.begin_call("");
            self.read(symbol);
        } else if let Some(opening) = self.opening.filter(|_| may_call) {
            if self.finds(opening, symbol) {
                self.begin_call(opening.shown());
            }
        } else {
            take(&mut self.held).into_iter().chain([symbol]).for_each(|it| self.write(it));
        }
    }

    fn read_after_call(&mut self, symbol: Symbol) {
        match symbol {
            Symbol::Char(it)
                if self.held.is_empty() && (it.is_whitespace() || ",;]".contains(it)) => {}
            Symbol::Char('{') if self.held.is_empty() && self.syntax != Some(ToolSyntax::Xml) => {
                self.begin_call("");
                self.read(symbol);
            }
            _ if self.expects(self.closing, symbol) => self.state = State::Content,
            _ => {}
        }
    }

    fn begin_call(&mut self, marker: &str) {
        self.state = match self.syntax {
            Some(ToolSyntax::Xml) => State::XmlCall(XmlReader::new(marker)),
            syntax => State::Call(CallReader::new(syntax, marker)),
        };
    }

    fn follow(&mut self, step: Step, symbol: Symbol) {
        match step {
            Step::Nothing => {}
            Step::Begun { name, arguments, is_whole } => {
                self.has_calls = true;
                self.parts.extend([Part::Call(name), Part::Arguments(arguments)]);
                if is_whole {
                    self.state = State::AfterCall;
                }
            }
            Step::Arguments { text, is_whole } => {
                text.chars().for_each(|letter| self.add(Part::Arguments, letter));
                if is_whole {
                    self.state = State::AfterCall;
                }
            }
            Step::Ended => self.state = State::AfterCall,
            Step::Interrupted => {
                self.state = State::AfterCall;
                self.read(symbol);
            }
            Step::NoCall(unread) => {
                self.state = State::Content;
                self.write_all(&unread);
                self.read(symbol);
            }
        }
    }

    /// Whether `symbol` completes a marker that can only come here. If something else has come,
    /// that is read as content.
    fn expects(&mut self, marker: Option<Marker>, symbol: Symbol) -> bool {
        self.held.push(symbol);
        match marker.filter(|it| it.starts_with(&self.held)) {
            Some(marker) => self.takes(marker),
            None => {
                self.state = State::Content;
                take(&mut self.held).into_iter().for_each(|symbol| self.read(symbol));
                false
            }
        }
    }

    /// Whether `symbol` completes a marker. What cannot be part of one is written.
    fn finds(&mut self, marker: Marker, symbol: Symbol) -> bool {
        self.held.push(symbol);
        while !marker.starts_with(&self.held) {
            let first = self.held.remove(0);
            self.write(first);
        }
        self.takes(marker)
    }

    fn takes(&mut self, marker: Marker) -> bool {
        let is_whole = marker.is(&self.held);
        if is_whole {
            self.held.clear();
        }
        is_whole
    }

    fn begin_text(&mut self, state: State) {
        self.spaces.clear();
        (self.state, self.has_text, self.keeps_indent) = (state, false, false);
    }

    fn write_all(&mut self, text: &str) {
        text.chars().for_each(|letter| self.write(Symbol::Char(letter)));
    }

    fn write(&mut self, symbol: Symbol) {
        match symbol {
            Symbol::Char(space) if space.is_whitespace() => self.spaces.push(space),
            Symbol::Char(letter) => {
                self.release_spaces();
                self.has_text = true;
                self.add_text(letter);
            }
            Symbol::Special(_) => {}
        }
    }

    fn release_spaces(&mut self) {
        let spaces = take(&mut self.spaces);
        if self.has_text || self.keeps_indent {
            spaces.chars().for_each(|space| self.add_text(space));
        }
    }

    fn add_text(&mut self, letter: char) {
        let is_reasoning = matches!(self.state, State::Reasoning);
        self.add(if is_reasoning { Part::Reasoning } else { Part::Content }, letter);
    }

    fn add(&mut self, kind: fn(String) -> Part, letter: char) {
        match (self.parts.last_mut(), kind(String::new())) {
            (Some(Part::Reasoning(text)), Part::Reasoning(_))
            | (Some(Part::Content(text)), Part::Content(_))
            | (Some(Part::Arguments(text)), Part::Arguments(_)) => text.push(letter),
            _ => self.parts.push(kind(letter.into())),
        }
    }
}

/// Finds where an answer's reasoning ends.
pub struct ReasoningSplitter {
    reader: AnswerReader,
    /// What may be the start of the opening tag.
    held: String,
}

impl ReasoningSplitter {
    /// For an answer that may start with such reasoning.
    pub fn new(reasoning: Reasoning, tokenizer: &Tokenizer) -> Self {
        let format = AnswerFormat { reasoning: Some(reasoning), ..AnswerFormat::default() };
        Self { reader: AnswerReader::new(&format, tokenizer), held: String::new() }
    }

    /// Gives the reasoning with its tags, and then the text after it, once that has begun.
    pub fn push(&mut self, token: u32, text: &str, is_special: bool) -> (String, Option<String>) {
        let is_reasoning =
            |it: &AnswerReader| matches!(it.state, State::Reasoning | State::Header(_));
        let (was_reasoning, mut parts) =
            (is_reasoning(&self.reader), self.reader.push(token, text));
        self.held += text;
        let rest = match parts.pop() {
            Some(Part::Content(content)) => self.held.split_off(self.held.len() - content.len()),
            _ if is_special && !was_reasoning && !is_reasoning(&self.reader) => String::new(),
            _ if matches!(self.reader.state, State::Start) => return (String::new(), None),
            _ => return (take(&mut self.held), None),
        };
        (take(&mut self.held), Some(rest))
    }

    /// What was held back in case more came.
    pub fn finish(self) -> String {
        self.held
    }
}
