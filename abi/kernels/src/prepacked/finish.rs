//! What a frozen layer does to its sums: scaling, a second operand, an activation and rounding.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::WIDTH;
use crate::float::specialize;
use crate::math::{erf, exp_of_negative, tanh};
use crate::matrix::blocks;
use crate::simd::{Integers, MAX_LANES, Simd, dispatch, prefetch};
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

/// So many vectors stay in registers, and share the cost of each choice among the steps.
pub(super) type Quad<S> = [<S as Simd>::Vector; 4];

/// Replaces each vector of a [`Quad`]. `$at` is the number of its first lane.
macro_rules! each {
    ($values:ident, |$at:pat_param, $value:pat_param| $new:expr) => {
        for vector in 0..4 {
            let ($at, $value) = (vector * S::LANES, $values[vector]);
            $values[vector] = $new;
        }
    };
}

impl Element {
    #[inline(always)]
    pub(super) fn size(self) -> usize {
        if let Self::Signed(float) = self { float.size() } else { 1 }
    }

    /// From the element `first` on.
    #[inline(always)]
    fn read<S: Simd>(self, simd: S, bytes: &[u8], first: usize) -> Quad<S> {
        let mut values = [simd.splat(0.0); 4];
        match self {
            Self::U8 => each!(values, |at, _| {
                let (bytes, mut lanes) = (&bytes[first + at..][..S::LANES], [0.0; MAX_LANES]);
                for lane in 0..S::LANES {
                    lanes[lane] = bytes[lane].into();
                }
                simd.load(&lanes)
            }),
            Self::Signed(float) => specialize!(float = float => {
                let bytes = &bytes[first * float.size()..][..4 * S::LANES * float.size()];
                each!(values, |at, _| simd.widen(float, &bytes[at * float.size()..]));
            }),
        }
        values
    }

    /// With at least [`WIDTH`] elements.
    #[inline(always)]
    fn padded<'a>(self, bytes: &'a [u8], room: &'a mut Option<[u8; 4 * WIDTH]>) -> &'a [u8] {
        if bytes.len() >= WIDTH * self.size() {
            return bytes;
        }
        let padded = room.insert([0; _]);
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }
}

impl Encoding {
    /// The elements are the values.
    pub fn plain(element: Element) -> Self {
        Self { element, scale: 1.0, zero: 0.0 }
    }

    #[inline(always)]
    fn write<S: Simd>(self, simd: S, values: Quad<S>, bytes: &mut [u8]) {
        /// Adding this rounds to an integer, which is then the low bits of the sum.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let least = match self.element {
            Element::U8 => 0.0,
            Element::Signed(Float::I8) => -128.0,
            Element::Signed(float) => {
                return specialize!(float = float => {
                    let bytes = &mut bytes[..4 * S::LANES * float.size()];
                    for (at, value) in values.into_iter().enumerate() {
                        simd.narrow(float, value, &mut bytes[at * S::LANES * float.size()..]);
                    }
                });
            }
        };
        let (factor, bytes) = (simd.splat(1.0 / self.scale), &mut bytes[..4 * S::LANES]);
        for at in 0..4 {
            let (level, mut lanes) =
                (simd.mul_add(values[at], factor, simd.splat(self.zero)), [0.0; MAX_LANES]);
            simd.store(
                simd.add(clamp(simd, level, least, least + 255.0), simd.splat(ROUNDER)),
                &mut lanes,
            );
            for lane in 0..S::LANES {
                bytes[at * S::LANES + lane] = lanes[lane].to_bits() as u8;
            }
        }
    }
}

/// A NaN passes through.
#[inline(always)]
fn clamp<S: Simd>(simd: S, value: S::Vector, least: f32, most: f32) -> S::Vector {
    simd.min(simd.splat(most), simd.max(simd.splat(least), value))
}

