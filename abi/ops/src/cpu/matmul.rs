//! Matmuls, with plain and with quantized weights.

use aotload_kernels::{self as kernels, BatchMut, Int4Matmul, Int4Packing, Matmul};
use aotload_tensor::{Account, DType, Dims, Error, Tensor, row_major};

use super::{
    Context, float_of, input, int8_input, kernel_error, layout, mismatch, reshape, target, wide,
};
use crate::work;

/// `output = alpha * left × right + beta * addend`, for matrices or batches of them.
///
/// # Safety
/// No other thread may use the elements of `output`, and no slice of them may be alive.
pub unsafe fn matmul(
    cx: Context,
    output: &Tensor,
    left: &Tensor,
    right: &Tensor,
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    work::note_product(left, right, output.sizes().last().copied().unwrap_or(0));
    let is_double = wide::is_double(output, [left, right], addend);
    if !is_double && (float_of(output.dtype()).is_none() || left.dtype() != output.dtype()) {
        let sums = wide::matmul(cx, output.dtype(), [left, right], alpha, addend)?;
        // SAFETY: the caller's promise.
        return unsafe { output.copy_from(&sums, cx.account) };
    }
    let left = &apart_from(cx, output, left)?;
    let right = &apart_from(cx, output, right)?;
    let term = addend.map(|(_, term)| apart_from(cx, output, term)).transpose()?;
    if is_double {
        let addend = addend.map(|(beta, _)| beta).zip(term.as_ref());
        // SAFETY: no input shares a byte with the output, and the caller vouches for the rest.
        return unsafe { wide::double_matmul(cx, output, [left, right], alpha, addend) };
    }
    let term = term.as_ref().map(input).transpose()?;
    let addend = addend.map(|(beta, _)| beta as f32).zip(term);
    let (left, right) = (input(left)?, input(right)?);
    let operands = Matmul { left, right, alpha: alpha as f32, scales: None, addend };
    // SAFETY: no input shares a byte with the output, and the caller vouches for the rest.
    let target = BatchMut::new(unsafe { output.bytes_in_place() }?, layout(output)?)
        .map_err(kernel_error)?;
    cx.run(|cpu| kernels::matmul(cpu, operands, target))
}

/// The exact product of two `int8` matrices, in `int32`.
///
/// # Safety
/// As for [`matmul`].
pub unsafe fn integer_matmul(
    cx: Context,
    output: &Tensor,
    left: &Tensor,
    right: &Tensor,
) -> Result<(), Error> {
    let is_usual = [left, right, output].map(Tensor::dtype) == [DType::I8, DType::I8, DType::I32]
        && matches!((left.sizes(), right.sizes()), (&[m, _], &[_, n]) if output.sizes() == [m, n])
        && output.has_strides(&row_major(output.sizes())?);
    if !is_usual {
        // SAFETY: the caller's promise.
        return unsafe { matmul(cx, output, left, right, 1.0, None) };
    }
    work::note_product(left, right, output.sizes()[1]);
    let (left, right) = (apart_from(cx, output, left)?, apart_from(cx, output, right)?);
    let operands = [int8_input(&left)?, int8_input(&right)?];
    // SAFETY: no input shares a byte with the output, and the caller vouches for the rest.
    let target = unsafe { output.bytes_in_place() }?;
    cx.run(|cpu| kernels::integer_matmul(cpu, operands, target))
}

