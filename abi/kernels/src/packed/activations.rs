//! The rows of a linear layer's input, in the form that its tiles multiply.

use bytemuck::{cast, cast_slice_mut};

use super::{GROUP, Packing};
use crate::pool::{for_each, sized_for};
use crate::scratch::Scratch;
use crate::simd::dispatch;
use crate::{Cpu, Error, Rows};

/// How one group of a row is stored. A rounded group ends in its scale, and in the sum that makes
/// up for weights that are read as unsigned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Floats,
    /// For weights that are read as this much more than their value.
    Bytes {
        weight_offset: i32,
    },
    /// The same for four-bit floats, with the sum of the first half before the scale, and only that
    /// of the second after it.
    SplitBytes,
    /// Each four values are two words: the even ones, and then the odd ones.
    Halves,
}

impl Form {
    #[inline(always)]
    pub fn of(packing: Packing, has_vnni: bool) -> Self {
        match packing {
            Packing::F32 | Packing::F16 | Packing::Bf16 => Self::Floats,
            Packing::Int4 => Self::Bytes { weight_offset: 8 },
            Packing::Fp4 => Self::SplitBytes,
            Packing::Int8 if has_vnni => Self::Bytes { weight_offset: 128 },
            // Without VNNI, the sum of two products of bytes could overflow.
            Packing::Int8 => Self::Halves,
        }
    }

    /// In a group.
    #[inline(always)]
    pub fn words(self) -> usize {
        match self {
            Self::Floats => GROUP,
            Self::Bytes { .. } => GROUP / 4 + 2,
            Self::SplitBytes => GROUP / 4 + 3,
            Self::Halves => GROUP / 2 + 2,
        }
    }
}

/// Four-bit floats are read as this much more than their levels.
pub(super) const FP4_OFFSET: i8 = 12;
const ROWS_PER_TASK: usize = 16;

/// The same rows in whole groups of `form`.
pub(super) fn prepare<'a>(
    cpu: Cpu,
    input: Rows<'a>,
    form: Form,
    scratch: &'a mut Scratch,
) -> Result<Rows<'a>, Error> {
    if form == Form::Floats && input.width.is_multiple_of(GROUP) {
        return Ok(input);
    }
    let width = input.width.div_ceil(GROUP) * form.words();
    let words = scratch.take(input.count.saturating_mul(width))?;
    let tasks = words.chunks_mut(ROWS_PER_TASK * width).enumerate();
    for_each(sized_for(cpu.pool, input.count * input.width), tasks, |(), (task, words)| {
        for (at, target) in words.chunks_exact_mut(width).enumerate() {
            convert(cpu.isa, input.row(task * ROWS_PER_TASK + at), form, target);
        }
        Ok(())
    })?;
    Rows::new(words, [input.count, width], width)
}

dispatch! {
    fn convert<S>(_simd, row: &[f32], form: Form, target: &mut [f32]) {
        let (whole, rest) = row.as_chunks::<GROUP>();
        let mut last = [0.0; GROUP];
        last[..rest.len()].copy_from_slice(rest);
        for (at, words) in target.chunks_exact_mut(form.words()).enumerate() {
            convert_group(whole.get(at).unwrap_or(&last), form, words);
        }
    }
}

/// The loops are plain, so that they are vectorized.
#[inline(always)]
fn convert_group(values: &[f32; GROUP], form: Form, words: &mut [f32]) {
    match form {
        Form::Floats => words.copy_from_slice(values),
        Form::Bytes { weight_offset } => {
            let ((rounded, scale), mut sum) = (round(values), 0i32);
            let bytes: &mut [i8] = cast_slice_mut(&mut words[..GROUP / 4]);
            for (byte, value) in bytes.iter_mut().zip(rounded) {
                (*byte, sum) = (value as i8, sum.wrapping_add(value));
            }
            words[GROUP / 4..].copy_from_slice(&[scale, cast(sum.wrapping_mul(-weight_offset))]);
        }
        Form::SplitBytes => {
            let (rounded, scale) = round(values);
            let bytes: &mut [i8] = cast_slice_mut(&mut words[..GROUP / 4]);
            bytes.iter_mut().zip(rounded).for_each(|(byte, value)| *byte = value as i8);
            let correction = |half: &[i32]| {
                let sum = half.iter().fold(0i32, |sum, &it| sum.wrapping_add(it));
                cast(sum.wrapping_mul(-i32::from(FP4_OFFSET)))
            };
            let (first, second) = rounded.split_at(GROUP / 2);
            words[GROUP / 4..].copy_from_slice(&[correction(first), scale, correction(second)]);
        }
        Form::Halves => {
            let (rounded, scale) = round(values);
            let halves: &mut [[i16; 4]] = cast_slice_mut(&mut words[..GROUP / 2]);
            for (four, &[a, b, c, d]) in halves.iter_mut().zip(rounded.as_chunks().0) {
                *four = [a as i16, c as i16, b as i16, d as i16];
            }
            // The tile reads each weight as the high byte of a half.
            words[GROUP / 2..].copy_from_slice(&[scale / 256.0, 0.0]);
        }
    }
}

/// Integers from -127 to 127, and their scale. It is not finite if any value is not.
#[inline(always)]
fn round(values: &[f32; GROUP]) -> ([i32; GROUP], f32) {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1u32 << 23) as f32;
    let (mut largest, mut rounded) = (0, [0; GROUP]);
    for value in values {
        // As integers, so that a NaN wins.
        largest = value.abs().to_bits().max(largest);
    }
    let largest = f32::from_bits(largest);
    let factor = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    for (nearest, value) in rounded.iter_mut().zip(values) {
        *nearest = cast::<f32, i32>(value * factor + ROUNDER).wrapping_sub(cast(ROUNDER));
    }
    (rounded, largest / 127.0)
}
