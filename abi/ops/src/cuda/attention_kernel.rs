//! The operands of any attention, and the launch of our kernel for them.

use std::ops::Range;

use aotload_cuda::kernels::attention::{
    ATTENTION, Attention, Heads, MERGE_SPLITS, MOST_POSITIONS, NO_WINDOW, PART_TAIL, ROWS,
    TILE_KEYS,
};
use aotload_tensor::{DType, Error, Tensor, row_major};

use super::{Context, float_of, has_aligned_lines};

/// With fewer blocks than this, a large card would be partly idle.
const ENOUGH_BLOCKS: usize = 512;
const MOST_SPLITS: usize = 64;

/// Each is `[batch, head, position, width]`. The mask's width is the keys.
pub(super) struct Operands {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub output: Tensor,
    pub mask: Option<Tensor>,
    pub log_sums: Option<Tensor>,
}

pub(super) fn with_dense_lines(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    match tensor.strides().last() {
        Some(1) => Ok(tensor.clone()),
        _ => tensor.with_strides(&row_major(tensor.sizes())?, cx.account),
    }
}

pub(super) fn heads_of(tensor: &Tensor) -> Result<Heads, Error> {
    let (start, float) = (tensor.device_address()?, float_of(tensor)?);
    let [batch, head, position] = [0, 1, 2].map(|at| tensor.strides()[at]);
    Ok(Heads { start, float, batch, head, position })
}

/// Queues our kernel. A few queries with many keys are split over blocks, and merged afterwards.
///
/// # Safety
/// `attention` must describe live tensors that are at most `MOST_WIDTH` wide.
pub(super) unsafe fn attend(cx: Context, mut attention: Attention) -> Result<(), Error> {
    let Attention { batches, kv_heads, group, query_count, key_count, window, value_width, .. } =
        attention;
    let blocks = batches * kv_heads * (query_count * group).div_ceil(ROWS);
    let tiles = key_count.min(window).div_ceil(TILE_KEYS);
    let splits = tiles.min(ENOUGH_BLOCKS.div_ceil(blocks)).clamp(1, MOST_SPLITS);
    let rows = batches * kv_heads * group * query_count;
    let parts =
        (splits > 1).then(|| cx.allocate(DType::F32, &[rows, splits, value_width + PART_TAIL]));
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

    /// With only some of the batches, which are axis 0, or of the queries, which are axis 2.
    pub(super) fn of_queries(&self, axis: usize, range: Range<usize>) -> Result<Self, Error> {
        let part = |it: &Tensor| it.narrow(axis, range.start, range.len());
        Ok(Self {
            queries: part(&self.queries)?,
            keys: self.keys.clone(),
            values: self.values.clone(),
            output: part(&self.output)?,
            mask: self.mask.as_ref().map(part).transpose()?,
            log_sums: self.log_sums.as_ref().map(part).transpose()?,
        })
    }

    /// `whole` for these queries, which are some of its own.
    pub(super) fn within(&self, whole: Attention) -> Result<Attention, Error> {
        let Attention { queries, output, mask, log_sums, batches, query_count, .. } =
            self.describe()?;
        Ok(Attention { queries, output, mask, log_sums, batches, query_count, ..whole })
    }
}
