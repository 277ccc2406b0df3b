//! The operators that a package of format 2 calls: packed linear layers and paged attention.

use std::borrow::Cow;

use aotload_kernels::{
    self as kernels, Heads, PackedMatrix, Packing, PagedAttention, PagedCache, Rows,
};
use aotload_tensor::{DType, Dims, Error, Tensor, row_major};
use bytemuck::{Pod, cast_slice_mut, pod_collect_to_vec, try_cast_slice};

use super::{Context, float_of, kernel_error, mismatch};
use crate::{Paging, WeightStore, work};

/// `input × weightsᵀ + bias`
pub fn linear(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    outputs: usize,
) -> Result<Tensor, Error> {
    work::note_product(input, weights, outputs);
    let input = Floats::of(cx, input, 2)?;
    let matrix = matrices(weights, None, [outputs, input.sizes[1]])?[0];
    let bias = bias.map(|bias| elements(cx, bias, DType::F32)).transpose()?;
    let rows = input.rows()?;
    new_result(cx, &[input.sizes[0], outputs], |output| {
        cx.run(|cpu| kernels::linear(cpu, rows, matrix, bias.as_deref(), output))
    })
}

/// Multiplies each row by the matrix of its own expert.
pub fn expert_linear(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    chosen: &Tensor,
    outputs: usize,
    store: Option<&mut dyn WeightStore>,
) -> Result<Tensor, Error> {
    let input = Floats::of(cx, input, 2)?;
    let count = weights.sizes().first().copied().unwrap_or(0);
    let experts = matrices(weights, Some(count), [outputs, input.sizes[1]])?;
    let (rows, chosen) = (input.rows()?, indices(chosen)?);
    let mut is_read = vec![false; count];
    let read = chosen
        .iter()
        .filter(|&&it| is_read.get_mut(it).is_some_and(|it| !std::mem::replace(it, true)));
    work::note(
        chosen.len() * input.sizes[1] * outputs,
        weights.bytes()?.len() / count * read.count(),
    );
    new_result(cx, &[input.sizes[0], outputs], |output| {
        let Some(store) = store else {
            return cx.run(|cpu| kernels::expert_linear(cpu, rows, &experts, &chosen, output));
        };
        let mut outcome = Ok(());
        cx.run(|cpu| {
            kernels::expert_linear_as_read(
                cpu,
                rows,
                &experts,
                &chosen,
                output,
                |wanted, multiply| {
                    outcome =
                        store.read(wanted, &mut |arrived| multiply(arrived).map_err(kernel_error));
                },
            )
        })?;
        outcome
    })
}

/// Rows of a packed table of `[count, width]`.
pub fn embedding(
    cx: Context,
    weights: &Tensor,
    wanted: &Tensor,
    shape: [usize; 2],
) -> Result<Tensor, Error> {
    let (table, wanted) = (matrices(weights, None, shape)?[0], indices(wanted)?);
    new_result(cx, &[wanted.len(), shape[1]], |output| {
        let mut rows = wanted.iter().zip(output.chunks_exact_mut(shape[1]));
        rows.try_for_each(|(&row, target)| table.read_row(row, target)).map_err(kernel_error)
    })
}

/// Stores the keys and the values in the cache, and attends within each token's sequence.
///
/// # Safety
/// No other thread may use the cache, and no slice of it may be alive.
pub unsafe fn attention(
    cx: Context,
    [queries, keys, values]: [&Tensor; 3],
    paging: &Paging,
) -> Result<Tensor, Error> {
    let &Paging { sinks, positions, sequences, page_table, cache, .. } = paging;
    let (table_width, token_elements) = paging.check([queries, keys, values])?;
    let float = float_of(cache.dtype()).ok_or_else(|| mismatch(&[cache]))?;
    let [queries, keys, values] = [queries, keys, values].map(|it| Floats::of(cx, it, 3));
    let (queries, keys, values) = (queries?, keys?, values?);
    let sinks = sinks.map(|sinks| elements(cx, sinks, DType::F32)).transpose()?;
    let attention = PagedAttention {
        queries: queries.heads()?,
        keys: keys.heads()?,
        values: values.heads()?,
        sinks: sinks.as_deref(),
        positions: &elements(cx, positions, DType::I32)?,
        sequences: &elements(cx, sequences, DType::I32)?,
        page_table: &elements(cx, page_table, DType::I32)?,
        table_width,
        scale: paging.scale as f32,
        window: Some(paging.window).filter(|&it| it > 0),
        soft_cap: Some(paging.soft_cap as f32).filter(|&it| it != 0.0),
    };
    // SAFETY: the caller's promise, and none of the slices above is a part of it.
    let bytes = unsafe { cache.bytes_in_place() }?;
    let cache = PagedCache { bytes, float, token_elements, offset: paging.offset };
    new_result(cx, &[queries.sizes[0], queries.sizes[1], values.sizes[2]], |output| {
        cx.run(|cpu| kernels::paged_attention(cpu, attention, cache, output))
    })
}

