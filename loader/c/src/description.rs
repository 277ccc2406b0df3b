//! What a model takes, gives and holds, kept in the forms that C reads.

use std::ffi::CString;

use crate::arguments::signed;
use crate::error::c_string;

/// `AOTLOAD_UNKNOWN`
const UNKNOWN: i32 = -1;

pub struct Description {
    pub inputs: Vec<Input>,
    pub outputs: Vec<CString>,
    pub constants: Vec<Constant>,
    pub call_spec: [CString; 2],
}

pub struct Input {
    pub name: CString,
    pub dtype: i32,
    pub min_shape: Vec<i64>,
    pub max_shape: Vec<i64>,
}

pub struct Constant {
    pub name: CString,
    pub dtype: i32,
    pub shape: Vec<i64>,
    pub is_parameter: bool,
}

impl Description {
    pub fn of(model: &aotload::Model) -> Self {
        let input = |(position, key)| {
            let known: Option<&aotload::Input> = model.inputs().get(position);
            let ranges = known.map_or(&[][..], aotload::Input::shape);
            Input {
                name: c_string(key),
                dtype: known.map_or(UNKNOWN, |input| input.dtype().code()),
                min_shape: signed(ranges.iter().map(|range| *range.start())),
                max_shape: signed(ranges.iter().map(|range| *range.end())),
            }
        };
        let constant = |constant: &aotload::Constant| Constant {
            name: c_string(constant.name()),
            dtype: constant.dtype().code(),
            shape: signed(constant.shape().iter().copied()),
            is_parameter: constant.is_parameter(),
        };
        Self {
            inputs: model.input_keys().iter().enumerate().map(input).collect(),
            outputs: model.output_keys().iter().map(c_string).collect(),
            constants: model.constants().iter().map(constant).collect(),
            call_spec: <[&str; 2]>::from(model.call_spec()).map(c_string),
        }
    }
}
