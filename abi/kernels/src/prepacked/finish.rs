//! What a frozen layer does to its sums: scaling, a second operand, an activation and rounding.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::WIDTH;
use crate::float::specialize;
use crate::math::{erf, exp_of_negative, tanh};
use crate::matrix::blocks;
use crate::simd::{Simd, dispatch, prefetch};
use crate::{Cpu, Error, Float, pool};

/// The type of an activation's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Element {
    Signed(Float),
    U8,
}

/// An element stands for `(element - zero) * scale`.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Encoding {
    pub element: Element,
    pub scale: f32,
    pub zero: f32,
}

/// Of a sum, on the left, with the second operand.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub enum Combination {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// ReLU is a clamp.
#[derive(Clone, Copy, PartialEq)]
#[expect(missing_docs)]
pub enum Activation {
    Identity,
    Clamp(f32, f32),
    LeakyRelu(f32),
    Sigmoid,
    Swish,
    Tanh,
    HardSigmoid,
    HardSwish,
    Gelu,
    GeluByTanh,
}

/// The steps from a row-major matrix of sums to the output, in their order.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    /// Each of these three has a value for each column, or is empty. Only sums in `i32` have offsets.
    pub offsets: &'a [i32],
    /// They multiply.
    pub scales: &'a [f32],
    /// It is added.
    pub bias: &'a [f32],
    /// It has the output's shape. With no bytes, it is what the output held.
    pub other: Option<(Combination, Encoding, Option<&'a [u8]>)>,
    /// It is applied last.
    pub activation: Activation,
    /// Of the output.
    pub encoding: Encoding,
}

impl Element {
    #[inline(always)]
    pub(super) fn size(self) -> usize {
        if let Self::Signed(float) = self { float.size() } else { 1 }
    }

    /// `bytes` has at most [`WIDTH`] elements.
    #[inline(always)]
    fn read<S: Simd>(self, simd: S, bytes: &[u8]) -> [f32; WIDTH] {
        let (mut values, mut bytes, mut padded) = ([0.0; WIDTH], bytes, None);
        if bytes.len() < WIDTH * self.size() {
            let padded = padded.insert([0; 4 * WIDTH]);
            padded[..bytes.len()].copy_from_slice(bytes);
            bytes = padded;
        }
        match self {
            Self::U8 => zip(&mut values, &bytes[..WIDTH], |_, byte| byte.into()),
            Self::Signed(float) => specialize!(float = float => {
                let bytes = &bytes[..WIDTH * float.size()];
                for at in (0..WIDTH / S::LANES).map(|it| it * S::LANES) {
                    simd.store(simd.widen(float, &bytes[at * float.size()..]), &mut values[at..]);
                }
            }),
        }
        values
    }
}

impl Encoding {
    /// The elements are the values.
    pub fn plain(element: Element) -> Self {
        Self { element, scale: 1.0, zero: 0.0 }
    }

    #[inline(always)]
    fn write<S: Simd>(self, simd: S, values: &[f32; WIDTH], bytes: &mut [u8]) {
        /// Adding this rounds to an integer, which is then the low bits of the sum.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let least = match self.element {
            Element::U8 => 0.0,
            Element::Signed(Float::I8) => -128.0,
            Element::Signed(float) => {
                return specialize!(float = float => {
                    let bytes = &mut bytes[..WIDTH * float.size()];
                    for at in (0..WIDTH / S::LANES).map(|it| it * S::LANES) {
                        simd.narrow(float, simd.load(&values[at..]), &mut bytes[at * float.size()..]);
                    }
                });
            }
        };
        let factor = 1.0 / self.scale;
        for (byte, value) in bytes[..WIDTH].iter_mut().zip(values) {
            let level = clamp(value * factor + self.zero, least, least + 255.0);
            *byte = (level + ROUNDER).to_bits() as u8;
        }
    }
}

/// A NaN passes through.
#[inline(always)]
fn clamp(value: f32, least: f32, most: f32) -> f32 {
    let raised = if value < least { least } else { value };
    if raised > most { most } else { raised }
}

