//! Fused attention, for each of torch's three entries.

use std::ops::Range;

use aotload_cuda::kernels::attention::{Attention, MOST_WIDTH};
use aotload_tensor::{DType, Dims, Error, Tensor, strides_in_order};

use super::Context;
use super::attention_kernel::{Operands, attend, with_dense_lines};
use super::attention_tiles::{attend_in_tiles, is_long};
use crate::shapes::mismatch;

/// They differ in how their results lie, and in what is causal if there are more keys than queries.
#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    Cudnn,
    Flash,
    Efficient { wants_log_sums: bool },
}

pub struct Options<'a> {
    pub mask: Option<&'a Tensor>,
    pub dropout: f64,
    pub is_causal: bool,
    pub scale: Option<f64>,
}

/// The result, and the logarithm of each softmax's sum.
pub fn fused(
    cx: Context,
    entry: Entry,
    [queries, keys, values]: [&Tensor; 3],
    &Options { mask, dropout, is_causal, scale }: &Options,
) -> Result<[Tensor; 2], Error> {
    if dropout != 0.0 {
        return Err(Error::Unsupported(
            "attention with dropout, without the libtorch backend,".into(),
        ));
    }
    let refusal = || mismatch(&[queries, keys, values]);
    let (&[batches, heads, query_count, width], &[_, _, key_count, _], &[.., value_width]) =
        (queries.sizes(), keys.sizes(), values.sizes())
    else {
        return Err(refusal());
    };
    let fits = |it: &Tensor, width| {
        let own_heads = it.sizes().get(1).copied().unwrap_or(0);
        (it.dtype(), it.sizes()) == (queries.dtype(), &[batches, own_heads, key_count, width])
            && (heads == own_heads || (heads > 0 && heads.is_multiple_of(own_heads)))
    };
    if !fits(keys, width) || !fits(values, value_width) {
        return Err(refusal());
    }
    let sizes = [batches, heads, query_count, value_width];
    let output =
        cx.allocate_strided(queries.dtype(), &sizes, &output_strides(entry, queries, &sizes)?)?;
    let log_sums = match entry {
        Entry::Cudnn => cx.allocate(DType::F32, &[batches, heads, query_count, 1]),
        Entry::Flash => cx.allocate(DType::F32, &sizes[..3]),
        Entry::Efficient { wants_log_sums } => {
            let len = if wants_log_sums { query_count.next_multiple_of(32) } else { 0 };
            cx.allocate(DType::F32, &[batches, heads, len])
        }
    }?;
    if output.numel() == 0 {
        return Ok([output, log_sums]);
    }
    let [keys, values] = match keys.sizes()[1] == values.sizes()[1] {
        true => [with_dense_lines(cx, keys)?, with_dense_lines(cx, values)?],
        false => [repeated(cx, keys, heads)?, repeated(cx, values, heads)?],
    };
    let by_query = Dims::from_iter(log_sums.strides()[..3].iter().copied().chain([1]));
    let by_query = log_sums.reinterpret([batches, heads, query_count, 1].into(), by_query, 0)?;
    let operands = Operands {
        queries: with_dense_lines(cx, queries)?,
        keys,
        values,
        output: output.clone(),
        mask: mask.map(|it| it.expand(&[batches, heads, query_count, key_count])).transpose()?,
        log_sums: (log_sums.numel() > 0).then_some(by_query),
    };
    let diagonal = match (is_causal, entry) {
        (false, _) => key_count as isize,
        (true, Entry::Flash) => key_count as isize - query_count as isize,
        (true, _) => 0,
    };
    let scale = scale.unwrap_or(1.0 / (width as f64).sqrt());
    let attention = Attention { diagonal, scale, ..operands.describe()? };
    if is_long(cx, &attention, query_count, key_count) || width.max(value_width) > MOST_WIDTH {
        for batch in 0..batches {
            let keys_in = |keys: Range<usize>| {
                let part = |it: &Tensor| it.select(0, batch)?.narrow(1, keys.start, keys.len());
                Ok([part(&operands.keys)?, part(&operands.values)?])
            };
            attend_in_tiles(cx, &operands.of_queries(0, batch..batch + 1)?, attention, keys_in)?;
        }
    } else {
        // SAFETY: it describes the operands.
        unsafe { attend(cx, attention) }?;
    }
    Ok([output, log_sums])
}

/// As torch's own, which follow the queries'. The last dimension is always dense.
fn output_strides(entry: Entry, queries: &Tensor, sizes: &[usize; 4]) -> Result<Dims, Error> {
    let mut order = [0, 2, 1, 3];
    if !matches!(entry, Entry::Efficient { .. }) {
        if queries.sizes() == sizes && queries.memory_order()[3] == 3 {
            return queries.dense_strides();
        }
        // By stride, where one of 0 counts as the longest.
        order = [0, 1, 2, 3];
        order[..3].sort_by_key(|&at| queries.strides()[at].wrapping_sub(1));
        order[..3].reverse();
    }
    strides_in_order(sizes, order.into_iter())
}

/// With each of its heads as often as it takes to have `heads`.
fn repeated(cx: Context, tensor: &Tensor, heads: usize) -> Result<Tensor, Error> {
    let (mut sizes, mut strides) = (Dims::from(tensor.sizes()), Dims::from(tensor.strides()));
    let wanted = [sizes[0], heads, sizes[2], sizes[3]];
    sizes.insert(2, heads / sizes[1]);
    strides.insert(2, 0);
    cx.reshape(&tensor.reinterpret(sizes, strides, 0)?, &wanted)
}
