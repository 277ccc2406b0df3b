//! Convolutions of up to three dimensions, on inputs whose channels are innermost.
//!
//! Each task gathers the patches under a block of output positions and multiplies them with the
//! weights, so the working memory does not grow with the image.

use std::array;
use std::ops::Range;

use crate::matmul::{Terms, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::dispatch;
use crate::{Batch, BatchMut, Cpu, Error, pool};

/// As many as a matmul packs at once.
const BLOCK_POSITIONS: usize = 128;

/// One spatial dimension.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names are torch's")]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// Stands in for a dimension that the operands do not have.
    pub const ABSENT: Self =
        Self { input: 1, output: 1, taps: 1, stride: 1, padding: 0, dilation: 1 };

    /// The input position that a tap brings to an output position, unless that is padding.
    #[inline(always)]
    fn source(self, transposed: bool, position: usize, tap: usize) -> Option<usize> {
        let source = if transposed {
            let spread = (position + self.padding).checked_sub(tap * self.dilation)?;
            spread.is_multiple_of(self.stride).then(|| spread / self.stride)?
        } else {
            (position * self.stride + tap * self.dilation).checked_sub(self.padding)?
        };
        (source < self.input).then_some(source)
    }
}

/// The operands. Positions and taps are counted over all axes, in row-major order.
pub struct Convolution<'a> {
    /// `[batch, group, position, input channel]`
    pub input: Batch<'a>,
    /// `[1, group, output channel, tap × input channel]`, or if `depthwise`, `[1, 1, channel, tap]`.
    pub weights: Batch<'a>,
    /// `[1, group, 1, output channel]`
    pub bias: Option<Batch<'a>>,
    /// The spatial dimensions, outermost first.
    pub axes: [Axis; 3],
    /// Whether inputs are spread over the output, and not gathered into it.
    pub transposed: bool,
    /// Whether each output channel sees only the input channel of its own number.
    pub depthwise: bool,
}

/// Computes into `output`, which is `[batch, group, position, output channel]`.
pub fn convolution(cpu: Cpu, operands: Convolution, output: BatchMut) -> Result<(), Error> {
    let Convolution { input, weights, bias, axes, transposed, depthwise } = operands;
    let shape @ [batches, groups, positions, channels] = output.shape();
    let count = |of: fn(Axis) -> usize| axes.map(of).into_iter().fold(1, usize::saturating_mul);
    let (taps, seen) = (count(|axis| axis.taps), input.shape()[3]);
    let depth = if depthwise { taps } else { taps.saturating_mul(seen) };
    if input.shape()[..3] != [batches, groups, count(|axis| axis.input)]
        || weights.shape() != [1, groups, channels, depth]
        || positions != count(|axis| axis.output)
        || depth == 0
        || (depthwise && (groups, seen) != (1, channels))
    {
        return Err(Error::Shapes(vec![input.shape(), weights.shape(), shape]));
    }
    let bias = bias.map(|bias| bias.broadcast(shape)).transpose()?;
    let pool = pool::sized_for(cpu.pool, shape.into_iter().fold(depth, usize::saturating_mul));
    let (across, within) =
        pool::split(pool, batches * groups * positions.div_ceil(BLOCK_POSITIONS));
    let blocks = output.matrices().flat_map(|(index, output)| {
        output.row_blocks(BLOCK_POSITIONS).map(move |(rows, output)| (index, rows, output))
    });
    pool::for_each(across, blocks, |scratch: &mut Scratch, (index, rows, output)| {
        let weights = weights.matrix([0, index[1]]).transposed();
        let bias = bias.map(|bias| bias.matrix(index).rows(rows.clone()));
        let window = Window { input: input.matrix(index), axes, transposed };
        if depthwise {
            let space = scratch.take((taps + 2).saturating_mul(channels))?;
            weigh_channels(cpu.isa, window, rows, weights, bias, space, output);
            return Ok(());
        }
        let patches = scratch.take(rows.len().saturating_mul(depth))?;
        gather(cpu.isa, window, rows, patches);
        let terms = Terms::scaled(1.0, Matrix::from_f32(patches, depth), weights).plus(bias);
        multiply(Cpu { pool: within, ..cpu }, terms, output)
    })
}

#[derive(Clone, Copy)]
struct Window<'a> {
    input: Matrix<'a>,
    axes: [Axis; 3],
    transposed: bool,
}

impl Window<'_> {
    /// For each tap in turn, the row of the input that it brings to an output position.
    #[inline(always)]
    fn sources(self, position: usize) -> impl Iterator<Item = Option<usize>> {
        let Self { axes: axes @ [_, rows, cols], transposed, .. } = self;
        let line = position / cols.output;
        let at = [line / rows.output, line % rows.output, position % cols.output];
        let mut taps = [0; 3];
        (0..axes.iter().map(|axis| axis.taps).product()).map(move |_| {
            let [plane, row, col] =
                array::from_fn(|axis| axes[axis].source(transposed, at[axis], taps[axis]));
            for (tap, axis) in taps.iter_mut().zip(axes).rev() {
                *tap += 1;
                if *tap < axis.taps {
                    break;
                }
                *tap = 0;
            }
            Some((plane? * rows.input + row?) * cols.input + col?)
        })
    }
}

dispatch! {
    fn gather<S>(simd, window: Window, positions: Range<usize>, patches: &mut [f32]) {
        let mut parts = patches.chunks_exact_mut(window.input.grid.cols);
        for position in positions {
            for (source, part) in window.sources(position).zip(&mut parts) {
                match source {
                    Some(row) => window.input.widen_row(simd, row, part),
                    None => part.fill(0.0),
                }
            }
        }
    }
}

dispatch! {
    /// `weights` has a row for each tap, and `space` has room for those and two more.
    fn weigh_channels<S>(
        simd,
        window: Window,
        positions: Range<usize>,
        weights: Matrix,
        bias: Option<Matrix>,
        space: &mut [f32],
        output: MatrixMut,
    ) {
        let (mut output, channels) = (output, weights.grid.cols);
        let (sums, space) = space.split_at_mut(channels);
        let (values, taps) = space.split_at_mut(channels);
        for (tap, target) in taps.chunks_exact_mut(channels).enumerate() {
            weights.widen_row(simd, tap, target);
        }
        for (row, position) in positions.enumerate() {
            match bias {
                Some(bias) => bias.widen_row(simd, row, sums),
                None => sums.fill(0.0),
            }
            for (source, weights) in window.sources(position).zip(taps.chunks_exact(channels)) {
                let Some(source) = source else { continue };
                window.input.widen_row(simd, source, values);
                for ((sum, value), weight) in sums.iter_mut().zip(&*values).zip(weights) {
                    *sum += value * weight;
                }
            }
            output.write_row(row, sums);
        }
    }
}
