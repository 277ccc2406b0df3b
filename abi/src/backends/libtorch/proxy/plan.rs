//! Turns a node and its operator's schema into the stack that the dispatcher takes.

use std::ffi::CString;

use serde_json::{Value, json};

use super::schema::{self, Parameter};
use crate::nodes::{Node, ProxyNodes, tagged, type_code};

/// One word of the stack.
#[derive(Debug, PartialEq)]
pub(super) enum Slot {
    /// The next of the tensors that the artifact passes.
    Tensor,
    /// The next of its integers.
    Int,
    Word(u64),
    Text(String),
    List(Vec<Slot>),
    /// An optional value that is present. One that is absent is 0.
    Present(Box<Slot>),
}

/// One result. The artifact passes a handle for each tensor, after those of the arguments.
#[derive(Debug, PartialEq)]
pub(super) enum Output {
    Tensor,
    Tensors,
    OptionalTensor { is_wanted: bool },
    Number,
}

pub(super) struct Plan {
    pub target: String,
    pub name: CString,
    pub overload: CString,
    pub slots: Vec<Slot>,
    pub outputs: Vec<Output>,
}

impl ProxyNodes {
    /// Why a node could not be called if this were its schema. It lets tests do without libtorch.
    pub fn check_against(&self, schema: &str) -> Result<(), String> {
        self.iter().try_for_each(|node| plan(node, schema, true).map(drop))
    }
}

/// The operator's name, and its overload's.
pub(super) fn names(target: &str) -> Option<(CString, CString)> {
    let (name, overload) = target.split_once('.').unwrap_or((target, ""));
    CString::new(name).ok().zip(CString::new(overload).ok())
}

/// `is_rich` says that the dispatcher takes lists, strings and devices. An error completes "its
/// operator X ...".
pub(super) fn plan(node: &Node, schema: &str, is_rich: bool) -> Result<Plan, String> {
    let unreadable = || format!("has a schema that cannot be read: {schema}");
    let (parameters, results) = schema::parse(schema).ok_or_else(unreadable)?;
    let (name, overload) = names(&node.target).ok_or_else(unreadable)?;
    let refuse = |verb: &str, kind: &str| {
        let is_later = !is_rich
            && (kind.contains("[]") || kind.starts_with("str") || kind.starts_with("Device"));
        let version = if is_later { " before torch 2.10" } else { "" };
        format!("{verb} a {kind}, which libtorch's C dispatcher entry cannot pass{version}")
    };
    let slot = |Parameter { kind, name, default }: &Parameter| {
        let given = node.inputs.iter().find(|input| input.name == *name);
        let slot = match given {
            Some(input) => {
                tagged(&input.arg).and_then(|(tag, value)| slot(kind, tag, value, is_rich))
            }
            None => default.and_then(|text| slot(kind, DEFAULT, &literal(text)?, is_rich)),
        };
        slot.ok_or_else(|| refuse("takes", kind))
    };
    let output =
        |(at, kind): (usize, &String)| match (&**kind, node.outputs.get(at).and_then(tagged)) {
            ("Tensor", Some(("tensor", _))) => Ok(Output::Tensor),
            ("Tensor[]", Some(("tensors", _))) if is_rich => Ok(Output::Tensors),
            ("Tensor?", Some((tag, value))) => {
                let is_wanted = tag == "tensor" || matches!(tagged(value), Some(("tensor", _)));
                Ok(Output::OptionalTensor { is_wanted })
            }
            ("int" | "SymInt" | "float" | "bool" | "NoneType", _) => Ok(Output::Number),
            _ => Err(refuse("gives", kind)),
        };
    // The entry converts each result as the type of its mirror image, as of torch 2.16.
    if !results.iter().eq(results.iter().rev()) {
        return Err(refuse("gives", &format!("mixture ({})", results.join(", "))));
    }
    let slots = parameters.iter().map(slot).collect::<Result<_, _>>()?;
    let outputs = results.iter().enumerate().map(output).collect::<Result<_, _>>()?;
    Ok(Plan { target: node.target.clone(), name, overload, slots, outputs })
}

/// The tag of a value that comes from the schema, so that the artifact does not pass it.
const DEFAULT: &str = "default";

fn literal(text: &str) -> Option<Value> {
    match text {
        "None" => Some(Value::Null),
        "True" | "False" => Some(json!(text == "True")),
        _ if text.starts_with('[') => {
            schema::split(text[1..].strip_suffix(']')?, ',').into_iter().map(literal).collect()
        }
        // A whole float is written `1.`, which JSON does not allow.
        _ => serde_json::from_str(text).ok().or_else(|| Some(json!(text.parse::<f64>().ok()?))),
    }
}

