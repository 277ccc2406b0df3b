//! The operators of format 2 that keep a state for each sequence, on a GPU. Their kernels check each
//! slot's number.

use aotload_cuda::kernels::recurrent::{
    self as kernels, CAUSAL_CONVOLUTION, Convolve, Operand, SCAN, Scan,
};
use aotload_tensor::{DType, Error, Tensor};

use super::Context;
use crate::Slots;
use crate::shapes::mismatch;

/// Keeps the copies that a launch reads.
struct Arguments<'a> {
    cx: Context<'a>,
    kept: Vec<Tensor>,
}

impl Arguments<'_> {
    fn dense(&mut self, tensor: &Tensor, dtype: DType, sizes: &[usize]) -> Result<u64, Error> {
        let dense = self.cx.dense(tensor, dtype, sizes)?;
        let address = dense.device_address();
        self.kept.push(dense);
        address
    }

    /// It has two or three dimensions.
    fn operand(&mut self, tensor: &Tensor) -> Result<Operand, Error> {
        let has_dense_lines = tensor.dtype() == DType::F32 && tensor.strides().last() == Some(&1);
        let tensor = if has_dense_lines {
            tensor.clone()
        } else {
            self.cx.dense(tensor, DType::F32, tensor.sizes())?
        };
        let (start, token_step, head_step) =
            (tensor.device_address()?, tensor.strides()[0], tensor.strides()[1]);
        self.kept.push(tensor);
        Ok(Operand { start, token_step, head_step })
    }

    /// For a layer of `len` elements.
    fn slots(
        &mut self,
        all: &Slots,
        slot_len: usize,
        [tokens, len]: [usize; 2],
    ) -> Result<kernels::Slots, Error> {
        let &Slots { sequences, slots, state, offset } = all;
        // The kernels count tokens, sequences and rows in 32 bits.
        if offset.saturating_add(len) > slot_len || tokens.max(slots.numel()).max(len) > 1 << 30 {
            return Err(mismatch(&[sequences, slots, state]));
        }
        Ok(kernels::Slots {
            state: state.device_address()?,
            sequences: self.dense(sequences, DType::I32, &[tokens])?,
            slots: self.dense(slots, DType::I32, slots.sizes())?,
            tokens,
            sequence_count: slots.sizes()[0],
            slot_count: state.sizes()[0],
            slot_len,
            offset,
        })
    }
}

/// As [on the CPU](crate::cpu::recurrent::causal_convolution).
///
/// # Safety
/// No other stream may use the state.
pub unsafe fn causal_convolution(
    cx: Context,
    [input, weights]: [&Tensor; 2],
    slots: &Slots,
) -> Result<Tensor, Error> {
    let slot_len = slots.check([input, weights])?;
    let (&[tokens, channels @ (1..)], &[taps @ (1..), own_channels]) =
        (input.sizes(), weights.sizes())
    else {
        return Err(mismatch(&[input, weights]));
    };
    if own_channels != channels {
        return Err(mismatch(&[input, weights]));
    }
    let (output, mut arguments) =
        (cx.allocate(DType::F32, input.sizes())?, Arguments { cx, kept: Vec::new() });
    let convolve = Convolve {
        slots: arguments.slots(slots, slot_len, [tokens, (taps - 1) * channels])?,
        input: arguments.operand(input)?,
        weights: arguments.operand(weights)?,
        output: output.device_address()?,
        channels,
        taps,
    };
    let grid = CAUSAL_CONVOLUTION.grid_for(convolve.slots.sequence_count * channels);
    // SAFETY: the shapes have been checked, and the caller vouches for the state.
    unsafe { cx.launch(&CAUSAL_CONVOLUTION, grid, &convolve) }.map(|()| output)
}

/// As [on the CPU](crate::cpu::recurrent::scan).
///
/// # Safety
/// As for [`causal_convolution`].
pub unsafe fn scan(
    cx: Context,
    operands @ [queries, keys, values, decays]: [&Tensor; 4],
    rates: Option<&Tensor>,
    slots: &Slots,
) -> Result<Tensor, Error> {
    let slot_len = slots.check(operands.into_iter().chain(rates))?;
    let (&[_, groups @ (1..), depth], &[tokens, heads @ (1..), width @ (1..)]) =
        (keys.sizes(), values.sizes())
    else {
        return Err(mismatch(&operands));
    };
    let is_by_head = |it: &Tensor, len| it.sizes() == [tokens, heads, len];
    let decay_steps = [(1, [0, 0]), (depth, [1, 0]), (depth.saturating_mul(width), [width, 1])];
    let fits = [queries, keys].iter().all(|it| it.sizes() == [tokens, groups, depth])
        && heads.is_multiple_of(groups)
        && rates.is_none_or(|it| is_by_head(it, 1));
    let Some((_, [decay_row_step, decay_column_step])) =
        decay_steps.into_iter().find(|it| fits && is_by_head(decays, it.0))
    else {
        return Err(mismatch(&operands));
    };
    let (output, mut arguments) =
        (cx.allocate(DType::F32, values.sizes())?, Arguments { cx, kept: Vec::new() });
    let scan = Scan {
        slots: arguments.slots(
            slots,
            slot_len,
            [tokens, heads.saturating_mul(depth).saturating_mul(width)],
        )?,
        queries: arguments.operand(queries)?,
        keys: arguments.operand(keys)?,
        values: arguments.operand(values)?,
        decays: arguments.operand(decays)?,
        rates: rates.map(|it| arguments.operand(it)).transpose()?.unwrap_or_default(),
        output: output.device_address()?,
        heads,
        group_len: heads / groups,
        depth,
        width,
        decay_row_step,
        decay_column_step,
    };
    // SAFETY: the shapes have been checked, and the caller vouches for the state.
    unsafe { cx.launch(&SCAN, SCAN.grid_for(scan.slots.sequence_count * heads * width), &scan) }
        .map(|()| output)
}
