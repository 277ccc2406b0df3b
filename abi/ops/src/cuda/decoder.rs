//! The operators that a package of format 2 calls on a GPU. Its kernels check each index.

use aotload_cuda::kernels::attention::{
    self as kernels, Attention, KvWrite, MOST_POSITIONS, MOST_WIDTH, NO_WINDOW, PAGE_TOKENS,
    WRITE_KV_CACHE,
};
use aotload_cuda::kernels::quantized::{Layout, Matrix, OUTPUTS, PIECE};
use aotload_kernels::Packing;
use aotload_tensor::{DType, Error, Tensor, row_major};

use super::attention::{Operands, attend, heads_of, with_dense_lines};
use super::quantized::Quantized;
use super::{Context, address_of};
use crate::Paging;
use crate::shapes::mismatch;

/// The inputs that share a scale.
const GROUP: usize = 32;

// `Paging::check` holds the cache to the CPU kernels' page.
const _: () = assert!(PAGE_TOKENS == aotload_kernels::PAGE_TOKENS);

/// `input × weightsᵀ` in f32. With `experts`, each row meets the matrix that it has chosen.
pub fn linear(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    experts: Option<&Tensor>,
    outputs: usize,
) -> Result<Tensor, Error> {
    let &[rows, inputs] = input.sizes() else { return Err(mismatch(&[input, weights])) };
    let output = cx.allocate(DType::F32, &[rows, outputs])?;
    let matrix = panels(weights, usize::from(experts.is_some()), [outputs, inputs])?;
    match experts {
        Some(choices) => {
            let choices = cx.dense(choices, DType::I64, &[rows])?;
            matrix.multiply_by_expert(cx, input, (&choices, weights), &output)
        }
        None => matrix.multiply(cx, input, &output),
    }?;
    Ok(output)
}

/// Rows of a packed table of `[count, width]`.
pub fn embedding(
    cx: Context,
    weights: &Tensor,
    wanted: &Tensor,
    shape: [usize; 2],
) -> Result<Tensor, Error> {
    let wanted = cx.dense(wanted, DType::I64, &[wanted.numel()])?;
    let rows = panels(weights, 0, shape)?.look_up(cx, &wanted)?;
    cx.reshape(&rows, rows.sizes())
}

/// The first matrix in `weights`, which has `outer` dimensions before those of a matrix.
fn panels(weights: &Tensor, outer: usize, shape: [usize; 2]) -> Result<Quantized, Error> {
    let ([outputs, inputs], dtype, sizes) = (shape, weights.dtype(), weights.sizes());
    let (groups, is_dense) = (inputs.div_ceil(GROUP), weights.has_strides(&row_major(sizes)?));
    let fits = |packing: Packing| {
        let expected = [outputs.div_ceil(OUTPUTS), groups, packing.block_bytes()];
        dtype == DType::U8
            && sizes.get(outer..) == Some(&expected)
            && is_dense
            && weights.is_aligned()
    };
    let layouts = [(Packing::Int8, Layout::Int8Panels), (Packing::Int4, Layout::Int4Panels)];
    let Some((packing, layout)) = layouts.into_iter().find(|it| fits(it.0)) else {
        return Err(Error::Invalid(format!(
            "{dtype} {sizes:?} is no quantized matrix of {shape:?}"
        )));
    };
    let matrix = Matrix {
        layout,
        weights: weights.device_address()?,
        outputs,
        pieces: groups * GROUP / PIECE,
        stride_bytes: groups * packing.block_bytes(),
        ..Matrix::default()
    };
    // SAFETY: the shape has been checked, and the caller's tensor outlives the operator.
    unsafe { Quantized::new(matrix, inputs) }
}

/// Stores the keys and the values in the cache, and attends within each token's sequence.
///
/// A layer has a stretch of every page. There each head has its keys and then its values, both
/// token after token.
///
/// # Safety
/// No other stream may use the cache.
pub unsafe fn attention(
    cx: Context,
    new @ [queries, keys, values]: [&Tensor; 3],
    paging: &Paging,
) -> Result<Tensor, Error> {
    let (table_width, token_elements) = paging.check(new)?;
    let &Paging { cache, page_table, offset, scale, window, soft_cap, .. } = paging;
    let refusal = || mismatch(&[queries, keys, values, cache]);
    let (&[tokens, heads, key_width], &[_, kv_heads @ (1..), value_width]) =
        (queries.sizes(), values.sizes())
    else {
        return Err(refusal());
    };
    let head_elements = key_width + value_width;
    if keys.sizes() != [tokens, kv_heads, key_width]
        || values.sizes()[0] != tokens
        || !heads.is_multiple_of(kv_heads)
        || offset.saturating_add(kv_heads * head_elements) > token_elements
        || table_width > MOST_POSITIONS / PAGE_TOKENS
    {
        return Err(refusal());
    } else if key_width.max(value_width) > MOST_WIDTH {
        return Err(Error::Unsupported(format!("a head wider than {MOST_WIDTH} on a GPU")));
    }
    let output = cx.allocate(DType::F32, &[tokens, heads, value_width])?;
    if output.numel() == 0 {
        return Ok(output);
    }
    // Each token is a batch with one query.
    let as_batches = |tensor: &Tensor| {
        let tensor = with_dense_lines(cx, tensor)?;
        let (sizes, strides) = (tensor.sizes(), tensor.strides());
        tensor.reinterpret(
            [sizes[0], sizes[1], 1, sizes[2]].into(),
            [strides[0], strides[1], 0, 1].into(),
            0,
        )
    };
    let (page_count, page_elements) = (cache.sizes()[0], PAGE_TOKENS * token_elements);
    let in_cache = |start: usize, width| {
        let strides = [page_elements, PAGE_TOKENS * head_elements, width, 1];
        let skip = (PAGE_TOKENS * start) as isize;
        cache.reinterpret([page_count, kv_heads, PAGE_TOKENS, width].into(), strides.into(), skip)
    };
    let operands = Operands {
        queries: as_batches(queries)?,
        keys: in_cache(offset, key_width)?,
        values: in_cache(offset + key_width, value_width)?,
        output: as_batches(&output)?,
        mask: None,
        log_sums: None,
    };
    let positions = cx.dense(paging.positions, DType::I32, &[tokens])?;
    let sequences = cx.dense(paging.sequences, DType::I32, &[tokens])?;
    let page_table = cx.dense(page_table, DType::I32, page_table.sizes())?;
    let sinks = paging.sinks.map(|it| cx.dense(it, DType::F32, &[heads])).transpose()?;
    let attention = Attention {
        paging: kernels::Paging {
            positions: positions.device_address()?,
            sequences: sequences.device_address()?,
            page_table: page_table.device_address()?,
            table_rows: page_table.sizes()[0],
            table_width,
            page_count,
        },
        sinks: address_of(sinks.as_ref())?,
        key_count: table_width * PAGE_TOKENS,
        window: if window == 0 { NO_WINDOW } else { window.min(NO_WINDOW) },
        scale,
        soft_cap,
        ..operands.describe()?
    };
    let (keys, values) = (as_batches(keys)?, as_batches(values)?);
    let remember = KvWrite { attention, keys: heads_of(&keys)?, values: heads_of(&values)? };
    // SAFETY: every view lies in its storage, the kernels check each index, and the caller vouches
    // for the cache.
    unsafe {
        cx.launch(
            &WRITE_KV_CACHE,
            WRITE_KV_CACHE.grid_for(tokens * kv_heads * head_elements),
            &remember,
        )?;
        attend(cx, attention)?;
    }
    Ok(output)
}
