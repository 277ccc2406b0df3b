//! Attention for many queries, on cuBLAS's tensor cores, with an online softmax over tiles of keys.

use std::ops::Range;

use aotload_cuda::kernels::attention::{Attention, MERGE_SPLITS, PART_TAIL, SOFTMAX, Softmax};
use aotload_tensor::{DType, Error, Tensor};

use super::attention_kernel::Operands;
use super::{Context, matmul};

/// Tensor cores are worth their launches from so many rows that share their keys.
const LEAST_ROWS: usize = 32;
/// Of a causal tile, half is hidden.
const MOST_QUERIES: usize = 512;

/// Whether tiles are faster than our kernel, for one batch of this size.
pub(super) fn is_long(cx: Context, attention: &Attention, queries: usize, keys: usize) -> bool {
    let rows = queries * attention.group;
    rows >= LEAST_ROWS && (rows * attention.kv_heads).saturating_mul(keys * 32) >= cx.tile_bytes
}

/// For one batch. `keys_in` gives some of its keys and their values, as `[head, key, width]`.
pub(super) fn attend_in_tiles(
    cx: Context,
    operands: &Operands,
    whole: Attention,
    keys_in: impl Fn(Range<usize>) -> Result<[Tensor; 2], Error>,
) -> Result<(), Error> {
    let Attention { kv_heads, group, key_count, key_width, value_width, window, .. } = whole;
    let (count, size) = (operands.queries.sizes()[2], operands.keys.dtype().size());
    // A query has a dot in f32 and a weight for each of its keys.
    let score_bytes = kv_heads * group * (4 + size);
    let most_queries = (cx.tile_bytes / score_bytes).isqrt().clamp(1, MOST_QUERIES);
    let tile_queries = count.div_ceil(count.div_ceil(most_queries));
    let key_bytes = tile_queries * score_bytes + kv_heads * (key_width + value_width) * size;
    let tile_keys = (cx.tile_bytes / key_bytes / 8).max(1) * 8;
    for first in (0..count).step_by(tile_queries) {
        let queries = first..count.min(first + tile_queries);
        let start = (first + 1).saturating_add_signed(whole.diagonal).saturating_sub(window);
        let end = queries.end.saturating_add_signed(whole.diagonal).min(key_count);
        // Even queries that see no key need one tile, for their zeros.
        let starts = (start..end.max(start + 1)).step_by(tile_keys);
        let tiles = starts.map(|at| Ok((at, keys_in(at..end.min(at + tile_keys))?)));
        let diagonal = whole.diagonal + first as isize;
        attend(cx, &operands.of_queries(2, queries)?, Attention { diagonal, ..whole }, tiles)?;
    }
    Ok(())
}

/// The heads that share their keys are rows of one matrix. A tile comes with its first key.
fn attend(
    cx: Context,
    operands: &Operands,
    whole: Attention,
    tiles: impl Iterator<Item = Result<(usize, [Tensor; 2]), Error>>,
) -> Result<(), Error> {
    let (Attention { kv_heads, group, key_width, value_width, .. }, mut queries) =
        (whole, operands.queries.clone());
    let (rows, dtype) = (group * queries.sizes()[2], operands.keys.dtype());
    if queries.dtype() != dtype {
        queries = cx.allocate(dtype, queries.sizes())?;
        // SAFETY: it is new.
        unsafe { queries.assign(&operands.queries, cx.account) }?;
    }
    let queries = cx.reshape(&queries, &[kv_heads, rows, key_width])?;
    let parts = cx.allocate(DType::F32, &[kv_heads, rows, value_width + PART_TAIL])?;
    let sums = parts.narrow(2, 0, value_width)?;
    let attention =
        Attention { splits: 1, parts: parts.device_address()?, ..operands.within(whole)? };
    for (number, tile) in tiles.enumerate() {
        let (first_key, [keys, values]) = tile?;
        // Tensor cores want each row aligned.
        let (count, pitch) = (keys.sizes()[1], keys.sizes()[1].next_multiple_of(8));
        let by_key = |dtype| cx.allocate(dtype, &[kv_heads, rows, pitch])?.narrow(2, 0, count);
        let (dots, weights) = (by_key(DType::F32)?, by_key(dtype)?);
        let softmax = Softmax {
            attention,
            dots: dots.device_address()?,
            weights: weights.device_address()?,
            pitch,
            first_key,
            keys: count,
            is_first: (number == 0).into(),
        };
        // SAFETY: all that is written is new, and the softmax's argument describes it.
        unsafe {
            matmul(cx, &dots, [&queries, &keys.permute([0, 2, 1])], 1.0, None)?;
            cx.launch(&SOFTMAX, SOFTMAX.grid_for(kv_heads * rows * 32), &softmax)?;
            matmul(cx, &sums, [&weights, &values], 1.0, (number > 0).then_some((1.0, &sums)))?;
        }
    }
    // SAFETY: it describes the parts and the operands.
    unsafe { cx.launch(&MERGE_SPLITS, MERGE_SPLITS.grid_for(sums.numel()), &attention) }
}
