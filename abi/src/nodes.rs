//! The JSON file in which an export lists the operators that have no C entry.

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

/// The operators that an artifact calls by number.
#[derive(Clone, Deserialize)]
pub struct ProxyNodes {
    nodes: Vec<Named>,
}

#[derive(Clone, Deserialize)]
struct Named {
    node: Node,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Node {
    /// Such as `aten::fft_rfft`, or with an overload, `aten::add.Tensor`.
    pub target: String,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Value>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Input {
    pub name: String,
    pub arg: Value,
}

impl ProxyNodes {
    /// Reads the file, whose nesting is limited to 128 levels.
    pub fn parse(json: &[u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(json)
    }

    /// The name of each node's operator.
    pub fn operators(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|node| &*node.target)
    }

    pub(crate) fn get(&self, number: i32) -> Result<&Node, Error> {
        let named = usize::try_from(number).ok().and_then(|at| self.nodes.get(at));
        named.map(|it| &it.node).ok_or_else(mismatch)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().map(|named| &named.node)
    }
}

/// An argument or a result is an object with one key, which says what it is.
pub(crate) fn tagged(value: &Value) -> Option<(&str, &Value)> {
    let (tag, content) = value.as_object()?.iter().next()?;
    Some((tag.strip_prefix("as_")?, content))
}

/// torch's own code for a type, which the export numbers in another way.
pub(crate) fn type_code(number: u64) -> Option<u64> {
    match number {
        1..=12 => Some(number - 1),
        13 => Some(15),
        28 => Some(27),
        29 => Some(24),
        30 => Some(23),
        _ => None,
    }
}

pub(crate) fn mismatch() -> Error {
    Error::Invalid("the artifact and its list of operators do not belong together".into())
}