/// [`matmul`] into a new tensor.
pub fn addmm(
    cx: Context,
    [left, right]: [&Tensor; 2],
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<Tensor, Error> {
    let (&[ref rows @ .., _], &[.., columns]) = (left.sizes(), right.sizes()) else {
        return Err(mismatch(&[left, right]));
    };
    let sizes = Dims::from_iter(rows.iter().copied().chain([columns]));
    let output =
        Tensor::allocate_in(None, left.dtype(), sizes.clone(), row_major(&sizes)?, cx.account)?;
    // SAFETY: the output is new.
    unsafe { matmul(cx, &output, left, right, alpha, addend) }.map(|()| output)
}

/// ATen's `brgemm`, for one of the artifact's own threads. The sums are in `f32`.
///
/// # Safety
/// As for [`matmul`], and the operands must lie apart from the sums.
pub unsafe fn add_block(
    sums: &Tensor,
    [left, right]: [&Tensor; 2],
    keeps_sums: bool,
) -> Result<(), Error> {
    let cx = Context { threads: &kernels::Serial, account: Account::NONE, isa: None };
    let before = keeps_sums.then(|| sums.copy_dense(cx.account)).transpose()?;
    let addend = before.as_ref().map(input).transpose()?.map(|it| (1.0, it));
    let operands =
        Matmul { left: input(left)?, right: input(right)?, alpha: 1.0, scales: None, addend };
    // SAFETY: the caller's promise.
    let target =
        BatchMut::new(unsafe { sums.bytes_in_place() }?, layout(sums)?).map_err(kernel_error)?;
    cx.run(|cpu| kernels::matmul(cpu, operands, target))
}

/// The sum of a batch of matmuls, which is one matmul with the batch laid end to end.
pub fn addbmm(
    cx: Context,
    [left, right]: [&Tensor; 2],
    alpha: f64,
    addend: (f64, &Tensor),
) -> Result<Tensor, Error> {
    let (&[count, rows, inner], &[_, _, columns]) = (left.sizes(), right.sizes()) else {
        return Err(mismatch(&[left, right]));
    };
    if right.sizes()[..2] != [count, inner] {
        return Err(mismatch(&[left, right]));
    }
    let left = reshape(cx, &left.permute([1, 0, 2]), &[rows, count * inner])?;
    addmm(cx, [&left, &reshape(cx, right, &[count * inner, columns])?], alpha, Some(addend))
}

/// `tensor`, or a copy if writing `output` could change it.
fn apart_from(cx: Context, output: &Tensor, tensor: &Tensor) -> Result<Tensor, Error> {
    if output.overlaps(tensor)? { tensor.copy_with_strides(cx.account) } else { Ok(tensor.clone()) }
}

/// `left × weightsᵀ`, with a scale for each row of the weights.
pub fn int8_matmul(
    cx: Context,
    left: &Tensor,
    weights: &Tensor,
    scales: &Tensor,
) -> Result<Tensor, Error> {
    let mut output = output_of(cx, left, weights, DType::I8)?;
    let columns = weights.permute([1, 0]);
    let right = int8_input(&columns)?;
    let scales = Some(input(scales)?);
    let operands = Matmul { left: input(left)?, right, alpha: 1.0, scales, addend: None };
    let target = target(&mut output)?;
    cx.run(|cpu| kernels::matmul(cpu, operands, target))?;
    Ok(output)
}

/// `left × weightsᵀ`, with a scale and a zero for each group in each row of the weights.
pub fn int4_matmul(
    cx: Context,
    left: &Tensor,
    weights: &Tensor,
    scales: &Tensor,
    packing: Int4Packing,
) -> Result<Tensor, Error> {
    let mut output = output_of(cx, left, weights, DType::U8)?;
    let &[groups, columns, 2] = scales.sizes() else { return Err(mismatch(&[weights, scales])) };
    let (weights, scales) =
        (reshape(cx, weights, weights.sizes())?, reshape(cx, scales, &[groups, 2 * columns])?);
    let operands = Int4Matmul {
        left: input(left)?,
        weights: weights.bytes()?,
        packing,
        scales_and_zeros: input(&scales)?,
    };
    let target = target(&mut output)?;
    cx.run(|cpu| kernels::int4_matmul(cpu, operands, target))?;
    Ok(output)
}

/// Its elements are whatever was there.
fn new_matrix(cx: Context, dtype: DType, sizes: [usize; 2]) -> Result<Tensor, Error> {
    Tensor::allocate_in(None, dtype, sizes[..].into(), row_major(&sizes)?, cx.account)
}

fn output_of(
    cx: Context,
    left: &Tensor,
    weights: &Tensor,
    stored_as: DType,
) -> Result<Tensor, Error> {
    match (left.sizes(), weights.sizes()) {
        _ if weights.dtype() != stored_as => {
            Err(Error::Unsupported(format!("quantized weights stored as {}", weights.dtype())))
        }
        (&[rows, _], &[columns, _]) => {
            work::note_product(left, weights, columns);
            new_matrix(cx, left.dtype(), [rows, columns])
        }
        _ => Err(mismatch(&[left, weights])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn multiply(
        output: &Tensor,
        left: &Tensor,
        right: &Tensor,
        alpha: f64,
        addend: Option<(f64, &Tensor)>,
    ) -> Result<(), Error> {
        let cx = Context { threads: &kernels::Serial, account: Account::NONE, isa: None };
        // SAFETY: each test has its own tensors, and holds no slice.
        unsafe { matmul(cx, output, left, right, alpha, addend) }
    }

    fn square(values: [f32; 4]) -> Tensor {
        Tensor::from_bytes(DType::F32, &[2, 2], values.map(f32::to_le_bytes).as_flattened())
            .unwrap()
    }

    #[test]
    fn a_matmul_may_overwrite_its_operands() {
        let x = square([1.0, 2.0, 3.0, 4.0]);
        multiply(&x, &x, &x, 1.0, Some((1.0, &x))).unwrap();
        assert_eq!(x.to_f32().unwrap(), [8.0, 12.0, 18.0, 26.0]);
    }

    #[test]
    fn integers_wrap_and_doubles_keep_their_digits() {
        let x = Tensor::from_bytes(DType::I8, &[1, 1], &[100]).unwrap();
        multiply(&x, &x, &x, 1.0, Some((2.0, &x))).unwrap();
        assert_eq!(x.to_bytes().unwrap(), [(10_200 % 256) as u8]);
        let x = Tensor::from_bytes(DType::F64, &[1, 1], &(1.0 + 1e-12f64).to_le_bytes()).unwrap();
        multiply(&x, &x, &x, 1.0, None).unwrap();
        assert_eq!(x.item().unwrap().float(), (1.0 + 1e-12f64).powi(2));
    }
}