#[inline(always)]
fn map(values: &mut [f32; WIDTH], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
fn zip<T: Copy>(values: &mut [f32; WIDTH], others: &[T], function: impl Fn(f32, T) -> f32) {
    for (value, &other) in values.iter_mut().zip(&others[..WIDTH]) {
        *value = function(*value, other);
    }
}

dispatch! {
    /// Those that take so long that a call costs nothing.
    fn activate_smoothly<S>(simd, activation: Activation, values: &mut [f32; WIDTH]) {
        for lanes in values.as_chunks_mut::<16>().0 {
            let mut inner = *lanes;
            match activation {
                Activation::Tanh => *lanes = tanh(inner),
                Activation::Gelu | Activation::GeluByTanh => {
                    if activation == Activation::Gelu {
                        inner.iter_mut().for_each(|x| *x *= FRAC_1_SQRT_2);
                        inner = erf(inner);
                    } else {
                        let factor = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                        inner.iter_mut().for_each(|x| *x *= factor * (1.0 + 0.044715 * *x * *x));
                        inner = tanh(inner);
                    }
                    lanes.iter_mut().zip(inner).for_each(|(x, it)| *x *= 0.5 + 0.5 * it);
                }
                _ => {
                    inner.iter_mut().for_each(|x| *x = -x.abs());
                    for some in inner.chunks_exact_mut(S::LANES) {
                        simd.store(exp_of_negative(simd, simd.load(some)), some);
                    }
                    for (x, power) in lanes.iter_mut().zip(inner) {
                        let sigmoid = if *x >= 0.0 { 1.0 } else { power } / (1.0 + power);
                        *x = sigmoid * if activation == Activation::Swish { *x } else { 1.0 };
                    }
                }
            }
        }
    }
}

/// A [`Finish`] with its output, which threads share.
pub(super) struct Target<'a> {
    steps: Finish<'a>,
    start: *mut u8,
    shape: [usize; 2],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the contract of `write` gives each element to one thread.
unsafe impl Sync for Target<'_> {}

/// Some neighbouring columns of a [`Target`].
pub(super) struct Columns<'a> {
    target: &'a Target<'a>,
    range: Range<usize>,
    offsets: Option<[i32; WIDTH]>,
    scales: [f32; WIDTH],
    bias: [f32; WIDTH],
}

impl<'a> Target<'a> {
    pub fn new(steps: Finish<'a>, shape: [usize; 2], output: &'a mut [u8]) -> Result<Self, Error> {
        let ([rows, cols], element) = (shape, steps.encoding.element);
        let holds = |len, it: Element| len == rows.saturating_mul(cols).saturating_mul(it.size());
        let lens = [steps.offsets.len(), steps.scales.len(), steps.bias.len()];
        let other_fits = steps.other.is_none_or(|(_, encoding, bytes)| {
            holds(bytes.map_or(output.len(), <[u8]>::len), encoding.element)
        });
        if holds(output.len(), element)
            && other_fits
            && lens.iter().all(|it| [0, cols].contains(it))
        {
            return Ok(Self { steps, start: output.as_mut_ptr(), shape, borrow: PhantomData });
        }
        Err(Error::Shapes(vec![[rows, cols, element.size(), output.len()]]))
    }

    /// At most [`WIDTH`] of them.
    pub fn columns(&self, range: Range<usize>) -> Columns<'_> {
        fn padded<T: Copy>(all: &[T], range: &Range<usize>, usual: T) -> [T; WIDTH] {
            let (mut values, own) = ([usual; WIDTH], all.get(range.clone()).unwrap_or_default());
            values[..own.len()].copy_from_slice(own);
            values
        }
        assert!(range.end <= self.shape[1] && range.len() <= WIDTH);
        let Finish { offsets, scales, bias, .. } = self.steps;
        Columns {
            target: self,
            offsets: (!offsets.is_empty()).then(|| padded(offsets, &range, 0)),
            scales: padded(scales, &range, 1.0),
            bias: padded(bias, &range, 0.0),
            range,
        }
    }
}

