//! Convolutions of up to three dimensions.
//!
//! A convolution is a matmul whose rows are gathered a few at a time, so the working memory does not
//! grow with the image.

mod depthwise;
mod signal;
mod window;

use signal::Signal;
use window::Window;

use crate::matmul::blocked::{self, Blocked};
use crate::matmul::{Epilogue, Kernel, Terms, Word, multiply};
use crate::{Batch, BatchMut, Cpu, Error, pool};

/// One spatial dimension.
#[derive(Clone, Copy, PartialEq, Eq)]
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
    pub fn source(self, transposed: bool, position: usize, tap: usize) -> Option<usize> {
        let source = if transposed {
            let spread = (position + self.padding).checked_sub(tap * self.dilation)?;
            spread.is_multiple_of(self.stride).then(|| spread / self.stride)?
        } else {
            (position * self.stride + tap * self.dilation).checked_sub(self.padding)?
        };
        (source < self.input).then_some(source)
    }
}

/// What a row of the weights holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    /// `tap × input channel`. It is fastest if the input's channels are innermost too.
    ChannelsLast,
    /// `input channel × tap`, for one axis that is not transposed. It is fastest if the positions of
    /// the input and the output are innermost.
    ChannelsFirst,
    /// `tap`. There is one group, and each output channel sees the input channel of its own number.
    Depthwise,
}

/// The operands. Positions and taps are counted over all axes, in row-major order.
pub struct Convolution<'a> {
    /// `[batch, group, position, input channel]`
    pub input: Batch<'a>,
    /// `[1, group, output channel, filter]`
    pub weights: Batch<'a>,
    /// `[1, group, 1, output channel]`
    pub bias: Option<Batch<'a>>,
    /// The spatial dimensions, outermost first.
    pub axes: [Axis; 3],
    /// Whether inputs are spread over the output, and not gathered into it.
    pub transposed: bool,
    /// The last dimension of the weights.
    pub filter: Filter,
}

/// Computes into `output`, which is `[batch, group, position, output channel]`.
pub fn convolution(cpu: Cpu, operands: Convolution, output: BatchMut) -> Result<(), Error> {
    let Convolution { input, weights, bias, axes, transposed, filter } = operands;
    let depthwise = filter == Filter::Depthwise;
    let shape @ [batches, groups, positions, channels] = output.shape();
    let count = |of: fn(Axis) -> usize| axes.map(of).into_iter().fold(1, usize::saturating_mul);
    let (taps, seen) = (count(|axis| axis.taps), input.shape()[3]);
    let depth = if depthwise { taps } else { taps.saturating_mul(seen) };
    if input.shape()[..3] != [batches, groups, count(|axis| axis.input)]
        || weights.shape() != [1, groups, channels, depth]
        || positions != count(|axis| axis.output)
        || depth == 0
        || (depthwise && (groups, seen) != (1, channels))
        || (filter == Filter::ChannelsFirst && (transposed || axes[..2] != [Axis::ABSENT; 2]))
    {
        return Err(Error::Shapes(vec![input.shape(), weights.shape(), shape]));
    }
    let bias = bias.map(|bias| bias.broadcast(shape)).transpose()?;
    let pool = pool::sized_for(cpu.pool, shape.into_iter().fold(depth, usize::saturating_mul));
    let (across, within) = pool::split(pool, batches.saturating_mul(groups));
    let is_pointwise =
        axes.iter().all(|it| (it.taps, it.stride, it.padding, it.input) == (1, 1, 0, it.output));
    let cpu = Cpu { pool: within, ..cpu };
    pool::for_each(across, output.matrices(), |(), (index, output)| {
        let (input, weights) = (input.matrix(index), weights.matrix([0, index[1]]));
        let (window, bias) = (Window { input, axes, transposed }, bias.map(|it| it.matrix(index)));
        let epilogue = Epilogue { addend: bias.map(|bias| (1.0, bias)), ..Epilogue::PLAIN };
        if depthwise {
            depthwise::convolve(cpu, window, weights.transposed(), bias, output)
        } else if is_pointwise {
            multiply(cpu, Terms { left: input, right: weights.transposed(), epilogue }, output)
        } else if filter == Filter::ChannelsFirst {
            let kernel = Kernel { isa: cpu.isa, word: Word::F32 };
            let columns = &Signal { input: input.transposed(), axis: axes[2] };
            let epilogue = epilogue.transposed();
            Blocked { kernel, rows: &weights, columns, depth, epilogue, is_transposed: false }
                .run(cpu, output.transposed())
        } else {
            let word = Word::for_floats(cpu.isa, [input.grid.float, weights.grid.float]);
            blocked::multiply(cpu, word, ([&window, &weights], depth), epilogue, output)
        }
    })
}
