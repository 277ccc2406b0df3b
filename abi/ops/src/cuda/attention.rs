//! Fused attention, for each of torch's three entries.

use aotload_cuda::kernels::attention::{
    ATTENTION, Attention, Heads, MERGE_SPLITS, MOST_POSITIONS, MOST_WIDTH, NO_WINDOW, ROWS,
    SOFTMAX, Softmax, TILE_KEYS,
};
use aotload_tensor::{DType, Dims, Error, Tensor, row_major, strides_in_order};

use super::{Context, float_of, has_aligned_lines, matmul};
use crate::shapes::mismatch;

/// With fewer blocks than this, a large card would be partly idle.
const ENOUGH_BLOCKS: usize = 512;
const MOST_SPLITS: usize = 64;
/// cuBLAS's tensor cores are worth five launches from so many rows that share their keys.
const TILED_ROWS: usize = 32;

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

/// Each is `[batch, head, position, width]`. The mask's width is the keys.
pub(super) struct Operands {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub output: Tensor,
    pub mask: Option<Tensor>,
    pub log_sums: Option<Tensor>,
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
    // A query has a dot in f32 and a weight for each of its keys.
    let tile_queries = cx.tile_bytes / (heads * key_count.max(1) * (4 + queries.dtype().size()));
    let is_long = query_count.min(tile_queries) * attention.group >= TILED_ROWS
        && heads * query_count * key_count * 32 >= cx.tile_bytes;
    if is_long || width.max(value_width) > MOST_WIDTH {
        operands.attend_in_tiles(cx, &attention, tile_queries.max(1))?;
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

pub(super) fn with_dense_lines(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    match tensor.strides().last() {
        Some(1) => Ok(tensor.clone()),
        _ => tensor.with_strides(&row_major(tensor.sizes())?, cx.account),
    }
}

/// With each of its heads as often as it takes to have `heads`.
fn repeated(cx: Context, tensor: &Tensor, heads: usize) -> Result<Tensor, Error> {
    let (mut sizes, mut strides) = (Dims::from(tensor.sizes()), Dims::from(tensor.strides()));
    let wanted = [sizes[0], heads, sizes[2], sizes[3]];
    sizes.insert(2, heads / sizes[1]);
    strides.insert(2, 0);
    cx.reshape(&tensor.reinterpret(sizes, strides, 0)?, &wanted)
}

pub(super) fn heads_of(tensor: &Tensor) -> Result<Heads, Error> {
    let (start, float) = (tensor.device_address()?, float_of(tensor)?);
    let [batch, head, position] = [0, 1, 2].map(|at| tensor.strides()[at]);
    Ok(Heads { start, float, batch, head, position })
}

/// Queues our kernel. A few queries with many keys are split over blocks, and merged afterwards.
///
/// # Safety
/// `attention` must describe live tensors that are at most [`MOST_WIDTH`] wide.
pub(super) unsafe fn attend(cx: Context, mut attention: Attention) -> Result<(), Error> {
    let Attention { batches, kv_heads, group, query_count, key_count, window, value_width, .. } =
        attention;
    let blocks = batches * kv_heads * (query_count * group).div_ceil(ROWS);
    let tiles = key_count.min(window).div_ceil(TILE_KEYS);
    let splits = tiles.min(ENOUGH_BLOCKS.div_ceil(blocks)).clamp(1, MOST_SPLITS);
    let rows = batches * kv_heads * group * query_count;
    let parts = (splits > 1).then(|| cx.allocate(DType::F32, &[rows, splits, value_width + 2]));
    let parts = parts.transpose()?;
    (attention.splits, attention.parts) = (splits, super::address_of(parts.as_ref())?);
    let merged = if splits > 1 { rows * value_width } else { 0 };
    // SAFETY: the caller's promise, and the parts have room for each split of each row.
    unsafe {
        cx.launch(&ATTENTION, [blocks, splits], &attention)?;
        cx.launch(&MERGE_SPLITS, MERGE_SPLITS.grid_for(merged), &attention)
    }
}

impl Operands {
    /// For plain attention with a scale of 0, whose shapes have been checked.
    pub(super) fn describe(&self) -> Result<Attention, Error> {
        let Self { queries, keys, values, output, mask, log_sums } = self;
        let [batches, heads, query_count, key_width] = [0, 1, 2, 3].map(|at| queries.sizes()[at]);
        let [kv_heads, key_count, value_width] = [1, 2, 3].map(|at| values.sizes()[at]);
        if key_count.max(query_count.saturating_mul(heads)) > MOST_POSITIONS {
            return Err(Error::Unsupported("attention over more than 2^29 positions".into()));
        }
        let optional = |it: &Option<Tensor>| it.as_ref().map_or(Ok(Heads::default()), heads_of);
        Ok(Attention {
            queries: heads_of(queries)?,
            keys: heads_of(keys)?,
            values: heads_of(values)?,
            output: heads_of(output)?,
            mask: optional(mask)?,
            log_sums: optional(log_sums)?,
            mask_key_stride: mask.as_ref().map_or(0, |mask| mask.strides()[3]),
            batches,
            kv_heads,
            group: heads / kv_heads,
            query_count,
            key_count,
            key_width,
            value_width,
            window: NO_WINDOW,
            is_aligned: (has_aligned_lines(keys) && has_aligned_lines(values)).into(),
            ..Attention::default()
        })
    }

    /// Through cuBLAS, for `tile_queries` of one batch at a time.
    fn attend_in_tiles(
        &self,
        cx: Context,
        whole: &Attention,
        tile_queries: usize,
    ) -> Result<(), Error> {
        let &Attention { batches, query_count, key_count, scale, .. } = whole;
        for batch in 0..batches {
            for first in (0..query_count).step_by(tile_queries) {
                let (count, diagonal) =
                    (tile_queries.min(query_count - first), whole.diagonal + first as isize);
                let seen = count.saturating_add_signed(diagonal).min(key_count);
                let of_queries = |it: &Tensor| it.narrow(0, batch, 1)?.narrow(2, first, count);
                let of_keys = |it: &Tensor| it.narrow(0, batch, 1)?.narrow(2, 0, seen);
                let tile = Self {
                    queries: of_queries(&self.queries)?,
                    keys: of_keys(&self.keys)?,
                    values: of_keys(&self.values)?,
                    output: of_queries(&self.output)?,
                    mask: self.mask.as_ref().map(of_queries).transpose()?,
                    log_sums: self.log_sums.as_ref().map(of_queries).transpose()?,
                };
                tile.attend_by_matmuls(cx, Attention { diagonal, scale, ..tile.describe()? })?;
            }
        }
        Ok(())
    }

    /// For one batch. The heads that share their keys are rows of one matrix.
    fn attend_by_matmuls(&self, cx: Context, attention: Attention) -> Result<(), Error> {
        let Attention { kv_heads, group, query_count, key_count, key_width, value_width, .. } =
            attention;
        // Tensor cores want each row aligned.
        let (rows, pitch) = (group * query_count, key_count.next_multiple_of(8));
        let by_key = |dtype| cx.allocate(dtype, &[kv_heads, rows, pitch])?.narrow(2, 0, key_count);
        let (dots, weights) = (by_key(DType::F32)?, by_key(self.values.dtype())?);
        let queries = cx.reshape(&self.queries, &[kv_heads, rows, key_width])?;
        let mixed = cx.allocate(self.output.dtype(), &[kv_heads, rows, value_width])?;
        let (dots_start, weights_start) = (dots.device_address()?, weights.device_address()?);
        let softmax = Softmax { attention, dots: dots_start, weights: weights_start, pitch };
        // SAFETY: all that is written is new, and the softmax's argument describes it.
        unsafe {
            matmul(cx, &dots, [&queries, &self.keys.select(0, 0)?.permute([0, 2, 1])], 1.0, None)?;
            cx.launch(&SOFTMAX, SOFTMAX.grid_for(kv_heads * rows * 32), &softmax)?;
            matmul(cx, &mixed, [&weights, &self.values.select(0, 0)?], 1.0, None)?;
            self.output.copy_from(&cx.reshape(&mixed, self.output.sizes())?, cx.account)
        }
    }
}