/// `fill` must write every element.
pub(super) fn new_result(
    cx: Context,
    sizes: &[usize],
    fill: impl FnOnce(&mut [f32]) -> Result<(), Error>,
) -> Result<Tensor, Error> {
    let mut result =
        Tensor::allocate_in(None, DType::F32, sizes.into(), row_major(sizes)?, cx.account)?;
    if result.numel() > 0 {
        fill(cast_slice_mut(result.bytes_mut()?))?;
    }
    Ok(result)
}

/// The one matrix in `weights`, or that of each of so many experts.
fn matrices(
    weights: &Tensor,
    experts: Option<usize>,
    shape: [usize; 2],
) -> Result<Vec<PackedMatrix<'_>>, Error> {
    let sizes = weights.sizes().get(usize::from(experts.is_some())..).unwrap_or_default();
    let packing = match (weights.dtype(), sizes) {
        (DType::F32, [_, _, 16, 1]) => Some(Packing::F32),
        (DType::F16, [_, _, 16, 1]) => Some(Packing::F16),
        (DType::Bf16, [_, _, 16, 2]) => Some(Packing::Bf16),
        (DType::U8, &[_, _, block]) => {
            Packing::QUANTIZED.into_iter().find(|it| it.block_bytes() == block)
        }
        _ => None,
    };
    let (bytes, dense) = (weights.bytes()?, row_major(weights.sizes())?);
    let is_whole = !bytes.is_empty() && weights.has_strides(&dense);
    let Some(packing) = packing.filter(|_| is_whole && sizes[0] == shape[0].div_ceil(16)) else {
        let (dtype, sizes) = (weights.dtype(), weights.sizes());
        return Err(Error::Invalid(format!("{dtype} {sizes:?} is no packed matrix of {shape:?}")));
    };
    let each = bytes.chunks_exact(bytes.len() / experts.unwrap_or(1));
    each.map(|bytes| PackedMatrix::new(bytes, packing, shape).map_err(kernel_error)).collect()
}

/// The bytes as they lie, or a copy if they are not aligned.
fn aligned<T: Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    try_cast_slice(bytes).map_or_else(|_| pod_collect_to_vec(bytes).into(), Cow::from)
}

/// In row-major order. A negative index becomes one that is out of range.
pub(super) fn elements<'a, T: Pod>(
    cx: Context,
    tensor: &'a Tensor,
    dtype: DType,
) -> Result<Cow<'a, [T]>, Error> {
    if tensor.dtype() == dtype && tensor.has_strides(&row_major(tensor.sizes())?) {
        return Ok(aligned(tensor.bytes()?));
    }
    Ok(pod_collect_to_vec(&tensor.to_dtype(dtype, cx.account)?.to_bytes()?).into())
}

fn indices(tensor: &Tensor) -> Result<Vec<usize>, Error> {
    if !matches!((tensor.dtype(), tensor.sizes()), (DType::I32 | DType::I64, [_])) {
        return Err(Error::Invalid(format!(
            "{} {:?} is no list of indices",
            tensor.dtype(),
            tensor.sizes()
        )));
    }
    let index = |it: i64| it.try_into().map_err(|_| Error::Invalid(format!("an index is {it}")));
    tensor.numbers()?.map(|number| index(number.int())).collect()
}

/// Floats whose last dimension is dense.
pub(super) struct Floats<'a> {
    values: Cow<'a, [f32]>,
    sizes: &'a [usize],
    strides: Dims,
}

impl<'a> Floats<'a> {
    pub(super) fn of(cx: Context, tensor: &'a Tensor, rank: usize) -> Result<Self, Error> {
        let (dtype, sizes) = (tensor.dtype(), tensor.sizes());
        if dtype != DType::F32 || sizes.len() != rank {
            return Err(Error::Invalid(format!("{dtype} {sizes:?} is not float32 of rank {rank}")));
        }
        Ok(match tensor.strides()[rank - 1] {
            1 => Self { values: aligned(tensor.bytes()?), sizes, strides: tensor.strides().into() },
            _ => Self { values: elements(cx, tensor, dtype)?, sizes, strides: row_major(sizes)? },
        })
    }

    pub(super) fn rows(&self) -> Result<Rows<'_>, Error> {
        Rows::new(&self.values, [self.sizes[0], self.sizes[1]], self.strides[0])
            .map_err(kernel_error)
    }

    pub(super) fn heads(&self) -> Result<Heads<'_>, Error> {
        let (shape, pitches) =
            ([0, 1, 2].map(|at| self.sizes[at]), [self.strides[0], self.strides[1]]);
        Heads::new(&self.values, shape, pitches).map_err(kernel_error)
    }
}
