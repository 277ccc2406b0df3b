//! What the C++ of an artifact's wrapper tells about an input, beyond what its checks do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memchr::memmem;

use super::expression::{evaluate, split};
use crate::DType;

#[derive(Clone, Debug, Default)]
pub(super) struct Hints {
    /// From a kernel that takes it.
    pub dtype: Option<DType>,
    /// The dimensions whose size the wrapper reads. Any other follows from those of all inputs.
    /// Each has what it is divided by to give a symbol, if that is understood.
    pub steps: Option<BTreeMap<usize, Option<usize>>>,
    /// From the wrapper's assert, which older versions lack.
    pub sizes: Vec<String>,
    /// The dimensions, outermost first, from the same assert.
    pub order: Option<Vec<usize>>,
}

const C_TYPES: [(&str, DType); 12] = [
    ("float", DType::F32),
    ("double", DType::F64),
    ("bfloat16", DType::Bf16),
    ("at::BFloat16", DType::Bf16),
    ("half", DType::F16),
    ("at::Half", DType::F16),
    ("bool", DType::Bool),
    ("uint8_t", DType::U8),
    ("int8_t", DType::I8),
    ("int16_t", DType::I16),
    ("int32_t", DType::I32),
    ("int64_t", DType::I64),
];

impl Hints {
    /// For each of these inputs.
    pub fn read(wrapper: &[u8], names: &[String]) -> Vec<Self> {
        let body = memmem::find(wrapper, b"::run_impl(")
            .and_then(|at| str::from_utf8(&wrapper[at..]).ok());
        names.iter().map(|name| body.map(|body| Self::of(body, name)).unwrap_or_default()).collect()
    }

    fn of(body: &str, name: &str) -> Self {
        let find = |text: String| {
            memmem::find(body.as_bytes(), text.as_bytes())
                .map(|at| (&body[..at], &body[at + text.len()..]))
        };
        let cast =
            find(format!("*)({name}.data_ptr())")).and_then(|it| it.0.rsplit(['(', ' ']).next());
        let dtype = C_TYPES.iter().find(|it| Some(it.0) == cast).map(|it| it.1);

        let preamble = body.split_once("inputs.clear();").map(|it| it.0);
        let steps = preamble.map(|preamble| {
            let marker = format!(" {name}_size[");
            let reads = preamble.split(&marker).skip(1);
            let dimensions = reads.filter_map(|rest| rest.split_once(']')?.0.parse().ok());
            dimensions.map(|at| (at, step_of(preamble, &format!("{name}_size_{at}")))).collect()
        });

        let lists = find(format!("assert_size_stride({name}, {{"));
        let lists = lists.and_then(|it| it.1.split_once("}, \"input\"")?.0.split_once("}, {"));
        let Some((sizes, strides)) = lists else {
            return Self { dtype, steps, ..Self::default() };
        };
        let order = order_of(sizes, strides);
        Self {
            dtype,
            steps,
            sizes: split(sizes, ',').into_iter().map(String::from).collect(),
            order,
        }
    }

    /// The size that a dimension has when each symbol that it is made of has this value.
    pub fn size_at(&self, dimension: usize, symbols: i64) -> Option<usize> {
        evaluate(self.sizes.get(dimension)?, &|_| symbols).map(|size| size.max(0) as usize)
    }
}

/// From `s6 = (1.0/4.0)*SIZE` or `s6 = c10::div_floor_integer(SIZE, static_cast<int64_t>(4L))`.
fn step_of(preamble: &str, size: &str) -> Option<usize> {
    let formula =
        preamble.lines().filter_map(|it| it.split_once(" = ")).find(|it| it.1.contains(size));
    let divisor = match formula.map(|it| it.1) {
        Some(text) if text.contains("div_floor") => text.rsplit_once('(')?.1.split_once('L')?.0,
        Some(text) if text.contains('/') => text.rsplit_once('/')?.1.split_once(".0)")?.0,
        _ => "1",
    };
    divisor.parse().ok().filter(|&step| step > 0)
}

fn order_of(sizes: &str, strides: &str) -> Option<Vec<usize>> {
    // A symbol that is no size is a stride that the wrapper reads, so its dimension may lie outermost.
    let is_size =
        |symbol: &str| sizes.split(|it: char| !it.is_alphanumeric()).any(|it| it == symbol);
    let value = |symbol: &str| if is_size(symbol) { 7 } else { 1 << 40 };
    let strides: Vec<i64> =
        split(strides, ',').into_iter().map(|it| evaluate(it, &value)).collect::<Option<_>>()?;
    let mut order = Vec::from_iter(0..strides.len());
    order.sort_by_key(|&at| Reverse(strides[at]));
    Some(order)
}
