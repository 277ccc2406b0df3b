//! Matrix products of device tensors with any strides, in terms that cuBLAS takes.

use super::cublas::{Gemm, Matrix};
use super::{Context, Gpu, copy};
use crate::tensor::{Dims, row_major};
use crate::{Error, Tensor};

/// `output = alpha * left × right + beta * addend`, for matrices or batches of them.
pub(crate) fn product(
    gpu: &Gpu,
    output: &Tensor,
    left: &Tensor,
    right: &Tensor,
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    let [output, left, right] = &[batch(output)?, batch(left)?, batch(right)?];
    let ([count, rows, cols], inner) = (shape(output), shape(left)[2]);
    if (shape(left), shape(right)) != ([count, rows, inner], [count, inner, cols]) {
        let shapes = [output, left, right].map(shape);
        return Err(Error::Invalid(format!("the shapes {shapes:?} do not fit together")));
    }
    // As in torch, a term that counts for nothing is not read, so its NaNs do not spread.
    let addend = addend.filter(|(beta, _)| *beta != 0.0);
    let term = addend.map(|(_, term)| broadcast(term, output)).transpose()?;
    if [left, right].into_iter().chain(&term).any(|input| input.dtype() != output.dtype()) {
        return Err(Error::Unsupported("multiplying tensors of different types".into()));
    }
    if output.numel() == 0 {
        return Ok(());
    }
    if inner == 0 {
        let (left, right) =
            (zero(gpu, output, [count, rows, 1])?, zero(gpu, output, [count, 1, cols])?);
        return product(gpu, output, &left, &right, alpha, addend);
    }

    let mut in_place = column_major(&transposed(output)?).is_some();
    for input in [left, right].into_iter().chain(&term) {
        in_place &= !output.overlaps(input)?;
    }
    let result = if in_place { output.clone() } else { packed_like(gpu, output, shape(output))? };
    if let Some(term) = &term {
        copy::copy(gpu.context(), &result, term)?;
    }
    // cuBLAS is column-major, so it computes the transpose: rightᵀ × leftᵀ.
    let [(first, _first), (second, _second), (sum, _)] =
        [operand(right)?, operand(left)?, operand(&result)?];
    let beta = addend.map_or(0.0, |(beta, _)| beta);
    let gemm = Gemm { count, m: cols, n: rows, k: inner, alpha, beta, first, second, sum };
    let cublas =
        gpu.cublas.as_ref().ok_or_else(|| Error::Invalid("cuBLAS is not started".into()))?;
    // SAFETY: each matrix is a checked view of a live tensor, and the sum overlaps no other.
    unsafe { cublas.multiply(output.dtype(), &gemm) }?;
    if in_place { Ok(()) } else { copy::copy(gpu.context(), output, &result) }
}

/// A matrix becomes a batch of one.
fn batch(tensor: &Tensor) -> Result<Tensor, Error> {
    let with = |first, rest: &[usize]| [first].iter().chain(rest).copied().collect();
    match tensor.sizes().len() {
        2 => tensor.reinterpret(with(1, tensor.sizes()), with(0, tensor.strides()), 0),
        3 => Ok(tensor.clone()),
        rank => Err(Error::Unsupported(format!("multiplying tensors of {rank} dimensions"))),
    }
}

fn three(dims: &[usize]) -> [usize; 3] {
    [dims[0], dims[1], dims[2]]
}

fn shape(batch: &Tensor) -> [usize; 3] {
    three(batch.sizes())
}

fn transposed(batch: &Tensor) -> Result<Tensor, Error> {
    let swap = |dims: &[usize]| Dims::from_slice(&[dims[0], dims[2], dims[1]]);
    batch.reinterpret(swap(batch.sizes()), swap(batch.strides()), 0)
}

/// `term` with the shape of `output`, repeated by strides of 0.
fn broadcast(term: &Tensor, output: &Tensor) -> Result<Tensor, Error> {
    let misfit = || Error::Invalid(format!("a term of shape {:?} does not fit", term.sizes()));
    let added = 3usize.checked_sub(term.sizes().len()).ok_or_else(misfit)?;
    let mut strides = Dims::from_elem(0, 3);
    for (dimension, (&size, &stride)) in (added..).zip(term.sizes().iter().zip(term.strides())) {
        match size {
            1 => {}
            _ if size == output.sizes()[dimension] => strides[dimension] = stride,
            _ => return Err(misfit()),
        }
    }
    term.reinterpret(output.sizes().into(), strides, 0)
}

fn packed_like(gpu: &Gpu, like: &Tensor, shape: [usize; 3]) -> Result<Tensor, Error> {
    Tensor::allocate_in(Some(&gpu.pool), like.dtype(), shape[..].into(), row_major(&shape)?)
}

fn zero(gpu: &Gpu, like: &Tensor, shape: [usize; 3]) -> Result<Tensor, Error> {
    let tensor = packed_like(gpu, like, shape)?;
    let (Context { driver, stream, .. }, len) = (gpu.context(), tensor.storage().len());
    // SAFETY: the tensor is new and has that length, and its context is current during a run.
    unsafe { driver.cuMemsetD8Async(tensor.device_address()?, 0, len, *stream) }?;
    Ok(tensor)
}

/// The leading dimension, if each column is contiguous and no two overlap.
fn column_major(batch: &Tensor) -> Option<usize> {
    let ([_, rows, cols], [_, row_step, col_step]) = (shape(batch), three(batch.strides()));
    let leading = if cols == 1 { rows } else { col_step };
    ((rows == 1 || row_step == 1) && leading >= rows).then_some(leading)
}

/// The transpose of `batch` as cuBLAS sees it, and the tensor that holds it: a packed copy if
/// neither the rows nor the columns are contiguous.
fn operand(batch: &Tensor) -> Result<(Matrix, Tensor), Error> {
    let (leading, transpose) = match (column_major(&transposed(batch)?), column_major(batch)) {
        (Some(leading), _) => (leading, false),
        (None, Some(leading)) => (leading, true),
        (None, None) => return operand(&batch.copy_as(row_major(batch.sizes())?)?),
    };
    let (address, batch_stride) = (batch.device_address()?, batch.strides()[0]);
    Ok((Matrix { address, leading, transpose, batch_stride }, batch.clone()))
}
