//! The operators of format 2 that keep a state for each sequence.

use aotload_kernels::{self as kernels, Cpu, Scan, States};
use aotload_tensor::{DType, Error, Tensor};
use bytemuck::try_cast_slice_mut;

use super::decoder::{Floats, elements, new_result};
use super::{Context, mismatch};
use crate::Slots;

/// [`kernels::causal_convolution`]
///
/// # Safety
/// No other thread may use the state, and no slice of it may be alive.
pub unsafe fn causal_convolution(
    cx: Context,
    [input, weights]: [&Tensor; 2],
    slots: &Slots,
) -> Result<Tensor, Error> {
    let slot_len = slots.check([input, weights])?;
    let (own, taps) = (Floats::of(cx, input, 2)?, Floats::of(cx, weights, 2)?);
    let (rows, taps) = (own.rows()?, taps.rows()?);
    // SAFETY: the caller's promise, and none of the slices above is a part of the state.
    unsafe {
        with_states(cx, (slots, slot_len), input.sizes(), |cpu, states, output| {
            kernels::causal_convolution(cpu, rows, taps, states, output)
        })
    }
}

/// [`kernels::scan`]
///
/// # Safety
/// As for [`causal_convolution`].
pub unsafe fn scan(
    cx: Context,
    operands: [&Tensor; 4],
    rates: Option<&Tensor>,
    slots: &Slots,
) -> Result<Tensor, Error> {
    let slot_len = slots.check(operands.into_iter().chain(rates))?;
    let [queries, keys, values, decays] = operands.map(|it| Floats::of(cx, it, 3));
    let (queries, keys, values, decays) = (queries?, keys?, values?, decays?);
    let rates = rates.map(|it| Floats::of(cx, it, 3)).transpose()?;
    let scan = Scan {
        queries: queries.heads()?,
        keys: keys.heads()?,
        values: values.heads()?,
        decays: decays.heads()?,
        rates: rates.as_ref().map(Floats::heads).transpose()?,
    };
    // SAFETY: the caller's promise, and none of the slices above is a part of the state.
    unsafe {
        with_states(cx, (slots, slot_len), operands[2].sizes(), |cpu, states, output| {
            kernels::scan(cpu, scan, states, output)
        })
    }
}

/// # Safety
/// As for [`causal_convolution`], and the slots must have been checked.
unsafe fn with_states(
    cx: Context,
    (&Slots { sequences, slots, state, offset }, slot_len): (&Slots, usize),
    sizes: &[usize],
    kernel: impl FnOnce(Cpu, States, &mut [f32]) -> Result<(), kernels::Error>,
) -> Result<Tensor, Error> {
    let (sequences, slots) =
        (&elements(cx, sequences, DType::I32)?, elements(cx, slots, DType::I32)?);
    // SAFETY: the caller's promise.
    let values =
        try_cast_slice_mut(unsafe { state.bytes_in_place() }?).map_err(|_| mismatch(&[state]))?;
    let states = States { values, slot_len, offset, sequences, slots: slots.as_chunks().0 };
    new_result(cx, sizes, |output| cx.run(|cpu| kernel(cpu, states, output)))
}
