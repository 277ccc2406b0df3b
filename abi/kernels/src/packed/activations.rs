//! The rows of a linear layer's input, in the form that its tiles multiply.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::{GROUP, Packing};
use crate::pool::{for_each, sized_for};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch};
use crate::{Cpu, Error, Float, Rows};

/// How one group of a row is stored. A group of integers ends in its scale, and in the sum that
/// makes up for weights that are read as unsigned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Floats,
    /// Rounded to bf16, two in a word.
    Pairs,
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
    pub fn of(packing: Packing, has_dot_product: bool) -> Self {
        match packing {
            Packing::Bf16 if has_dot_product => Self::Pairs,
            Packing::F32 | Packing::F16 | Packing::Bf16 => Self::Floats,
            Packing::Int4 => Self::Bytes { weight_offset: 8 },
            Packing::Fp4 => Self::SplitBytes,
            Packing::Int8 if has_dot_product => Self::Bytes { weight_offset: 128 },
            // Without VNNI, the sum of two products of bytes could overflow.
            Packing::Int8 => Self::Halves,
        }
    }

    /// In a group.
    #[inline(always)]
    pub fn words(self) -> usize {
        match self {
            Self::Floats => GROUP,
            Self::Pairs => GROUP / 2,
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
        for at in 0..words.len() / width {
            let row = task * ROWS_PER_TASK + at;
            // A token has the same row for each of its experts.
            let bits = |row| cast_slice::<f32, u32>(input.row(row));
            if at > 0 && bits(row) == bits(row - 1) {
                words.copy_within((at - 1) * width..at * width, at * width);
            } else {
                convert(cpu.isa, input.row(row), form, &mut words[at * width..][..width]);
            }
        }
        Ok(())
    })?;
    Rows::new(words, [input.count, width], width)
}

dispatch! {
    /// The loops are plain and short, so that they are vectorized and overlap.
    fn convert<S>(simd, row: &[f32], form: Form, target: &mut [f32]) {
        /// The groups whose scales are found together.
        const RUN: usize = 16;
        if form == Form::Floats {
            let (values, padding) = target.split_at_mut(row.len());
            values.copy_from_slice(row);
            return padding.fill(0.0);
        }
        let (whole, rest) = row.as_chunks::<GROUP>();
        let mut last = [[0.0; GROUP]];
        last[0][..rest.len()].copy_from_slice(rest);
        let mut targets = target.chunks_exact_mut(form.words());
        if form == Form::Pairs {
            for (values, words) in whole.iter().chain(&last).zip(targets) {
                store_pairs(simd, values, cast_slice_mut(words));
            }
            return;
        }
        for run in whole.chunks(RUN).chain([&last[..usize::from(!rest.is_empty())]]) {
            let (mut scales, mut factors) = ([0.0; RUN], [0.0; RUN]);
            for (scale, values) in scales.iter_mut().zip(run) {
                *scale = largest(values);
            }
            for (factor, scale) in factors.iter_mut().zip(&mut scales) {
                (*factor, *scale) = (if *scale > 1e-30 { 127.0 / *scale } else { 0.0 }, *scale / 127.0);
            }
            for (at, (values, words)) in run.iter().zip(&mut targets).enumerate() {
                store_group(&rounded(values, factors[at]), scales[at], form, words);
            }
        }
    }
}

#[inline(always)]
fn store_pairs<S: Simd>(simd: S, values: &[f32; GROUP], bytes: &mut [u8]) {
    for at in (0..GROUP).step_by(S::LANES) {
        simd.narrow(Float::Bf16, simd.load(&values[at..]), &mut bytes[2 * at..]);
    }
}

/// Of their magnitudes. It is not finite if any value is not.
#[inline(always)]
fn largest(values: &[f32; GROUP]) -> f32 {
    let mut largest = 0;
    for value in values {
        // As integers, so that a NaN wins.
        largest = value.abs().to_bits().max(largest);
    }
    f32::from_bits(largest)
}

#[inline(always)]
fn rounded(values: &[f32; GROUP], factor: f32) -> [i32; GROUP] {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1u32 << 23) as f32;
    let mut rounded = [0; GROUP];
    for at in 0..GROUP {
        rounded[at] = cast::<f32, i32>(values[at] * factor + ROUNDER).wrapping_sub(cast(ROUNDER));
    }
    rounded
}

#[inline(always)]
fn store_group(rounded: &[i32; GROUP], scale: f32, form: Form, words: &mut [f32]) {
    if form == Form::Halves {
        let halves: &mut [[i16; 4]] = cast_slice_mut(&mut words[..GROUP / 2]);
        for (four, &[a, b, c, d]) in halves.iter_mut().zip(rounded.as_chunks().0) {
            *four = [a as i16, c as i16, b as i16, d as i16];
        }
        // The tile reads each weight as the high byte of a half.
        return words[GROUP / 2..].copy_from_slice(&[scale / 256.0, 0.0]);
    }
    let (bytes, ending) = words.split_at_mut(GROUP / 4);
    let bytes: &mut [i8] = cast_slice_mut(bytes);
    for at in 0..GROUP {
        bytes[at] = rounded[at] as i8;
    }
    if let Form::Bytes { weight_offset } = form {
        ending.copy_from_slice(&[scale, correction(rounded, weight_offset)]);
    } else {
        let (first, second) = rounded.split_at(GROUP / 2);
        let offset = FP4_OFFSET.into();
        ending.copy_from_slice(&[correction(first, offset), scale, correction(second, offset)]);
    }
}

#[inline(always)]
fn correction(rounded: &[i32], weight_offset: i32) -> f32 {
    let mut sum = 0i32;
    for &value in rounded {
        sum = sum.wrapping_add(value);
    }
    cast(sum.wrapping_mul(-weight_offset))
}
