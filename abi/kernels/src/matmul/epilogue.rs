//! From sums to results: scaling, adding, rounding and storing.

use std::ops::Range;

use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::simd::{MAX_LANES, Simd, dispatch};

/// `alpha * scales * sums + beta * addend`. With none of them, the sums' bits are kept.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a> {
    pub alpha: f32,
    pub scales: Option<Matrix<'a>>,
    pub addend: Option<(f32, Matrix<'a>)>,
}

impl<'a> Epilogue<'a> {
    pub const PLAIN: Self = Self { alpha: 1.0, scales: None, addend: None };

    /// The working space for writing rows of `cols` columns.
    pub const fn space(cols: usize) -> usize {
        (2 + MAX_LANES) * cols.next_multiple_of(MAX_LANES)
    }

    #[inline(always)]
    fn map(self, view: impl Fn(Matrix<'a>) -> Matrix<'a>) -> Self {
        let addend = self.addend.map(|(beta, term)| (beta, view(term)));
        Self { scales: self.scales.map(view), addend, ..self }
    }

    pub fn transposed(self) -> Self {
        self.map(Matrix::transposed)
    }

    /// That of some rows and columns of the output.
    #[inline(always)]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.map(|term| term.rows(rows.clone()).cols(cols.clone()))
    }

    /// Fills `output`. The rows of `sums` are `pitch` apart, padded to whole vectors, and used up.
    #[inline(always)]
    pub fn write<S: Simd>(
        self,
        simd: S,
        (sums, pitch): (&mut [f32], usize),
        space: &mut [f32],
        mut output: MatrixMut,
    ) {
        let (rows, cols) = (output.grid().rows, output.grid().cols);
        let is_plain = self.alpha == 1.0 && self.scales.is_none() && self.addend.is_none();
        let padded = cols.next_multiple_of(S::LANES);
        let (factors, addends) = space[..2 * padded].split_at_mut(padded);
        let factor = (self.alpha, self.scales, 1.0);
        let addend = self.addend.map_or((0.0, None, 0.0), |(beta, term)| (beta, Some(term), 0.0));
        for row in 0..rows {
            let sums = &mut sums[row * pitch..][..padded];
            if !is_plain {
                read_term(simd, factor, row, factors);
                read_term(simd, addend, row, addends);
                let terms = factors.chunks_exact(S::LANES).zip(addends.chunks_exact(S::LANES));
                for (sums, (factors, addends)) in sums.chunks_exact_mut(S::LANES).zip(terms) {
                    let result =
                        simd.mul_add(simd.load(sums), simd.load(factors), simd.load(addends));
                    simd.store(result, sums);
                }
            }
            output.write_row(simd, row, &sums[..cols]);
        }
    }
}

/// Puts `weight` times a row of `term`, or times `otherwise`, into `target`, unless the row before
/// left it there.
#[inline(always)]
fn read_term<S: Simd>(
    simd: S,
    (weight, term, otherwise): (f32, Option<Matrix>, f32),
    row: usize,
    target: &mut [f32],
) {
    if row > 0 && term.is_none_or(|term| term.grid.row_stride == 0) {
        return;
    }
    for lanes in target.chunks_exact_mut(S::LANES) {
        simd.store(simd.splat(weight * otherwise), lanes);
    }
    let Some(term) = term else { return };
    term.widen_row(simd, row, target);
    if weight != 1.0 {
        for lanes in target.chunks_exact_mut(S::LANES) {
            simd.store(simd.mul(simd.load(lanes), simd.splat(weight)), lanes);
        }
    }
}

dispatch! {
    /// [`Epilogue::write`]
    pub(crate) fn write<S>(simd, epilogue: &Epilogue, sums: (&mut [f32], usize), space: &mut [f32], output: MatrixMut) {
        epilogue.write(simd, sums, space, output);
    }
}

dispatch! {
    /// The same for sums that have a row for each column of the output, and rows up to whole vectors.
    pub(crate) fn write_transposed<S>(simd, epilogue: &Epilogue, sums: (&[f32], usize), space: &mut [f32], output: MatrixMut) {
        let ((sums, pitch), mut output) = (sums, output);
        let (rows, cols) = (output.grid().rows, output.grid().cols);
        let padded = cols.next_multiple_of(S::LANES);
        let (turned, space) = space.split_at_mut(S::LANES * padded);
        for some in blocks(rows, S::LANES) {
            for col in (0..cols).step_by(S::LANES) {
                simd.copy_transposed((&sums[col * pitch + some.start..], pitch), (&mut turned[col..], padded));
            }
            epilogue.block(some.clone(), 0..cols).write(simd, (turned, padded), space, output.rows(some));
        }
    }
}
