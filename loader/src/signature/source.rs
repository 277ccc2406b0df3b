//! What the C++ of an artifact's wrapper tells about an input, beyond what its checks do.

use std::cmp::Reverse;

use memchr::memmem;

use super::expression::{evaluate, is_symbol, split};
use crate::DType;

#[derive(Clone, Debug, Default)]
pub(super) struct Hints {
    /// From a kernel that takes it.
    pub dtype: Option<DType>,
    /// The dimensions whose size the wrapper reads. Any other follows from those of all inputs.
    pub read_dimensions: Option<Vec<usize>>,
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
        let read_dimensions = preamble.map(|preamble| {
            let marker = format!(" {name}_size[");
            let reads = preamble.split(&marker).skip(1);
            reads.filter_map(|rest| rest.split_once(']')?.0.parse().ok()).collect()
        });

        let lists = find(format!("assert_size_stride({name}, {{"));
        let lists = lists.and_then(|it| it.1.split_once("}, \"input\"")?.0.split_once("}, {"));
        let Some((sizes, strides)) = lists else {
            return Self { dtype, read_dimensions, ..Self::default() };
        };
        let order = order_of(sizes, strides);
        Self {
            dtype,
            read_dimensions,
            sizes: split(sizes, ',').into_iter().map(String::from).collect(),
            order,
        }
    }

    /// The size that a dimension has when the sizes that it is made of are 0. An export takes each of
    /// those to be 2 at least, unless it was told of a higher bound, which then shows in `bound`.
    pub fn least_size(&self, dimension: usize, bound: usize) -> Option<usize> {
        let at = |value| evaluate(self.sizes.get(dimension)?, &|_| value);
        at(2).filter(|&size| size == bound as i64).and(at(0)).map(|size| size.max(0) as usize)
    }

    pub fn is_derived(&self, dimension: usize) -> bool {
        self.sizes.get(dimension).is_some_and(|size| !is_symbol(size))
    }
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
