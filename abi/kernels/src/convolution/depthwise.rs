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

/// Where a tap's inputs lie, in bytes after the window's corner, and where its weights do.
type Tap = [usize; 2];

dispatch! {
    fn compute<S>(simd, window: &Window, filter: Filter, positions: Range<usize>, sums: &mut [f32], output: MatrixMut) {
        let (mut output, Matrix { bytes, grid }, channels) = (output, window.input, filter.bias.len());
        // They are found again only at the edges.
        let (mut taps, mut are_inner) = (Vec::<Tap>::new(), false);
        for (row, at) in window.coordinates(positions).enumerate() {
            let corner = window.inner_corner(at);
            if corner.is_none() || !are_inner {
                find_taps(window, at, corner.unwrap_or(0), &mut taps);
                are_inner = corner.is_some();
            }
            let inputs = &bytes[corner.unwrap_or(0) * grid.row_stride..];
            specialize!(float = grid.float => {
                let mut done = 0;
                if grid.has_dense_rows() {
                    done = weigh::<S, 4>(simd, (float, inputs), &taps, filter, done, sums);
                    done = weigh::<S, 2>(simd, (float, inputs), &taps, filter, done, sums);
                    done = weigh::<S, 1>(simd, (float, inputs), &taps, filter, done, sums);
                }
                for channel in done..channels {
                    let term = |[input, weight]: &Tap| float.read(&inputs[input + channel * grid.col_stride..]) * filter.weights[weight + channel];
                    sums[channel] = filter.bias[channel] + taps.iter().map(term).sum::<f32>();
                }
            });
            output.write_row(simd, row, sums);
        }
    }
}

fn find_taps(window: &Window, at: [usize; 3], corner: usize, taps: &mut Vec<Tap>) {
    let grid = window.input.grid;
    taps.clear();
    window.runs(at, |run, source| {
        let Some(source) = source else { return };
        taps.extend(
            run.zip(source - corner..)
                .map(|(tap, position)| [position * grid.row_stride, tap * grid.cols]),
        );
    });
}

/// Does the channels from `start` on, `VECTORS` vectors at a time, and returns where it stopped.
#[inline(always)]
fn weigh<S: Simd, const VECTORS: usize>(
    simd: S,
    (float, inputs): (Float, &[u8]),
    taps: &[Tap],
    Filter { weights, bias }: Filter,
    mut start: usize,
    sums: &mut [f32],
) -> usize {
    let width = VECTORS * S::LANES;
    while start + width <= bias.len() {
        let (inputs, weights) =
            (inputs.get(start * float.size()..).unwrap_or_default(), &weights[start..]);
        let mut vectors = [simd.splat(0.0); VECTORS];
        for &[input, weight] in taps {
            let (inputs, weights) =
                (&inputs[input..][..width * float.size()], &weights[weight..][..width]);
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
