//! Matmuls. A few rows stream the right operand once; many rows are blocked and packed.
//!
//! Either operand can be the packed one, whichever costs less. Panels are made for one call, a block
//! at a time, so the weights stay in their mapping. An operand only has to say how it becomes rows
//! or panels: a convolution's windows, four-bit weights and f64 matrices are such operands.

pub(crate) mod blocked;
mod epilogue;
mod operand;
mod streamed;
mod tile;
mod word;

pub(crate) use epilogue::{Epilogue, write_transposed};
pub(crate) use operand::{Block, Operand, PACK_SPACE, Panels, Rows, Space, pack_lines};
pub(crate) use tile::{Ahead, GRAIN, Kernel, Start};
pub(crate) use word::Word;

use crate::matrix::{Matrix, MatrixMut};
use crate::{Batch, BatchMut, Cpu, Error, Float, pool};

/// `alpha * scales * (left × right) + beta * addend`
pub struct Matmul<'a> {
    /// `[batch, head, m, k]`
    pub left: Batch<'a>,
    /// `[batch, head, k, n]`
    pub right: Batch<'a>,
    /// The factor on the product.
    pub alpha: f32,
    /// A factor on each element of the product, which broadcasts to the output.
    pub scales: Option<Batch<'a>>,
    /// `beta`, and a term that broadcasts to the output. With a `beta` of 0 it is not read.
    pub addend: Option<(f32, Batch<'a>)>,
}

/// Multiplies into `output`, which is `[batch, head, m, n]`.
pub fn matmul(cpu: Cpu, operands: Matmul, output: BatchMut) -> Result<(), Error> {
    let Matmul { left, right, alpha, scales, addend } = operands;
    let shape @ [batches, heads, m, n] = output.shape();
    let k = left.shape()[3];
    if left.shape() != [batches, heads, m, k] || right.shape() != [batches, heads, k, n] {
        return Err(Error::Shapes(vec![left.shape(), right.shape(), shape]));
    }
    let addend = match addend {
        Some((beta, term)) => Some((beta, term.broadcast(shape)?)).filter(|_| beta != 0.0),
        None => None,
    };
    let scales = scales.map(|scales| scales.broadcast(shape)).transpose()?;
    let pool = pool::sized_for(cpu.pool, shape.into_iter().fold(k, usize::saturating_mul));
    let (across, within) = pool::split(pool, batches.saturating_mul(heads));
    pool::for_each(across, output.matrices(), |(), (index, output)| {
        let addend = addend.map(|(beta, term)| (beta, term.matrix(index)));
        let scales = scales.map(|scales| scales.matrix(index));
        let epilogue = Epilogue { alpha, scales, addend };
        let (left, right) = (left.matrix(index), right.matrix(index));
        multiply(Cpu { pool: within, ..cpu }, Terms { left, right, epilogue }, output)
    })
}

/// The exact product of `[1, 1, m, k]` and `[1, 1, k, n]` bytes, into `m` rows of `n` times `i32`.
pub fn integer_matmul(cpu: Cpu, [left, right]: [Batch; 2], output: &mut [u8]) -> Result<(), Error> {
    let ([.., m, k], [.., n]) = (left.shape(), right.shape());
    let fit = [left.shape(), right.shape()] == [[1, 1, m, k], [1, 1, k, n]]
        && [left.float(), right.float()] == [Float::I8; 2];
    let output = MatrixMut::of_words(output, [m, n]).filter(|_| fit);
    let output = output.ok_or_else(|| Error::Shapes(vec![left.shape(), right.shape()]))?;
    let cpu = Cpu { pool: pool::sized_for(cpu.pool, (m * n).saturating_mul(k)), ..cpu };
    let lines: [&dyn Operand; 2] = [&left.matrix([0, 0]), &right.matrix([0, 0]).transposed()];
    blocked::multiply(cpu, Word::for_integers(cpu.isa), (lines, k), Epilogue::PLAIN, output)
}

/// One matrix of a [`Matmul`].
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub epilogue: Epilogue<'a>,
}

impl<'a> Terms<'a> {
    pub(crate) fn scaled(alpha: f32, left: Matrix<'a>, right: Matrix<'a>) -> Self {
        Self { left, right, epilogue: Epilogue { alpha, ..Epilogue::PLAIN } }
    }

    fn transposed(self) -> Self {
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { left, right, epilogue: self.epilogue.transposed() }
    }
}

/// Computes `terms` into `output`. Their shapes must agree.
pub(crate) fn multiply(cpu: Cpu, terms: Terms, output: MatrixMut) -> Result<(), Error> {
    let (m, n) = (output.grid().rows, output.grid().cols);
    if streamed::suits(terms) {
        streamed::multiply(cpu, terms, output)
    } else if n < m && streamed::suits(terms.transposed()) {
        streamed::multiply(cpu, terms.transposed(), output.transposed())
    } else {
        let Terms { left, right, epilogue } = terms;
        let word = Word::for_floats(cpu.isa, [left.grid.float, right.grid.float]);
        blocked::multiply(
            cpu,
            word,
            ([&left, &right.transposed()], left.grid.cols),
            epilogue,
            output,
        )
    }
}
