//! New tensors with the values of others, which Inductor leaves to us for complex numbers.

use aotload_tensor::{DType, Dims, Error, Number, Tensor, row_major, wrap};

use super::{Context, image_strides};
use crate::views;

#[derive(Clone, Copy)]
pub enum MemoryFormat {
    Preserve,
    RowMajor,
    ChannelsLast,
}

pub fn full(cx: Context, dtype: DType, sizes: &[usize], value: Number) -> Result<Tensor, Error> {
    let tensor = Tensor::zeros(dtype, sizes, cx.account)?;
    // SAFETY: it is new.
    unsafe { tensor.fill(value, cx.account) }.map(|()| tensor)
}

pub fn converted(
    cx: Context,
    tensor: &Tensor,
    dtype: DType,
    format: MemoryFormat,
) -> Result<Tensor, Error> {
    let strides = match format {
        MemoryFormat::Preserve => tensor.dense_strides(),
        MemoryFormat::RowMajor => row_major(tensor.sizes()),
        MemoryFormat::ChannelsLast => image_strides(tensor.sizes(), tensor.sizes().len() > 2),
    }?;
    tensor.to_dtype(dtype, cx.account)?.copy_as(strides, cx.account)
}

/// A copy in which the view that `part` takes has the values of `source`.
pub fn with_part(
    cx: Context,
    tensor: &Tensor,
    source: &Tensor,
    part: impl FnOnce(&Tensor) -> Result<Tensor, Error>,
) -> Result<Tensor, Error> {
    let repeats =
        tensor.sizes().iter().zip(tensor.strides()).any(|(&len, &step)| len > 1 && step == 0);
    let copy =
        if repeats { tensor.copy_dense(cx.account) } else { tensor.copy_with_strides(cx.account) }?;
    // SAFETY: the copy is new.
    unsafe { part(&copy)?.assign(source, cx.account) }.map(|()| copy)
}

/// `widths` has a pair for each of the last dimensions, from the back. A negative one cuts.
pub fn padded(
    cx: Context,
    tensor: &Tensor,
    widths: &[i64],
    value: Number,
) -> Result<Tensor, Error> {
    let pairs = (0..tensor.sizes().len()).rev().zip(widths.as_chunks::<2>().0);
    let (mut kept, mut sizes) = (tensor.clone(), Dims::from(tensor.sizes()));
    for (at, pair) in pairs.clone() {
        let [front, back] = pair.map(|it| it.min(0).unsigned_abs() as usize);
        kept = kept.narrow(at, front, sizes[at].wrapping_sub(front.saturating_add(back)))?;
        sizes[at] =
            pair.iter().fold(kept.sizes()[at], |all, &it| all.saturating_add(it.max(0) as usize));
    }
    let output = full(cx, tensor.dtype(), &sizes, value)?;
    let middle = pairs.into_iter().try_fold(output.clone(), |part, (at, pair)| {
        part.narrow(at, pair[0].max(0) as usize, kept.sizes()[at])
    })?;
    // SAFETY: the output is new.
    unsafe { middle.copy_from(&kept, cx.account) }.map(|()| output)
}

/// torch's is a view that is marked as conjugate, so this has the same strides.
pub fn conjugate(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    let conjugate = |it| if let Number::Complex(it) = it { Number::Complex(it.conj()) } else { it };
    Tensor::allocate(tensor.dtype(), tensor.sizes().into(), tensor.strides().into(), cx.account)?
        .filled(tensor.numbers()?.map(conjugate))
}

pub fn flip(cx: Context, tensor: &Tensor, dimensions: &[i64]) -> Result<Tensor, Error> {
    let mut flipped = tensor.copy_dense(cx.account)?;
    for &dimension in dimensions.iter().filter(|_| !tensor.sizes().is_empty()) {
        let (along, source) = (wrap(dimension, tensor.sizes().len(), "dimension")?, flipped);
        flipped = source.copy_dense(cx.account)?;
        for (from, to) in (0..tensor.sizes()[along]).rev().enumerate() {
            // SAFETY: the target is new.
            unsafe {
                flipped.select(along, to)?.copy_from(&source.select(along, from)?, cx.account)
            }?;
        }
    }
    Ok(flipped)
}

/// A view where the strides allow one. One size may be -1.
pub fn reshape(cx: Context, tensor: &Tensor, sizes: &[i64]) -> Result<Tensor, Error> {
    let known = sizes
        .iter()
        .filter(|&&it| it >= 0)
        .fold(1usize, |all, &it| all.saturating_mul(it as usize));
    let sizes = Dims::from_iter(
        sizes.iter().map(|&it| it.try_into().unwrap_or(tensor.numel() / known.max(1))),
    );
    if sizes.iter().fold(1usize, |all, &it| all.saturating_mul(it)) != tensor.numel() {
        return Err(Error::Invalid(format!(
            "{:?} cannot take the shape {sizes:?}",
            tensor.sizes()
        )));
    }
    match views::strides_as(tensor, &sizes) {
        Some(strides) => tensor.reinterpret(sizes, strides, 0),
        None => super::reshape(cx, tensor, &sizes),
    }
}
