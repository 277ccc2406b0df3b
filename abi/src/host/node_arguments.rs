//! The arguments of a proxied operator: what its node states, and what the artifact passes for it.

use aotload_ops::cpu::copies::MemoryFormat;
use aotload_tensor::{Dims, Number};
use num_complex::c64;
use serde_json::Value as Json;

use crate::nodes::{Node, tagged, type_code};
use crate::{DType, Tensor};

pub(super) enum Value<'a> {
    None,
    Tensor(&'a Tensor),
    Tensors(Vec<Option<&'a Tensor>>),
    Number(Number),
    Bool(bool),
    Ints(Vec<i64>),
    Text(&'a str),
    Type(DType),
    Format(MemoryFormat),
}

/// Those that no parameter has taken yet.
pub(super) struct Arguments<'a>(Vec<(&'a str, Value<'a>)>);

impl<'a> Arguments<'a> {
    /// `None` if one is of a kind that no native operator takes, or if too little was passed.
    pub fn of(
        node: &'a Node,
        ints: &mut impl Iterator<Item = i64>,
        tensors: &mut impl Iterator<Item = &'a Tensor>,
    ) -> Option<Self> {
        let mut all = Vec::with_capacity(node.inputs.len());
        for input in &node.inputs {
            let (tag, json) = tagged(&input.arg)?;
            let float = |it: &Json| it.as_f64().or_else(|| it.as_str()?.parse().ok());
            let value = match (&*input.name, tag) {
                // Every result is a plain tensor on the CPU.
                ("layout" | "device" | "pin_memory" | "non_blocking", "none") => continue,
                ("pin_memory" | "non_blocking", "bool") if *json == false => continue,
                (_, "layout") if *json == 7 => continue,
                (_, "device") if json["type"] == "cpu" => continue,
                (_, "none") => Value::None,
                (_, "tensor") => Value::Tensor(tensors.next()?),
                (_, "tensors" | "optional_tensors") => {
                    let next = |it: &Json| match it.get("as_none") {
                        Some(_) => Some(None),
                        None => tensors.next().map(Some),
                    };
                    Value::Tensors(json.as_array()?.iter().map(next).collect::<Option<_>>()?)
                }
                (_, "int" | "sym_int") => Value::Number(Number::Int(ints.next()?)),
                (_, "ints" | "sym_ints") => Value::Ints(
                    json.as_array()?.iter().map(|_| ints.next()).collect::<Option<_>>()?,
                ),
                (_, "float") => Value::Number(Number::Float(float(json)?)),
                (_, "complex") => Value::Number(Number::Complex(c64(
                    float(&json["real"])?,
                    float(&json["imag"])?,
                ))),
                (_, "bool") => Value::Bool(json.as_bool()?),
                (_, "string") => Value::Text(json.as_str()?),
                (_, "scalar_type") => {
                    Value::Type(DType::from_code(type_code(json.as_u64()?)? as i32).ok()?)
                }
                (_, "memory_format") => Value::Format(match json.as_u64()? {
                    1 => MemoryFormat::RowMajor,
                    2 | 3 => MemoryFormat::ChannelsLast,
                    _ => MemoryFormat::Preserve,
                }),
                _ => return None,
            };
            all.push((&*input.name, value));
        }
        Some(Self(all))
    }

    /// A parameter has torch's name in lower case, with `x` for `self`.
    pub fn take<T: Parameter<'a>>(&mut self, name: &str, default: Option<T>) -> Option<T> {
        let name = if name == "x" { "self" } else { name.trim_start_matches('_') };
        match self.0.iter().position(|it| it.0.eq_ignore_ascii_case(name)) {
            Some(at) => T::of(self.0.swap_remove(at).1),
            None => default.or_else(|| T::of(Value::None)),
        }
    }

    pub fn shapes(&self) -> Vec<Vec<usize>> {
        self.0
            .iter()
            .filter_map(
                |it| if let Value::Tensor(it) = it.1 { Some(it.sizes().into()) } else { None },
            )
            .collect()
    }

    pub fn are_all_taken(&self) -> bool {
        self.0.is_empty()
    }
}

pub(super) trait Parameter<'a>: Sized {
    fn of(value: Value<'a>) -> Option<Self>;
}

impl<'a, T: Parameter<'a>> Parameter<'a> for Option<T> {
    fn of(value: Value<'a>) -> Option<Self> {
        if let Value::None = value { Some(None) } else { T::of(value).map(Some) }
    }
}

/// An optional argument that only libtorch takes.
pub(super) struct Absent;

/// A `Scalar` that is not complex.
pub(super) struct Real(pub f64);

macro_rules! parameters {
    ($($type:ty { $($pattern:pat => $result:expr),* })*) => {$(
        impl<'a> Parameter<'a> for $type {
            fn of(value: Value<'a>) -> Option<Self> {
                match value {
                    $($pattern => Some($result),)*
                    _ => None,
                }
            }
        }
    )*};
}

parameters! {
    Absent { Value::None => Absent }
    Real { Value::Number(it @ (Number::Int(_) | Number::Float(_))) => Real(it.float()) }
    &'a Tensor { Value::Tensor(it) => it }
    Vec<Option<&'a Tensor>> { Value::Tensors(it) => it }
    Number { Value::Number(it) => it, Value::Bool(it) => Number::Int(it.into()) }
    f64 { Value::Number(Number::Float(it)) => it }
    i64 { Value::Number(Number::Int(it)) => it }
    usize { Value::Number(Number::Int(it)) => it.try_into().ok()? }
    bool { Value::Bool(it) => it }
    Vec<i64> { Value::Ints(it) => it }
    Dims { Value::Ints(it) => it.into_iter().map(|it| it.try_into().ok()).collect::<Option<_>>()? }
    &'a str { Value::Text(it) => it }
    DType { Value::Type(it) => it }
    MemoryFormat { Value::Format(it) => it }
}
