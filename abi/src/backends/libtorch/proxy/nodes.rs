//! The JSON file in which an export lists the operators that have no C entry.

use serde::Deserialize;
use serde_json::Value;

/// The operators that an artifact calls by number.
#[derive(Deserialize)]
pub struct ProxyNodes {
    nodes: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    node: Node,
}

#[derive(Deserialize)]
pub(super) struct Node {
    /// Such as `aten::fft_rfft`, or with an overload, `aten::add.Tensor`.
    pub target: String,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Value>,
}

#[derive(Deserialize)]
pub(super) struct Input {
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

    pub(super) fn iter(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().map(|named| &named.node)
    }
}

/// An argument or a result is an object with one key, which says what it is.
pub(super) fn tagged(value: &Value) -> Option<(&str, &Value)> {
    let (tag, content) = value.as_object()?.iter().next()?;
    Some((tag.strip_prefix("as_")?, content))
}