fn slot(kind: &str, tag: &str, value: &Value, is_rich: bool) -> Option<Slot> {
    if let Some(kind) = kind.strip_suffix('?') {
        // In a list, each item has a tag of its own.
        let (tag, value) =
            tagged(value).filter(|_| tag.starts_with("optional")).unwrap_or((tag, value));
        return match tag == "none" || value.is_null() {
            true => Some(Slot::Word(0)),
            false => Some(Slot::Present(slot(kind, tag, value, is_rich)?.into())),
        };
    }
    if let Some(kind) = kind.strip_suffix("[]") {
        let items = value.as_array().filter(|_| is_rich)?.iter();
        return items
            .map(|item| slot(kind, tag, item, is_rich))
            .collect::<Option<_>>()
            .map(Slot::List);
    }
    // The export numbers each of its enumerations in a way of its own.
    let code = |codes: &[(u64, u64)]| {
        let number = value.as_u64()?;
        let found = || codes.iter().find(|it| it.0 == number).map(|it| it.1);
        if tag == DEFAULT { Some(number) } else { found() }.map(Slot::Word)
    };
    match kind {
        "Tensor" => tag.contains("tensor").then_some(Slot::Tensor),
        "int" | "SymInt" if tag == DEFAULT => Some(Slot::Word(value.as_i64()?.cast_unsigned())),
        "int" | "SymInt" if tag.contains("int") => Some(Slot::Int),
        "float" => {
            let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
            Some(Slot::Word(number?.to_bits()))
        }
        "bool" => Some(Slot::Word(value.as_bool()?.into())),
        "str" if is_rich => Some(Slot::Text(value.as_str()?.into())),
        "Device" if is_rich => {
            let device = ["cpu", "cuda"].iter().position(|name| value["type"] == *name)? as u64;
            // With no index it is the current one, which is the model's.
            Some(Slot::Word(device << 32 | u64::from(u32::MAX)))
        }
        // A schema prints some of these as `int`.
        "ScalarType" if tag == DEFAULT => code(&[]),
        _ if tag == "scalar_type" || kind == "ScalarType" => {
            type_code(value.as_u64()?).map(Slot::Word)
        }
        _ if tag == "layout" || kind == "Layout" => code(&[(7, 0)]),
        _ if tag == "memory_format" || kind == "MemoryFormat" => {
            code(&[(1, 0), (2, 2), (3, 3), (4, 1)])
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(schema: &str, inputs: Value, is_rich: bool) -> Result<Vec<Slot>, String> {
        let inputs =
            inputs.as_object().unwrap().iter().map(|(name, arg)| json!({"name": name, "arg": arg}));
        let node = json!({"target": "a::b", "inputs": Value::from_iter(inputs), "outputs": []});
        plan(&serde_json::from_value(node).unwrap(), schema, is_rich).map(|plan| plan.slots)
    }

    #[test]
    fn what_the_export_leaves_out_comes_from_the_schema() {
        let schema =
            "a::b(Tensor?[] x, int n, *, ScalarType? to=None, int[] dims=[-1], float by=1.) -> ()";
        let inputs = json!({
            "x": {"as_optional_tensors": [{"as_none": true}, {"as_tensor": {"name": "x"}}]},
            "n": {"as_sym_int": {"as_name": "s0"}},
            "to": {"as_scalar_type": 13},
        });
        let present = |slot| Slot::Present(Box::new(slot));
        let expected = [
            Slot::List(vec![Slot::Word(0), present(Slot::Tensor)]),
            Slot::Int,
            present(Slot::Word(15)),
            Slot::List(vec![Slot::Word(u64::MAX)]),
            Slot::Word(1f64.to_bits()),
        ];
        assert_eq!(planned(schema, inputs, true).unwrap(), expected);
    }

    #[test]
    fn what_cannot_be_passed_is_named() {
        let refusal = planned("a::b(Scalar x=1) -> ()", json!({}), true).unwrap_err();
        assert_eq!(refusal, "takes a Scalar, which libtorch's C dispatcher entry cannot pass");
        let refusal = planned("a::b() -> (Tensor, Tensor[])", json!({}), true).unwrap_err();
        assert!(refusal.starts_with("gives a mixture (Tensor, Tensor[])"), "{refusal}");
        let refusal = planned("a::b(int[] x=[]) -> ()", json!({}), false).unwrap_err();
        assert!(refusal.ends_with("before torch 2.10"), "{refusal}");
    }
}
