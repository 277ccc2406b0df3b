//! Products with matrices of eight or four bits a weight, which are never unpacked as a whole.

use aotload_cuda::kernels::quantized::{
    Layout, MATVEC_OF_MANY, MATVEC_OF_ONE, Matrix, Matvec, OUTPUTS, PIECE, PIECES, ROWS, Rows,
    UNPACK, Unpack,
};
use aotload_tensor::{DType, Error, Number, Tensor};

use super::{Context, address_of, float_of, has_aligned_lines, matmul};
use crate::shapes::mismatch;
use crate::work;

/// More rows than this go to cuBLAS.
const MATVEC_ROWS: usize = 64;

/// `_weight_int8pack_mm`
pub fn int8_matmul(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    scales: &Tensor,
) -> Result<Tensor, Error> {
    let refusal = || mismatch(&[input, weights, scales]);
    let (&[rows, inputs], &[outputs, width], DType::I8) =
        (input.sizes(), weights.sizes(), weights.dtype())
    else {
        return Err(refusal());
    };
    if width != inputs {
        return Err(refusal());
    }
    let scales = cx.dense(scales, scales.dtype(), &[outputs])?;
    let output = cx.allocate(input.dtype(), &[rows, outputs])?;
    // Rows that the kernels cannot read eight weights at a time are padded, a tile at a time.
    let (is_readable, padded) = (has_aligned_lines(weights), inputs.next_multiple_of(PIECE));
    let tile_outputs = if is_readable { outputs } else { cx.tile_bytes / 4 / padded.max(1) };
    for first in (0..outputs).step_by(tile_outputs.max(1)) {
        let count = tile_outputs.clamp(1, outputs - first);
        let tile = with_whole_pieces(cx, &weights.narrow(0, first, count)?, padded)?;
        let matrix = Matrix {
            layout: Layout::Int8Rows,
            weights: tile.device_address()?,
            outputs: count,
            pieces: padded / PIECE,
            stride_bytes: tile.strides()[0],
            scales: scales.narrow(0, first, count)?.device_address()?,
            scale_float: float_of(&scales)?,
            ..Matrix::default()
        };
        // SAFETY: it describes the tile and its scales.
        unsafe { Quantized::new(matrix, inputs) }?.multiply(
            cx,
            input,
            &output.narrow(1, first, count)?,
        )?;
    }
    Ok(output)
}

/// `_weight_int4pack_mm`, where `group_len` inputs share a scale and a zero.
pub fn int4_matmul(
    cx: Context,
    input: &Tensor,
    weights: &Tensor,
    group_len: usize,
    scales: &Tensor,
) -> Result<Tensor, Error> {
    let refusal = || mismatch(&[input, weights, scales]);
    let (&[rows, inputs], &[eights, tiles, 32, words @ (1 | 2 | 4)], 32 | 64 | 128 | 256) =
        (input.sizes(), weights.sizes(), group_len)
    else {
        return Err(refusal());
    };
    if inputs != tiles * words * 32 || !inputs.is_multiple_of(group_len) {
        return Err(refusal());
    }
    let (outputs, weights) = (8 * eights, cx.dense(weights, DType::I32, weights.sizes())?);
    let scales = cx.dense(scales, DType::Bf16, &[inputs / group_len, outputs, 2])?;
    let scales = if scales.is_aligned() { scales } else { scales.copy_with_strides(cx.account)? };
    let matrix = Matrix {
        layout: Layout::Int4Tiles,
        weights: weights.device_address()?,
        outputs,
        pieces: inputs / PIECE,
        stride_bytes: 8 * inputs / 2,
        scales: scales.device_address()?,
        group_shift: group_len.ilog2().into(),
        word_shift: words.ilog2().into(),
        ..Matrix::default()
    };
    let output = cx.allocate(input.dtype(), &[rows, outputs])?;
    // SAFETY: it describes the weights and their scales.
    unsafe { Quantized::new(matrix, inputs) }?.multiply(cx, input, &output)?;
    Ok(output)
}

/// The matrix itself, or else a copy whose rows are aligned and are padded with zeros to `width`.
fn with_whole_pieces(cx: Context, matrix: &Tensor, width: usize) -> Result<Tensor, Error> {
    let (rows, own_width) = (matrix.sizes()[0], matrix.sizes()[1]);
    if own_width == width && has_aligned_lines(matrix) {
        return Ok(matrix.clone());
    }
    let padded = cx.allocate(matrix.dtype(), &[rows, width])?;
    // SAFETY: the copy is new.
    unsafe {
        padded.narrow(1, own_width, width - own_width)?.fill(Number::Int(0), cx.account)?;
        padded.narrow(1, 0, own_width)?.copy_from(matrix, cx.account)?;
    }
    Ok(padded)
}

fn rows_of(matrix: &Tensor) -> Result<Rows, Error> {
    Ok(Rows {
        start: matrix.device_address()?,
        float: float_of(matrix)?,
        stride: matrix.strides()[0],
    })
}

