//! Matrix products. A few rows stream the right operand once; many rows are blocked and packed.

mod blocked;
mod streamed;

use std::ops::Range;

use crate::matrix::{Matrix, MatrixMut};
use crate::pool::{self, Serial};
use crate::simd::Simd;
use crate::{Batch, BatchMut, Cpu, Error};

/// `alpha * left × right + beta * addend`
pub struct Product<'a> {
    /// `[batch, head, m, k]`
    pub left: Batch<'a>,
    /// `[batch, head, k, n]`
    pub right: Batch<'a>,
    /// The factor on the product.
    pub alpha: f32,
    /// `beta`, and a term that broadcasts to the output. With a `beta` of 0 it is not read.
    pub addend: Option<(f32, Batch<'a>)>,
}

/// Computes `product` into `output`, which is `[batch, head, m, n]`.
pub fn matmul(cpu: Cpu, product: Product, output: BatchMut) -> Result<(), Error> {
    let Product { left, right, alpha, addend } = product;
    let shape @ [batches, heads, m, n] = output.shape();
    let k = left.shape()[3];
    if left.shape() != [batches, heads, m, k] || right.shape() != [batches, heads, k, n] {
        return Err(Error::Shapes(vec![left.shape(), right.shape(), shape]));
    }
    let addend = match addend {
        Some((beta, term)) => Some((beta, term.broadcast(shape)?)).filter(|_| beta != 0.0),
        None => None,
    };
    let pool = pool::sized_for(cpu.pool, shape.into_iter().fold(k, usize::saturating_mul));
    // Whole matrices make the better tasks, if there are enough to go round.
    let (across, within): (&dyn crate::Pool, &dyn crate::Pool) =
        if batches.saturating_mul(heads) >= 2 * pool.threads() {
            (pool, &Serial)
        } else {
            (&Serial, pool)
        };
    pool::for_each(across, output.matrices(), |(), (index, output)| {
        let addend = addend.map(|(beta, term)| (beta, term.matrix(index)));
        let terms = Terms { left: left.matrix(index), right: right.matrix(index), alpha, addend };
        multiply(Cpu { pool: within, ..cpu }, terms, output)
    })
}

/// One matrix of a [`Product`].
#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    left: Matrix<'a>,
    right: Matrix<'a>,
    alpha: f32,
    addend: Option<(f32, Matrix<'a>)>,
}

/// The most columns that a kernel finishes at once.
const STRIP: usize = 96;

impl<'a> Terms<'a> {
    pub(crate) fn scaled(alpha: f32, left: Matrix<'a>, right: Matrix<'a>) -> Self {
        Self { left, right, alpha, addend: None }
    }

    fn transposed(self) -> Self {
        let addend = self.addend.map(|(beta, term)| (beta, term.transposed()));
        Self { left: self.right.transposed(), right: self.left.transposed(), addend, ..self }
    }

    /// The terms of some columns of the output.
    #[inline(always)]
    fn cols(self, range: Range<usize>) -> Self {
        let addend = self.addend.map(|(beta, term)| (beta, term.cols(range.clone())));
        Self { right: self.right.cols(range), addend, ..self }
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
