//! Convolutions and linear layers whose weights oneDNN has packed, read where they lie.
//!
//! All its layouts for them put a vector of outputs side by side, with four bytes for each: one
//! `f32`, or the weights of two or four channels. So a list of offsets describes any of them.

mod finish;
mod input;
mod tile;

use std::ops::Range;

use finish::Target;
pub use finish::{Activation, Combination, Element, Encoding, Finish, finish};
use input::Image;
use tile::Strip;

use crate::matrix::blocks;
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Support};
use crate::{Axis, Cpu, Error, Float, Isa, pool};

/// The outputs that are finished together.
const WIDTH: usize = 64;
/// The most rows of a tile.
const HEIGHT: usize = 6;
/// Of a task.
const MOST_ROWS: usize = 34 * HEIGHT;
/// The weights of so many steps stay in the first-level cache.
const MOST_STEPS: usize = 96;

/// A weight's offset, in elements, is the sum of those of its group, output, channel and tap.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Prepacked<'a> {
    pub bytes: &'a [u8],
    pub float: Float,
    pub groups: &'a [usize],
    pub outputs: &'a [usize],
    pub channels: &'a [usize],
    pub taps: &'a [usize],
}

/// How a word of weights meets the input.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    F32,
    /// Two weights, and two inputs in `f32`.
    Bf16,
    /// Four weights, and four unsigned bytes.
    Vnni,
    /// Four weights, and the even and then the odd inputs in `i16`.
    Halves,
}

impl Form {
    fn channels(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
            Self::Vnni | Self::Halves => 4,
        }
    }

    /// Of the input.
    fn step_bytes(self) -> usize {
        if matches!(self, Self::F32 | Self::Vnni) { 4 } else { 8 }
    }
}

impl Prepacked<'_> {
    /// Whether [`prepacked_convolution`] can read it.
    pub fn is_readable(&self, isa: Isa) -> bool {
        self.readable_with(isa).is_some()
    }

    /// The exporter's CPU may have had narrower vectors.
    fn readable_with(&self, best: Isa) -> Option<(Isa, Form)> {
        let narrower = [Isa::avx2().map(Isa::with_dot_products), Some(Isa::portable())];
        let narrower = narrower.into_iter().flatten().filter(|it| it.lanes() < best.lanes());
        let best = if best.vnni == Support::Modelled {
            Isa { vnni: best.vnni, ..Isa::portable() }
        } else {
            best
        };
        let isa = [best].into_iter().chain(narrower).find(|it| self.has_vectors(it.lanes()))?;
        let form = match self.float {
            Float::F32 => Form::F32,
            Float::Bf16 => Form::Bf16,
            Float::I8 if isa.has_vnni() => Form::Vnni,
            Float::I8 => Form::Halves,
            Float::F16 => return None,
        };
        Some((isa, form))
    }

    /// Also the last vector must lie in the bytes, though only some of its lanes may count.
    fn has_vectors(&self, lanes: usize) -> bool {
        let (size, per_word) = (self.float.size(), 4 / self.float.size());
        let are_runs = |offsets: &[usize], len, step| {
            offsets.chunks(len).all(|run| (0..).zip(run).all(|(at, &it)| it == run[0] + at * step))
        };
        let lists =
            [(self.groups, 1), (self.outputs, lanes), (self.channels, per_word), (self.taps, 1)];
        let last: Option<usize> = lists.iter().map(|(it, len)| it.iter().step_by(*len).max()).sum();
        are_runs(self.outputs, lanes, per_word)
            && are_runs(self.channels, per_word, 1)
            && last
                .is_some_and(|it| it * size + 4 * lanes <= self.bytes.len().min(u32::MAX as usize))
    }
}

/// The input and the output are `[batch, position, channel]`, with no gaps. Integers are summed as
/// unsigned bytes: `padding` is one, and a signed input counts as 128 more.
pub fn prepacked_convolution(
    cpu: Cpu,
    (input, element, padding): (&[u8], Element, u8),
    weights: Prepacked,
    (axes, transposed): ([Axis; 3], bool),
    steps: Finish,
    output: &mut [u8],
) -> Result<(), Error> {
    let count = |of: fn(Axis) -> usize| axes.map(of).into_iter().fold(1, usize::saturating_mul);
    let (groups, made, seen) =
        (weights.groups.len(), weights.outputs.len(), weights.channels.len());
    let image_bytes = count(|it| it.input).saturating_mul(groups * seen * element.size());
    let refusal = || Error::Shapes(vec![[input.len(), groups, made, seen]]);
    let (isa, form) = weights.readable_with(cpu.isa).ok_or_else(refusal)?;
    let batches = input.len().checked_div(image_bytes).ok_or_else(refusal)?;
    let is_alike = element == Element::Signed(weights.float)
        || (element, weights.float) == (Element::U8, Float::I8);
    if !is_alike || weights.taps.len() != count(|it| it.taps) || output.is_empty() {
        return Err(refusal());
    }
    let rows = batches.saturating_mul(count(|it| it.output));
    let target = Target::new(steps, [rows, groups * made], output)?;
    let (extents, mut scratch) = (axes.map(|it| it.input), Scratch::default());
    let image =
        Image { bytes: input, batches, extents, groups, group_bytes: seen * element.size() };
    let image = image.prepared(cpu, (element, form, padding), (axes, transposed), &mut scratch)?;
    let layer =
        Layer::new(isa, form, image, weights, (axes, transposed), target).ok_or_else(refusal)?;

    let pool = pool::sized_for(cpu.pool, (rows * groups * made).saturating_mul(layer.steps.len()));
    let (strips, enough) = (groups * made.div_ceil(WIDTH), 8 * pool.threads() - 7);
    let parts = rows.div_ceil(MOST_ROWS).max(pool.threads().div_ceil(strips));
    let (height, width) =
        (rows.div_ceil(parts).next_multiple_of(HEIGHT), (parts * strips / enough).clamp(1, strips));
    let tasks = blocks(rows, height)
        .flat_map(|rows| blocks(strips, width).map(move |it| (rows.clone(), it)));
    pool::for_each(pool, tasks, |scratch, (rows, strips)| layer.compute(rows, strips, scratch))
}