/// Weights in any of the kernels' layouts. An input is `[rows, inputs]`, and an output is a part of
/// a new row-major `[rows, outputs]`.
pub(super) struct Quantized {
    matrix: Matrix,
    /// Without the padding.
    inputs: usize,
}

impl Quantized {
    /// # Safety
    /// `matrix` must describe tensors that live until the result's work has been queued.
    pub unsafe fn new(matrix: Matrix, inputs: usize) -> Result<Self, Error> {
        // The kernels count within a row or a panel in 32 bits.
        if matrix.outputs.max(matrix.stride_bytes).max(matrix.pieces * PIECE) > 1 << 30 {
            return Err(Error::Unsupported("a quantized matrix of that size".into()));
        }
        Ok(Self { matrix, inputs })
    }

    fn width(&self) -> usize {
        self.matrix.pieces * PIECE
    }

    pub fn multiply(&self, cx: Context, input: &Tensor, output: &Tensor) -> Result<(), Error> {
        if input.sizes()[0] <= MATVEC_ROWS {
            let Matrix { outputs, stride_bytes, layout, .. } = self.matrix;
            let share_a_stride = match layout {
                Layout::Int8Rows => 1,
                Layout::Int4Tiles => 8,
                _ => OUTPUTS,
            };
            work::note(input.numel() * outputs, outputs.div_ceil(share_a_stride) * stride_bytes);
            return self.matvec(cx, input, Matvec::default(), output);
        }
        // Half a tile stays in the cache of most cards until cuBLAS reads it.
        let row_bytes = self.width().max(1) * input.dtype().size();
        let tile_outputs = (cx.tile_bytes / 2 / row_bytes / OUTPUTS).max(1) * OUTPUTS;
        for first in (0..self.matrix.outputs).step_by(tile_outputs) {
            let count = tile_outputs.min(self.matrix.outputs - first);
            let tile = self.unpack(cx, input.dtype(), (first, count), None)?.permute([1, 0]);
            // SAFETY: the output is new.
            unsafe { matmul(cx, &output.narrow(1, first, count)?, [input, &tile], 1.0, None) }?;
        }
        Ok(())
    }

    /// This is the first of `experts`, and `choices` has an `int64` for each row.
    pub fn multiply_by_expert(
        &self,
        cx: Context,
        input: &Tensor,
        (choices, experts): (&Tensor, &Tensor),
        output: &Tensor,
    ) -> Result<(), Error> {
        let (choices, expert_bytes) = (choices.device_address()?, experts.strides()[0]);
        let chosen =
            Matvec { choices, experts: experts.sizes()[0], expert_bytes, ..Matvec::default() };
        self.matvec(cx, input, chosen, output)
    }

    /// The weights of the outputs with these `int64` numbers, in f32.
    pub fn look_up(&self, cx: Context, indices: &Tensor) -> Result<Tensor, Error> {
        self.unpack(cx, DType::F32, (0, indices.numel()), Some(indices))
    }

    fn matvec(
        &self,
        cx: Context,
        input: &Tensor,
        chosen: Matvec,
        output: &Tensor,
    ) -> Result<(), Error> {
        let (input, rows) = (with_whole_pieces(cx, input, self.width())?, input.sizes()[0]);
        let (kernel, parts) = match chosen.choices {
            // Few of them choose the same expert.
            _ if rows <= chosen.experts.max(1) => (MATVEC_OF_ONE, rows),
            0 => (MATVEC_OF_MANY, rows.div_ceil(ROWS)),
            _ if rows > 1 << 30 => return Err(Error::Unsupported("that many rows".into())),
            _ => (MATVEC_OF_MANY, chosen.experts.max(1)),
        };
        let (input_rows, output) = (rows_of(&input)?, rows_of(output)?);
        let matvec =
            Matvec { matrix: self.matrix, input: input_rows, output, rows, parts, ..chosen };
        // SAFETY: the input has whole pieces, the output is new, and the kernel checks each choice.
        unsafe { cx.launch(&kernel, [self.matrix.outputs.div_ceil(OUTPUTS) * parts, 1], &matvec) }
    }

    /// `[count, inputs]`, from `first` on, which is a multiple of [`OUTPUTS`].
    fn unpack(
        &self,
        cx: Context,
        dtype: DType,
        (first, count): (usize, usize),
        indices: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        let target = cx.allocate(dtype, &[count, self.width()])?;
        let unpack = Unpack {
            matrix: self.matrix,
            target: rows_of(&target)?,
            first_output: first,
            indices: address_of(indices)?,
        };
        let blocks = if indices.is_some() { count } else { count.div_ceil(OUTPUTS) };
        // SAFETY: the target has room for whole pieces, and the kernel checks each index.
        unsafe {
            cx.launch(&UNPACK, [blocks, self.matrix.pieces.div_ceil(PIECES).min(16)], &unpack)
        }?;
        target.narrow(1, 0, self.inputs)
    }
}
