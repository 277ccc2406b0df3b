//! The parts of a model's answer: reasoning, content and tool calls. A reader tells them apart as
//! they come, and a grammar keeps them to what was asked for.

mod call;
mod channels;
#[cfg(feature = "constraints")]
mod cost;
#[cfg(feature = "constraints")]
mod grammar;
mod marker;
mod parameter;
mod reader;
#[cfg(feature = "constraints")]
mod schema;
#[cfg(test)]
mod tests;
mod xml_call;
#[cfg(feature = "constraints")]
mod xml_grammar;

pub use reader::{AnswerReader, Part, ReasoningSplitter};
use serde_json::Value;

use crate::{Reasoning, ToolSyntax};

/// What an answer may hold. The default is content alone, with no constraint.
#[derive(Clone, Default)]
pub struct AnswerFormat {
    /// If the model may reason first.
    pub reasoning: Option<Reasoning>,
    /// If the model may call any.
    pub tools: Option<Tools>,
    /// If the content is constrained.
    pub content: Option<Content>,
    /// Whether white space at the start belongs to the content. SentencePiece starts a message
    /// with a space.
    pub keeps_indent: bool,
}

/// The calls that an answer may make.
#[derive(Clone)]
pub struct Tools {
    /// The chat template's.
    pub syntax: ToolSyntax,
    /// There is at least one.
    pub functions: Vec<Function>,
    /// Whether the answer must be calls, each with arguments that fit its schema.
    pub is_required: bool,
    /// Whether it may make more than one.
    pub is_parallel: bool,
    /// Whether the prompt describes other functions too, which must not be called.
    pub is_subset: bool,
}

impl Tools {
    /// Whether a grammar keeps its arguments to their schema.
    fn binds(&self, function: &Function) -> bool {
        function.is_strict || self.is_required
    }
}

/// One tool.
#[derive(Clone)]
pub struct Function {
    /// It has no white space, quote, backslash or bracket.
    pub name: String,
    /// A JSON Schema.
    pub parameters: Value,
    /// Whether its arguments must fit the schema even where no call is required.
    pub is_strict: bool,
}

/// What the content must be.
#[derive(Clone)]
pub enum Content {
    /// JSON that fits this schema.
    Json(Value),
    /// One of these texts.
    Choice(Vec<String>),
    /// A text that this regular expression matches whole.
    Regex(String),
}
