//! Matmuls of device tensors with any strides, in terms that cuBLAS takes.

use std::ffi::c_int;

use aotload_cuda::{Gemm, Matrix, Precision};
use aotload_tensor::{Account, DType, Error, Number, Tensor, row_major};

use super::Context;
use crate::shapes::mismatch;
use crate::work;

/// `output = alpha * left × right + beta * addend`, for matrices or batches of them. The output may
/// be `float32` where the operands have 16 bits. It writes over an input only in its last step.
///
/// # Safety
/// No other stream may use the elements of `output`.
pub unsafe fn matmul(
    cx @ Context { gpu, account, .. }: Context,
    output: &Tensor,
    [left, right]: [&Tensor; 2],
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    let [output, left, right] = &[batch(output)?, batch(left)?, batch(right)?];
    let ([count, rows, cols], inner) = (shape(output), shape(left)[2]);
    if (shape(left), shape(right)) != ([count, rows, inner], [count, inner, cols]) {
        return Err(mismatch(&[output, left, right]));
    }
    work::note_product(left, right, cols);
    // As in torch, a term that counts for nothing is not read, so its NaNs do not spread.
    let addend = addend.filter(|(beta, _)| *beta != 0.0);
    let term = addend.map(|(_, term)| term.expand(output.sizes())).transpose()?;
    let widens = output.dtype() == DType::F32 && matches!(left.dtype(), DType::Bf16 | DType::F16);
    if left.dtype() != right.dtype()
        || (left.dtype() != output.dtype() && !widens)
        || term.as_ref().is_some_and(|term| term.dtype() != output.dtype())
    {
        return Err(Error::Unsupported("multiplying tensors of different types".into()));
    }
    if output.numel() == 0 {
        return Ok(());
    }
    if inner == 0 {
        let [left, right] =
            [[count, rows, 1], [count, 1, cols]].map(|it| cx.allocate(left.dtype(), &it));
        let (left, right) = (left?, right?);
        // SAFETY: the tensors are new, and the caller vouches for the rest.
        unsafe {
            [&left, &right].iter().try_for_each(|it| it.fill(Number::Int(0), account))?;
            return matmul(cx, output, [&left, &right], alpha, addend);
        }
    }

    let mut in_place = column_major(&transposed(output)).is_some();
    let is_output = |it: &Tensor| it.data() == output.data() && it.has_strides(output.strides());
    for input in [left, right].into_iter().chain(term.iter().filter(|it| !is_output(it))) {
        in_place &= !output.overlaps(input)?;
    }
    let result =
        if in_place { output.clone() } else { cx.allocate(output.dtype(), output.sizes())? };
    if let Some(term) = term.as_ref().filter(|it| !(in_place && is_output(it))) {
        // SAFETY: the result is new, or else the caller vouches for it.
        unsafe { result.copy_from(term, account) }?;
    }
    // cuBLAS is column-major, so it computes the transpose: rightᵀ × leftᵀ.
    let [(first, _first), (second, _second), (sum, _)] =
        [operand(right, account)?, operand(left, account)?, operand(&result, account)?];
    let (precision, sum_precision) = (precision(left.dtype())?, precision(output.dtype())?);
    let beta = addend.map_or(0.0, |(beta, _)| beta);
    let [count, m, n, k] = [narrow(count)?, narrow(cols)?, narrow(rows)?, narrow(inner)?];
    // SAFETY: each matrix is a checked view of a live tensor, and the sum overlaps no other.
    unsafe {
        gpu.gemm(&Gemm {
            precision,
            sum_precision,
            count,
            m,
            n,
            k,
            alpha,
            beta,
            first,
            second,
            sum,
        })
    }?;
    // SAFETY: the caller's promise.
    if in_place { Ok(()) } else { unsafe { output.copy_from(&result, account) } }
}

fn precision(dtype: DType) -> Result<Precision, Error> {
    match dtype {
        DType::F32 => Ok(Precision::F32),
        DType::Bf16 => Ok(Precision::Bf16),
        DType::F16 => Ok(Precision::F16),
        DType::F64 => Ok(Precision::F64),
        _ => Err(Error::Unsupported(format!("multiplying {dtype} tensors"))),
    }
}

fn narrow(size: usize) -> Result<c_int, Error> {
    size.try_into().map_err(|_| Error::Unsupported("a matrix with a size or stride of 2^31".into()))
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

fn transposed(batch: &Tensor) -> Tensor {
    batch.permute([0, 2, 1])
}

/// The leading dimension, if each column is contiguous and no two overlap.
fn column_major(batch: &Tensor) -> Option<usize> {
    let ([_, rows, cols], [_, row_step, col_step]) = (shape(batch), three(batch.strides()));
    let leading = if cols == 1 { rows } else { col_step };
    ((rows == 1 || row_step == 1) && leading >= rows).then_some(leading)
}

/// The transpose of `batch` as cuBLAS sees it, and the tensor that holds it: a packed copy if
/// neither the rows nor the columns are contiguous.
fn operand(batch: &Tensor, account: &Account) -> Result<(Matrix, Tensor), Error> {
    let (leading, transpose) = match (column_major(&transposed(batch)), column_major(batch)) {
        (Some(leading), _) => (leading, false),
        (None, Some(leading)) => (leading, true),
        (None, None) => {
            return operand(&batch.copy_as(row_major(batch.sizes())?, account)?, account);
        }
    };
    let (address, batch_stride) = (batch.device_address()?, batch.strides()[0]);
    Ok((Matrix { address, leading: narrow(leading)?, transpose, batch_stride }, batch.clone()))
}