/// A convolution whose windows and steps are known to stay in their bytes.
struct Layer<'a> {
    isa: Isa,
    form: Form,
    image: Image<'a>,
    weights: Prepacked<'a>,
    /// The output's size along each axis, and the bytes from one window to the next.
    axes: [[usize; 2]; 3],
    steps: Vec<[u32; 2]>,
    target: Target<'a>,
}

impl<'a> Layer<'a> {
    fn new(
        isa: Isa,
        form: Form,
        image: Image<'a>,
        weights: Prepacked<'a>,
        (axes, transposed): ([Axis; 3], bool),
        target: Target<'a>,
    ) -> Option<Self> {
        let (strides, stride) =
            (image.strides(), |it: Axis| if transposed { 1 } else { it.stride });
        let reach = |it: Axis| {
            (it.output - 1)
                .checked_mul(stride(it))?
                .checked_add((it.taps - 1).checked_mul(it.dilation)?)
        };
        (0..3).all(|at| reach(axes[at]).is_some_and(|it| it < image.extents[at])).then_some(())?;
        let mut steps = Vec::with_capacity(weights.taps.len() * weights.channels.len());
        for (mut tap, first_weight) in weights.taps.iter().enumerate() {
            let mut first = 0;
            for (axis, stride) in axes.iter().zip(strides).rev() {
                let own =
                    if transposed { axis.taps - 1 - tap % axis.taps } else { tap % axis.taps };
                (first, tap) = (first + own * axis.dilation * stride, tap / axis.taps);
            }
            u32::try_from(first + image.group_bytes).ok()?;
            let channels = weights.channels.iter().step_by(form.channels()).enumerate();
            steps.extend(channels.map(|(at, channel)| {
                [first + at * form.step_bytes(), (first_weight + channel) * weights.float.size()]
                    .map(|it| it as u32)
            }));
        }
        let axes = [0, 1, 2].map(|at| [axes[at].output, stride(axes[at]) * strides[at]]);
        Some(Self { isa, form, image, weights, axes, steps, target })
    }

    /// Where the window of each of these rows of the output starts.
    fn windows(&self, rows: Range<usize>) -> Vec<usize> {
        let [planes, lines, [cols, step]] = self.axes;
        let batches = [self.image.batches, self.image.extents[0] * self.image.strides()[0]];
        let mut windows = Vec::with_capacity(rows.len());
        for line in rows.start / cols..rows.end.div_ceil(cols) {
            let (first, _) =
                [lines, planes, batches].iter().fold((0, line), |(first, rest), [len, step]| {
                    (first + rest % len * step, rest / len)
                });
            let own = rows.start.saturating_sub(line * cols)..cols.min(rows.end - line * cols);
            windows.extend(own.map(|col| first + col * step));
        }
        windows
    }

    /// A strip's group, and its outputs in that.
    fn outputs(&self, strip: usize) -> (usize, Range<usize>) {
        let made = self.weights.outputs.len();
        let first = strip % made.div_ceil(WIDTH) * WIDTH;
        (strip / made.div_ceil(WIDTH) % self.weights.groups.len(), first..made.min(first + WIDTH))
    }

    /// The weights of every `lanes`th output of a strip. The last of those repeats.
    fn vectors<const N: usize>(&self, strip: usize, lanes: usize) -> [*const u8; N] {
        let (Prepacked { bytes, float, groups, outputs, .. }, (group, own)) =
            (self.weights, self.outputs(strip));
        let last = (own.len() - 1) / lanes;
        std::array::from_fn(|at| {
            let first = groups[group] + outputs[own.start + at.min(last) * lanes];
            bytes.as_ptr().wrapping_add(first * float.size())
        })
    }

    fn compute(
        &self,
        rows: Range<usize>,
        strips: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let (Self { isa, form, steps, .. }, windows) = (self, self.windows(rows.clone()));
        let sums = scratch.take(rows.len() * WIDTH)?.as_chunks_mut().0;
        let part_len = steps.len().div_ceil(steps.len().div_ceil(MOST_STEPS));
        for strip in strips {
            let (group, own) = self.outputs(strip);
            let first = group * self.weights.outputs.len();
            let columns = self.target.columns(first + own.start..first + own.end);
            let vectors = self.vectors::<MAX_LANES>(strip, isa.lanes());
            for part in blocks(steps.len(), part_len) {
                let is_last = part.end == steps.len();
                let skip = (steps[part.end % steps.len()][1] as usize)
                    .wrapping_sub(steps[part.start][1] as usize);
                let strip = Strip {
                    isa: *isa,
                    form: *form,
                    input: self.image.bytes[group * self.image.group_bytes..].as_ptr(),
                    windows: &windows,
                    rows: rows.clone(),
                    vectors: &vectors,
                    vector_count: own.len().div_ceil(isa.lanes()),
                    ahead: self
                        .vectors(strip + usize::from(is_last), MAX_LANES)
                        .map(|it| it.wrapping_add(skip)),
                    is_first: part.start == 0,
                    steps: &steps[part],
                    sums,
                    columns: is_last.then_some(&columns),
                };
                // SAFETY: `new` and `has_vectors` have checked the steps, and tasks do not overlap.
                unsafe { tile::multiply(strip) };
            }
        }
        Ok(())
    }
}