dispatch! {
    /// Those that are rare, or take so long that a call costs nothing.
    fn activate<S>(simd, activation: Activation, values: &mut [f32]) {
        let hard_sigmoid = |x: f32| (x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0);
        for lanes in values.as_chunks_mut::<16>().0 {
            let mut inner = *lanes;
            match activation {
                Activation::LeakyRelu(slope) => *lanes = inner.map(|x| if x < 0.0 { x * slope } else { x }),
                Activation::HardSigmoid => *lanes = inner.map(hard_sigmoid),
                Activation::HardSwish => *lanes = inner.map(|x| x * hard_sigmoid(x)),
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
#[repr(C, align(64))]
pub(super) struct Columns<'a> {
    scales: [f32; WIDTH],
    bias: [f32; WIDTH],
    /// The bits of integers.
    offsets: [f32; WIDTH],
    target: &'a Target<'a>,
    range: Range<usize>,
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
            offsets: bytemuck::cast(padded(offsets, &range, 0)),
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
        for line in [0, 1, 2, 3].map(|it| it * size / 4) {
            prefetch(start.wrapping_add(first * size + line * WIDTH));
        }
    }

    /// The values of some of a tile's sums, which may be integers.
    #[inline(always)]
    pub fn read<S: Integers>(&self, simd: S, sums: &[f32; WIDTH], first: usize) -> Quad<S> {
        let mut values = [simd.splat(0.0); 4];
        each!(values, |at, _| simd.load(&sums[first + at..]));
        if !self.target.steps.offsets.is_empty() {
            each!(values, |at, sum| simd
                .to_float(simd.add_words(sum, simd.load(&self.offsets[first + at..]))));
        }
        values
    }

    /// # Safety
    /// No other thread may use these columns of the row.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(
        &self,
        simd: S,
        isa: crate::Isa,
        row: usize,
        sums: impl Fn(usize) -> Quad<S>,
    ) {
        let Target { steps, start, shape: [rows, cols], .. } = self.target;
        assert!(row < *rows);
        let (size, first) = (steps.encoding.element.size(), row * cols + self.range.start);
        // SAFETY: the row and the columns are in range, and the caller vouches that they are ours.
        let output =
            unsafe { slice::from_raw_parts_mut(start.add(first * size), self.range.len() * size) };
        let (mut room, mut staged) = (None, None);
        let other = steps.other.map(|(how, encoding @ Encoding { element, .. }, bytes)| {
            let bytes =
                bytes.map(|it| &it[first * element.size()..][..self.range.len() * element.size()]);
            (how, encoding, bytes.map(|it| element.padded(it, &mut room)))
        });
        steps.encoding.element.padded(output, &mut staged);
        let target = staged.as_mut().map_or(&mut *output, |it| &mut it[..]);
        for first in (0..WIDTH / 4 / S::LANES).map(|it| it * 4 * S::LANES) {
            let (mut values, scales, bias) =
                (sums(first), &self.scales[first..], &self.bias[first..]);
            each!(values, |at, sum| simd.mul_add(
                sum,
                simd.load(&scales[at..]),
                simd.load(&bias[at..])
            ));
            if let Some((how, Encoding { element, scale, zero }, bytes)) = other {
                let mut others = element.read(simd, bytes.unwrap_or(target), first);
                each!(others, |_, it| simd.mul(simd.sub(it, simd.splat(zero)), simd.splat(scale)));
                match how {
                    Combination::Add => {
                        each!(values, |at, sum| simd.add(sum, others[at / S::LANES]))
                    }
                    Combination::Subtract => {
                        each!(values, |at, sum| simd.sub(sum, others[at / S::LANES]))
                    }
                    Combination::Multiply => {
                        each!(values, |at, sum| simd.mul(sum, others[at / S::LANES]))
                    }
                    Combination::Divide => {
                        each!(values, |at, sum| simd.div(sum, others[at / S::LANES]))
                    }
                }
            }
            match steps.activation {
                Activation::Identity => {}
                Activation::Clamp(least, most) => {
                    each!(values, |_, it| clamp(simd, it, least, most))
                }
                other => {
                    let mut lanes = [0.0; WIDTH];
                    for at in 0..4 {
                        simd.store(values[at], &mut lanes[at * S::LANES..]);
                    }
                    activate(isa, other, &mut lanes[..4 * S::LANES]);
                    each!(values, |at, _| simd.load(&lanes[at..]));
                }
            }
            steps.encoding.write(simd, values, &mut target[first * size..]);
        }
        staged.iter().for_each(|it| output.copy_from_slice(&it[..output.len()]));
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
            let mut room = None;
            let own = element.padded(&own[start * element.size()..end * element.size()], &mut room);
            // SAFETY: each task of `finish` has rows of its own.
            unsafe { columns.write(simd, same, row, #[inline(always)] |first| element.read(simd, own, first)) };
        }
    }
}
