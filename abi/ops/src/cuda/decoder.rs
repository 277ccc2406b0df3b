//! The operators that a package of format 2 calls on a GPU. Its kernels check each index.

use aotload_cuda::kernels::quantized::{Layout, Matrix, OUTPUTS, PIECE};
use aotload_kernels::Packing;
use aotload_tensor::{DType, Error, Tensor, row_major};

use super::Context;
pub use super::paged_attention::attention;
use super::quantized::Quantized;
use crate::shapes::mismatch;

/// The inputs that share a scale.
const GROUP: usize = 32;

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
    let layouts = [Layout::Int8Panels, Layout::Int4Panels, Layout::Fp4Panels];
    let Some((packing, layout)) = Packing::QUANTIZED.into_iter().zip(layouts).find(|it| fits(it.0))
    else {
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
