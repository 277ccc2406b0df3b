//! From sums to results: scaling, adding, rounding and storing.

use std::ops::Range;

use crate::Float;
use crate::float::specialize;
use crate::matrix::{Grid, Matrix, MatrixMut, blocks};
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

    /// Where the sums must start, if tiles can then leave them in `output` as they are.
    pub fn as_start(self, output: Grid) -> Option<Option<Matrix<'a>>> {
        let is_dense_f32 = |grid: Grid| grid.float == Float::F32 && grid.col_stride == 4;
        let is_plain = self.alpha == 1.0 && self.scales.is_none() && is_dense_f32(output);
        let can_start =
            self.addend.is_none_or(|(beta, term)| beta == 1.0 && is_dense_f32(term.grid));
        (is_plain && can_start).then_some(self.addend.map(|(_, term)| term))
    }

    /// A row's factors and addends, each in half of `space`, which has those of the row before.
    #[inline(always)]
    fn read_row<S: Simd>(self, simd: S, row: usize, space: &mut [f32]) -> Option<[&[f32]; 2]> {
        if self.alpha == 1.0 && self.scales.is_none() && self.addend.is_none() {
            return None;
        }
        let (factors, addends) = space.split_at_mut(space.len() / 2);
        read_term(simd, (self.alpha, self.scales, 1.0), row, factors);
        let (beta, term) = self.addend.unzip();
        read_term(simd, (beta.unwrap_or(0.0), term, 0.0), row, addends);
        Some([factors, addends])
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
        let padded = cols.next_multiple_of(S::LANES);
        for row in 0..rows {
            let sums = &mut sums[row * pitch..][..padded];
            if let Some([factors, addends]) = self.read_row(simd, row, &mut space[..2 * padded]) {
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
        let is_by_column = |term: Matrix| term.grid.row_stride == 0;
        if cols == padded && output.grid().has_dense_rows() && epilogue.scales.is_none_or(is_by_column) && epilogue.addend.is_none_or(|(_, it)| is_by_column(it)) {
            let terms = epilogue.read_row(simd, 0, &mut space[..2 * padded]);
            return specialize!(float = output.grid().float => transpose_into(simd, float, (sums, pitch), terms, output));
        }
        let (turned, space) = space.split_at_mut(S::LANES * padded);
        for some in blocks(rows, S::LANES) {
            for col in (0..cols).step_by(S::LANES) {
                let square = simd.load_transposed(&sums[col * pitch + some.start..], pitch);
                for (row, &vector) in square[..S::LANES].iter().enumerate() {
                    simd.store(vector, &mut turned[row * padded + col..]);
                }
            }
            epilogue.block(some.clone(), 0..cols).write(simd, (turned, padded), space, output.rows(some));
        }
    }
}

/// Writes each square from the registers. `terms` are each column's factor and addend.
#[inline(always)]
fn transpose_into<S: Simd>(
    simd: S,
    float: Float,
    (sums, pitch): (&[f32], usize),
    terms: Option<[&[f32]; 2]>,
    mut output: MatrixMut,
) {
    let Grid { rows, cols, row_stride, .. } = output.grid();
    assert!(
        output.grid().float == float
            && output.grid().has_dense_rows()
            && cols.is_multiple_of(S::LANES)
    );
    for some in blocks(rows, S::LANES) {
        let first = output.rows(some.clone()).address();
        for col in (0..cols).step_by(S::LANES) {
            let mut square = simd.load_transposed(&sums[col * pitch + some.start..], pitch);
            if let Some([factors, addends]) = terms {
                let (factors, addends) = (simd.load(&factors[col..]), simd.load(&addends[col..]));
                for sums in &mut square[..S::LANES] {
                    *sums = simd.mul_add(*sums, factors, addends);
                }
            }
            for (row, &results) in square[..S::LANES].iter().enumerate() {
                if row < some.len() {
                    let start = first.wrapping_add(row * row_stride + col * float.size());
                    // SAFETY: the row is one of the output's, dense, and has these columns.
                    simd.narrow(float, results, unsafe {
                        std::slice::from_raw_parts_mut(start, S::LANES * float.size())
                    });
                }
            }
        }
    }
}
