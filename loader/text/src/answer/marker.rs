//! The tags that divide an answer. One tokenizer has a special token for a tag, and another spells
//! it as text.

use crate::{Tokenizer, ToolSyntax};

/// What a reader takes at a time.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Symbol {
    Char(char),
    /// A marker's special token, by its spelling.
    Special(&'static str),
}

#[derive(Clone, Copy)]
pub(super) struct Marker {
    pub text: &'static str,
    /// If there is one, the same letters as text are no marker.
    pub token: Option<u32>,
}

pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGUMENTS: &str = "[ARGS]";

impl Marker {
    pub fn new(text: &'static str, tokenizer: &Tokenizer) -> Self {
        Self { text, token: tokenizer.specials().get(text).copied() }
    }

    /// What comes before a call.
    pub fn opening(syntax: ToolSyntax, tokenizer: &Tokenizer) -> Option<Self> {
        let marker = |text| Some(Self::new(text, tokenizer));
        match syntax {
            ToolSyntax::Hermes | ToolSyntax::Xml => marker("<tool_call>"),
            ToolSyntax::Harmony => None,
            // It is optional, so a tokenizer without it has no use for its spelling.
            ToolSyntax::Llama3 => marker("<|python_tag|>").filter(|it| it.token.is_some()),
            ToolSyntax::MistralList | ToolSyntax::Mistral => marker("[TOOL_CALLS]"),
        }
    }

    pub fn closing(syntax: ToolSyntax, tokenizer: &Tokenizer) -> Option<Self> {
        matches!(syntax, ToolSyntax::Hermes | ToolSyntax::Xml)
            .then(|| Self::new("</tool_call>", tokenizer))
    }

    /// The text that it adds to an answer.
    pub fn shown(self) -> &'static str {
        if self.token.is_some() { "" } else { self.text }
    }

    pub fn starts_with(self, symbols: &[Symbol]) -> bool {
        match (self.token, symbols) {
            (Some(_), [only]) => *only == Symbol::Special(self.text),
            (Some(_), _) => symbols.is_empty(),
            (None, _) => {
                self.text.chars().map(Symbol::Char).take(symbols.len()).eq(symbols.iter().copied())
            }
        }
    }

    pub fn is(self, symbols: &[Symbol]) -> bool {
        self.starts_with(symbols) && symbols.len() == self.shown().len().max(1)
    }
}

/// Lark's strings are JSON's, except that DEL must be escaped too.
#[cfg(feature = "constraints")]
pub(super) fn literal(text: &str) -> String {
    serde_json::json!(text).to_string().replace('\x7f', "\\u007f")
}