impl Columns<'_> {
    /// Asks for what [`Columns::write`] will touch in a row.
    #[inline(always)]
    pub fn prefetch(&self, row: usize) {
        let Target { steps, start, shape: [_, cols], .. } = self.target;
        let (size, first) = (steps.encoding.element.size(), row * cols + self.range.start);
        (0..size).for_each(|line| prefetch(start.wrapping_add(first * size + line * WIDTH)));
    }

    /// # Safety
    /// No other thread may use these columns of the row.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, isa: crate::Isa, row: usize, sums: &[f32; WIDTH]) {
        let Target { steps, start, shape: [rows, cols], .. } = self.target;
        assert!(row < *rows);
        let (size, first) = (steps.encoding.element.size(), row * cols + self.range.start);
        // SAFETY: the row and the columns are in range, and the caller vouches that they are ours.
        let output =
            unsafe { slice::from_raw_parts_mut(start.add(first * size), self.range.len() * size) };
        let mut values = *sums;
        if let Some(offsets) = &self.offsets {
            zip(&mut values, offsets, |sum, it| it.wrapping_add_unsigned(sum.to_bits()) as f32);
        }
        zip(&mut values, &self.scales, |sum, scale| sum * scale);
        zip(&mut values, &self.bias, |sum, bias| sum + bias);
        if let Some((how, Encoding { element, scale, zero }, bytes)) = steps.other {
            let bytes =
                bytes.map(|it| &it[first * element.size()..][..self.range.len() * element.size()]);
            let mut others = element.read(simd, bytes.unwrap_or(output));
            map(&mut others, |it| (it - zero) * scale);
            match how {
                Combination::Add => zip(&mut values, &others, |sum, it| sum + it),
                Combination::Subtract => zip(&mut values, &others, |sum, it| sum - it),
                Combination::Multiply => zip(&mut values, &others, |sum, it| sum * it),
                Combination::Divide => zip(&mut values, &others, |sum, it| sum / it),
            }
        }
        let hard_sigmoid = |x: f32| clamp(x * (1.0 / 6.0) + 0.5, 0.0, 1.0);
        match steps.activation {
            Activation::Identity => {}
            Activation::Clamp(least, most) => map(&mut values, |x| clamp(x, least, most)),
            Activation::LeakyRelu(slope) => {
                map(&mut values, |x| if x < 0.0 { x * slope } else { x })
            }
            Activation::HardSigmoid => map(&mut values, hard_sigmoid),
            Activation::HardSwish => map(&mut values, |x| x * hard_sigmoid(x)),
            smooth => {
                // A copy, so that the values can otherwise stay in registers.
                let mut copy = values;
                activate_smoothly(isa, smooth, &mut copy);
                values = copy;
            }
        }
        if self.range.len() == WIDTH {
            steps.encoding.write(simd, &values, output);
        } else {
            let mut padded = [0; 4 * WIDTH];
            steps.encoding.write(simd, &values, &mut padded);
            output.copy_from_slice(&padded[..output.len()]);
        }
    }
}

/// For sums that another kernel has formed, with `cols` in a row.
pub fn finish(
    cpu: Cpu,
    (sums, element): (&[u8], Element),
    cols: usize,
    steps: Finish,
    output: &mut [u8],
) -> Result<(), Error> {
    const ROWS_AT_ONCE: usize = 32;
    let rows = (sums.len() / element.size()).checked_div(cols).unwrap_or(0);
    let target = Target::new(steps, [rows, cols], output)?;
    pool::for_each(pool::sized_for(cpu.pool, sums.len()), blocks(rows, ROWS_AT_ONCE), |(), rows| {
        for range in blocks(cols, WIDTH) {
            finish_rows(cpu.isa, cpu.isa, (sums, element), rows.clone(), &target.columns(range));
        }
        Ok(())
    })
}

dispatch! {
    fn finish_rows<S>(simd, same: crate::Isa, sums: (&[u8], Element), rows: Range<usize>, columns: &Columns) {
        let (Range { start, end }, (sums, element)) = (columns.range.clone(), sums);
        for row in rows {
            let own = &sums[row * columns.target.shape[1] * element.size()..];
            let values = element.read(simd, &own[start * element.size()..end * element.size()]);
            // SAFETY: each task of `finish` has rows of its own.
            unsafe { columns.write(simd, same, row, &values) };
        }
    }
}
