//! Matmuls. A few rows stream the right operand once; many rows are blocked and packed.

mod blocked;
mod streamed;

use std::ops::Range;

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;
use crate::{Batch, BatchMut, Cpu, Error, pool};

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
        let (left, right) = (left.matrix(index), right.matrix(index));
        multiply(Cpu { pool: within, ..cpu }, Terms { left, right, alpha, scales, addend }, output)
    })
}

/// One matrix of a [`Matmul`].
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    left: Matrix<'a>,
    right: Matrix<'a>,
    alpha: f32,
    scales: Option<Matrix<'a>>,
    addend: Option<(f32, Matrix<'a>)>,
}

/// The most columns that a kernel finishes at once.
const STRIP: usize = 96;

impl<'a> Terms<'a> {
    pub(crate) fn scaled(alpha: f32, left: Matrix<'a>, right: Matrix<'a>) -> Self {
        Self { left, right, alpha, scales: None, addend: None }
    }

    pub(crate) fn plus(self, term: Option<Matrix<'a>>) -> Self {
        Self { addend: term.map(|term| (1.0, term)), ..self }
    }

    fn transposed(self) -> Self {
        let addend = self.addend.map(|(beta, term)| (beta, term.transposed()));
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { left, right, scales: self.scales.map(Matrix::transposed), addend, ..self }
    }

    /// The terms of some columns of the output.
    #[inline(always)]
    fn cols(self, range: Range<usize>) -> Self {
        let addend = self.addend.map(|(beta, term)| (beta, term.cols(range.clone())));
        let scales = self.scales.map(|scales| scales.cols(range.clone()));
        Self { right: self.right.cols(range), scales, addend, ..self }
    }

    /// The terms of some rows of the output.
    fn rows(self, range: Range<usize>) -> Self {
        self.transposed().cols(range).transposed()
    }

    /// Scales a row of at most [`STRIP`] sums, adds the addend and stores the result.
    #[inline(always)]
    fn finish_row<S: Simd>(self, simd: S, row: usize, sums: &mut [f32], output: &mut MatrixMut) {
        for sum in sums.iter_mut() {
            *sum *= self.alpha;
        }
        if let Some(scales) = self.scales {
            let mut factors = [0.0; STRIP];
            scales.widen_row(simd, row, &mut factors);
            for (sum, factor) in sums.iter_mut().zip(factors) {
                *sum *= factor;
            }
        }
        if let Some((beta, term)) = self.addend {
            let mut addends = [0.0; STRIP];
            term.widen_row(simd, row, &mut addends);
            for (sum, addend) in sums.iter_mut().zip(addends) {
                *sum += beta * addend;
            }
        }
        output.write_row(row, sums);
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
        blocked::multiply(cpu, terms, output)
    }
}
