//! Convolutions in which each channel has a filter of its own. Vector lanes run across channels.

use std::ops::Range;

use super::Window;
use crate::float::specialize;
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch};
use crate::{Cpu, Error, Float, pool};

/// The multiply-adds of a task.
const TASK_WORK: usize = 1 << 18;

/// `weights` has a row for each tap, and `bias` one row.
pub(super) fn convolve(
    cpu: Cpu,
    window: Window,
    weights: Matrix,
    bias: Option<Matrix>,
    output: MatrixMut,
) -> Result<(), Error> {
    let (taps, channels) = (weights.grid.rows, weights.grid.cols);
    let mut scratch = Scratch::default();
    let [wide_weights, wide_bias] = scratch.take_parts([taps * channels, channels])?;
    weights.widen(cpu.isa, wide_weights);
    match bias {
        Some(bias) => bias.rows(0..1).widen(cpu.isa, wide_bias),
        None => wide_bias.fill(0.0),
    }
    let filter = Filter { weights: wide_weights, bias: wide_bias };
    let tasks = output.row_blocks(TASK_WORK.div_ceil(taps * channels));
    pool::for_each(cpu.pool, tasks, |scratch: &mut Scratch, (positions, output)| {
        compute(cpu.isa, &window, filter, positions, scratch.take(channels)?, output);
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Filter<'a> {
    /// `[tap][channel]`
    weights: &'a [f32],
    bias: &'a [f32],
}

/// A tap's inputs and its weights, each with all the channels.
type Tap<'a> = (&'a [u8], &'a [f32]);

dispatch! {
    fn compute<S>(simd, window: &Window, filter: Filter, positions: Range<usize>, sums: &mut [f32], output: MatrixMut) {
        let (mut output, input, channels) = (output, window.input, filter.bias.len());
        let mut taps: Vec<Tap> = Vec::new();
        for (row, at) in window.coordinates(positions).enumerate() {
            taps.clear();
            window.runs(at, #[inline(always)] |run, source| {
                let Some(source) = source else { return };
                for (tap, position) in run.zip(source..) {
                    taps.push((&input.bytes[position * input.grid.row_stride..], &filter.weights[tap * channels..]));
                }
            });
            specialize!(float = input.grid.float => {
                let mut done = 0;
                if input.grid.has_dense_rows() {
                    done = weigh::<S, 4>(simd, float, &taps, filter.bias, done, sums);
                    done = weigh::<S, 2>(simd, float, &taps, filter.bias, done, sums);
                    done = weigh::<S, 1>(simd, float, &taps, filter.bias, done, sums);
                }
                for (channel, sum) in sums.iter_mut().enumerate().skip(done) {
                    let term = |(inputs, weights): &Tap| float.read(&inputs[channel * input.grid.col_stride..]) * weights[channel];
                    *sum = filter.bias[channel] + taps.iter().map(term).sum::<f32>();
                }
            });
            output.write_row(simd, row, sums);
        }
    }
}

/// Does the channels from `start` on, `VECTORS` vectors at a time, and returns where it stopped.
#[inline(always)]
fn weigh<S: Simd, const VECTORS: usize>(
    simd: S,
    float: Float,
    taps: &[Tap],
    bias: &[f32],
    mut start: usize,
    sums: &mut [f32],
) -> usize {
    let width = VECTORS * S::LANES;
    while start + width <= bias.len() {
        let mut vectors = [simd.splat(0.0); VECTORS];
        for (inputs, weights) in taps {
            let inputs = &inputs[start * float.size()..(start + width) * float.size()];
            let weights = &weights[start..start + width];
            for (at, sum) in vectors.iter_mut().enumerate() {
                let inputs = simd.widen(float, &inputs[at * S::LANES * float.size()..]);
                *sum = simd.mul_add(inputs, simd.load(&weights[at * S::LANES..]), *sum);
            }
        }
        for sum in vectors {
            simd.store(simd.add(sum, simd.load(&bias[start..])), &mut sums[start..]);
            start += S::LANES;
        }
    }
    start
}
