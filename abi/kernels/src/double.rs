//! Matmuls in `f64`. To the blocked matmul, each column is two columns of words, which it only moves.

use bytemuck::cast_slice_mut;

use crate::matmul::blocked::Blocked;
use crate::matmul::{Ahead, Block, Epilogue, Kernel, Panels, Rows, Space, Word};
use crate::matrix::{Grid, Matrix, MatrixMut};
use crate::simd::{CACHE_LINE, MAX_LANES, dispatch, prefetch_far};
use crate::{Cpu, Error, Float, pool};

/// A matrix at any address and any strides, which are in elements.
#[derive(Clone, Copy)]
pub struct DoubleMatrix<'a> {
    /// From the first element on.
    pub bytes: &'a [u8],
    /// The rows and the columns.
    pub shape: [usize; 2],
    /// The step of each.
    pub strides: [usize; 2],
}

impl<'a> DoubleMatrix<'a> {
    /// The same with no stride that is never taken, if it has this shape and lies in its bytes.
    fn checked(self, shape: [usize; 2]) -> Option<Self> {
        let strides = [0, 1].map(|at| if shape[at] > 1 { self.strides[at] } else { 0 });
        let reach = |at: usize| shape[at].checked_sub(1)?.checked_mul(strides[at]);
        let fits = reach(0)?.checked_add(reach(1)?)? < self.bytes.len() / 8;
        (fits && self.shape == shape).then_some(Self { strides, ..self })
    }

    /// The first word of each element.
    fn words(self) -> Matrix<'a> {
        let ([rows, cols], [row_stride, col_stride]) = (self.shape, self.strides.map(|it| 8 * it));
        Matrix {
            bytes: self.bytes,
            grid: Grid { float: Float::F32, rows, cols, row_stride, col_stride },
        }
    }

    #[inline(always)]
    fn get(self, row: usize, col: usize) -> [u8; 8] {
        self.bytes.as_chunks().0[row * self.strides[0] + col * self.strides[1]]
    }
}

/// `output = alpha * left × right + beta * addend`, where the output is row-major. No size may be 0.
pub fn double_matmul(
    cpu: Cpu,
    [left, right]: [DoubleMatrix; 2],
    alpha: f64,
    addend: Option<(f64, DoubleMatrix)>,
    output: &mut [u8],
) -> Result<(), Error> {
    const ROWS_AT_ONCE: usize = 16;
    let ([m, k], [right_rows, n]) = (left.shape, right.shape);
    let refusal = || Error::Shapes(vec![[1, 1, m, k], [1, 1, right_rows, n]]);
    let (left, right) = left.checked([m, k]).zip(right.checked([k, n])).ok_or_else(refusal)?;
    let addend = addend
        .map(|(beta, term)| Ok((beta, term.checked([m, n]).ok_or_else(refusal)?)))
        .transpose()?;
    let cpu = Cpu { pool: pool::sized_for(cpu.pool, m.saturating_mul(k).saturating_mul(n)), ..cpu };
    let kernel = Kernel { isa: cpu.isa, word: Word::F64 };
    let blocked = Blocked {
        kernel,
        rows: &left,
        columns: &right,
        depth: k,
        epilogue: Epilogue::PLAIN,
        is_transposed: false,
    };
    blocked.run(cpu, MatrixMut::of_words(output, [m, n.saturating_mul(2)]).ok_or_else(refusal)?)?;
    if alpha == 1.0 && addend.is_none() {
        return Ok(());
    }
    let tasks = output.as_chunks_mut().0.chunks_mut(ROWS_AT_ONCE * n).enumerate();
    pool::for_each(cpu.pool, tasks, |(), (number, sums)| {
        for (row, sums) in (number * ROWS_AT_ONCE..).zip(sums.chunks_exact_mut(n)) {
            finish_row(cpu.isa, alpha, addend, row, sums);
        }
        Ok(())
    })
}

dispatch! {
    fn finish_row<S>(_simd, alpha: f64, addend: Option<(f64, DoubleMatrix)>, row: usize, sums: &mut [[u8; 8]]) {
        let finish = |sum: &mut [u8; 8], beta: f64, term: [u8; 8]| {
            *sum = (alpha * f64::from_le_bytes(*sum) + beta * f64::from_le_bytes(term)).to_le_bytes();
        };
        match addend {
            Some((beta, term)) if term.strides[1] == 1 => {
                let terms = &term.bytes.as_chunks().0[row * term.strides[0]..];
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| finish(sum, beta, term));
            }
            Some((beta, term)) => (0..).zip(sums).for_each(|(col, sum)| finish(sum, beta, term.get(row, col))),
            None => sums.iter_mut().for_each(|sum| finish(sum, 0.0, [0; 8])),
        }
    }
}

impl Rows for DoubleMatrix<'_> {
    fn words<'a>(&'a self, _: Kernel, block: Block, _: Space<'a>) -> Matrix<'a> {
        DoubleMatrix::words(*self).rows(block.lines).cols(block.depth)
    }

    fn ahead(&self, Block { lines, depth }: Block) -> Ahead {
        let all = DoubleMatrix::words(*self);
        let grid =
            Grid { cols: 2 * all.grid.cols, col_stride: all.grid.col_stride / 2, ..all.grid };
        Matrix { grid, ..all }.ahead(Block { lines, depth: 2 * depth.start..2 * depth.end })
    }
}

impl Panels for DoubleMatrix<'_> {
    fn pack(&self, kernel: Kernel, block: Block, _: &mut [f32], panel: &mut [f32]) {
        pack(kernel.isa, *self, block, panel);
    }
}

dispatch! {
    fn pack<S>(simd, right: DoubleMatrix, block: Block, panel: &mut [f32]) {
        let (first, cols, depth) = (block.lines.start / 2, block.lines.len() / 2, block.depth);
        let (width, across) = (block.lines.len().next_multiple_of(S::LANES), S::LANES / 2);
        let whole = if right.strides[0] == 1 { depth.len() - depth.len() % across } else { 0 };
        for col in (0..width / 2).step_by(across) {
            let mut columns = [right.bytes; MAX_LANES / 2];
            for (at, column) in columns[..across].iter_mut().enumerate() {
                *column = &right.bytes[8 * ((first + (col + at).min(cols - 1)) * right.strides[1] + depth.start * right.strides[0])..];
            }
            for step in (0..whole).step_by(across) {
                let mut square = [simd.splat(0.0); MAX_LANES / 2];
                for (vector, column) in square[..across].iter_mut().zip(columns) {
                    *vector = simd.widen(Float::F32, &column[8 * step..]);
                    prefetch_far(column.as_ptr().wrapping_add(8 * step + 4 * CACHE_LINE));
                }
                simd.transpose_pairs(&mut square);
                for (at, &vector) in square[..across].iter().enumerate() {
                    simd.store(vector, &mut panel[(step + at) * width + 2 * col..]);
                }
            }
        }
        let rest = cast_slice_mut::<_, [u8; 8]>(panel).chunks_exact_mut(width / 2);
        for (step, target) in depth.zip(rest).skip(whole) {
            for (col, element) in target.iter_mut().enumerate() {
                *element = right.get(step, first + col.min(cols - 1));
            }
        }
    }
}
