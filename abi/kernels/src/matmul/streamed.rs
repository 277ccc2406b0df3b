//! Products with a few rows, as in decoding. Their speed is that of reading the right operand,
//! so it is read once, in place and in order.

use std::array;

use super::{STRIP, Terms};
use crate::float::specialize;
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch, prefetch};
use crate::{Cpu, Error, Float, pool};

/// Beyond these, packing pays. It pays sooner if the right operand's rows are the dense way.
const MOST_ROWS: usize = 12;
const MOST_WEIGHED_ROWS: usize = 4;
/// A tile's sums fill twelve of AVX2's sixteen registers.
const TILE_ROWS: usize = 4;
const TILE_COLS: usize = 3;
/// Long enough for the prefetcher to settle, short enough to balance the threads.
const TASK_BYTES: usize = 1 << 20;
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;

pub(super) fn suits(terms: Terms) -> bool {
    let (m, right) = (terms.left.grid.rows, terms.right);
    let dotted = m <= MOST_ROWS && right.transposed().grid.has_dense_rows();
    let weighed = m <= MOST_WEIGHED_ROWS && right.grid.has_dense_rows();
    right.grid.rows > 0 && (dotted || weighed)
}

pub(super) fn multiply(cpu: Cpu, terms: Terms, output: MatrixMut) -> Result<(), Error> {
    let right = terms.right.grid;
    let bytes = right.rows.saturating_mul(right.cols).saturating_mul(right.float.size());
    let tasks = bytes.div_ceil(TASK_BYTES).max(1).next_multiple_of(cpu.pool.threads());
    let width = right.cols.div_ceil(tasks).max(1).next_multiple_of(16);
    let isa = cpu.isa;
    let mut scratch = Scratch::default();
    let left = scratch.take(terms.left.grid.rows.saturating_mul(right.rows))?;
    widen(isa, terms.left, left);
    pool::for_each(cpu.pool, output.col_blocks(width), |(), (cols, output)| {
        compute(isa, terms.cols(cols), left, output);
        Ok(())
    })
}

dispatch! {
    fn widen<S>(simd, matrix: Matrix, target: &mut [f32]) {
        for (row, target) in target.chunks_exact_mut(matrix.grid.cols).enumerate() {
            matrix.widen_row(simd, row, target);
        }
    }
}

dispatch! {
    fn compute<S>(simd, terms: Terms, left: &[f32], output: MatrixMut) {
        let k = terms.right.grid.rows;
        let mut sums = [[0.0; STRIP]; MOST_ROWS];
        let sums = &mut sums[..left.len() / k];
        for (cols, mut output) in output.col_blocks(STRIP) {
            let terms = terms.cols(cols.clone());
            let columns = terms.right.transposed();
            specialize!(float = terms.right.grid.float => match sums {
                _ if !columns.grid.has_dense_rows() => {
                    for (x, sums) in left.chunks_exact(k).zip(&mut *sums) {
                        weigh_rows(simd, float, x, terms.right, &mut sums[..cols.len()]);
                    }
                }
                [sums] => {
                    for (col, sum) in sums[..cols.len()].iter_mut().enumerate() {
                        *sum = dot(simd, float, left, columns.dense_row(col));
                    }
                }
                _ => dots(simd, float, left, columns, sums),
            });
            for (row, sums) in sums.iter_mut().enumerate() {
                terms.finish_row(simd, row, &mut sums[..cols.len()], &mut output);
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, float: Float, x: &[f32], weights: &[u8]) -> f32 {
    // Independent sums hide the latency of the multiply-add.
    const CHAINS: usize = 4;
    let vector_bytes = S::LANES * float.size();
    let mut sums = [simd.splat(0.0); CHAINS];
    let x_steps = x.chunks_exact(CHAINS * S::LANES);
    let weight_steps = weights.chunks_exact(CHAINS * vector_bytes);
    let x_vectors = x_steps.remainder().chunks_exact(S::LANES);
    let weight_vectors = weight_steps.remainder().chunks_exact(vector_bytes);
    let tail = scalar_dot(float, x_vectors.remainder(), weight_vectors.remainder());
    for (x, weights) in x_steps.zip(weight_steps) {
        for line in (0..CHAINS * vector_bytes).step_by(CACHE_LINE) {
            prefetch(weights.as_ptr().wrapping_add(PREFETCH_BYTES + line));
        }
        for (chain, sum) in sums.iter_mut().enumerate() {
            let weights = simd.widen(float, &weights[chain * vector_bytes..]);
            *sum = simd.mul_add(simd.load(&x[chain * S::LANES..]), weights, *sum);
        }
    }
    let mut sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
    for (x, weights) in x_vectors.zip(weight_vectors) {
        sum = simd.mul_add(simd.load(x), simd.widen(float, weights), sum);
    }
    simd.sum(sum) + tail
}

/// The dot product of each row of `left` with each row of `columns`, a tile at a time, so that
/// each widened weight serves several rows.
#[inline(always)]
fn dots<S: Simd>(simd: S, float: Float, left: &[f32], columns: Matrix, sums: &mut [[f32; STRIP]]) {
    let (n, k) = (columns.grid.rows, columns.grid.cols);
    for first in (0..n).step_by(TILE_COLS) {
        // Past the last column, the tile repeats it.
        let weights = array::from_fn(|col| columns.dense_row((first + col).min(n - 1)));
        let tile = Tile { float, weights, first, to_next: TILE_COLS * columns.grid.row_stride };
        for (left, sums) in left.chunks(TILE_ROWS * k).zip(sums.chunks_mut(TILE_ROWS)) {
            match sums.len() {
                1 => tile.compute::<S, 1>(simd, left, sums),
                2 => tile.compute::<S, 2>(simd, left, sums),
                3 => tile.compute::<S, 3>(simd, left, sums),
                _ => tile.compute::<S, TILE_ROWS>(simd, left, sums),
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Tile<'a> {
    float: Float,
    weights: [&'a [u8]; TILE_COLS],
    /// The index of the first column.
    first: usize,
    /// The distance in bytes to the same place in the next tile.
    to_next: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn compute<S: Simd, const ROWS: usize>(self, simd: S, left: &[f32], sums: &mut [[f32; STRIP]]) {
        let Self { float, weights, first, to_next } = self;
        let k = left.len() / ROWS;
        assert!(weights.iter().all(|column| column.len() == k * float.size()));
        let vectorized = k - k % S::LANES;
        let mut vectors = [[simd.splat(0.0); TILE_COLS]; ROWS];
        for at in (0..vectorized).step_by(S::LANES) {
            let mut widened = [simd.splat(0.0); TILE_COLS];
            for (widened, column) in widened.iter_mut().zip(weights) {
                let source = column.as_ptr().wrapping_add(at * float.size());
                prefetch(source.wrapping_add(to_next));
                // SAFETY: `at + LANES <= k`, and the assertion shows that the column has `k`.
                *widened = unsafe { simd.load_unchecked(float, source) };
            }
            for (row, vectors) in vectors.iter_mut().enumerate() {
                let source = left.as_ptr().wrapping_add(row * k + at);
                // SAFETY: `at + LANES <= k`, and `left` has `ROWS` rows of `k`.
                let x = unsafe { simd.load_unchecked(Float::F32, source.cast()) };
                for (vector, widened) in vectors.iter_mut().zip(widened) {
                    *vector = simd.mul_add(x, widened, *vector);
                }
            }
        }
        let mut totals = [[0.0; TILE_COLS]; ROWS];
        for (total, &vector) in totals.as_flattened_mut().iter_mut().zip(vectors.as_flattened()) {
            *total = simd.sum(vector);
        }
        for ((sums, totals), x) in sums.iter_mut().zip(totals).zip(left.chunks_exact(k)) {
            for ((sum, total), column) in sums[first..].iter_mut().zip(totals).zip(weights) {
                *sum = total
                    + scalar_dot(float, &x[vectorized..], &column[vectorized * float.size()..]);
            }
        }
    }
}

#[inline(always)]
fn scalar_dot(float: Float, x: &[f32], weights: &[u8]) -> f32 {
    x.iter().zip(weights.chunks_exact(float.size())).map(|(x, weight)| x * float.read(weight)).sum()
}

/// Sets `sums` to the rows of `matrix` weighed by `x`.
#[inline(always)]
fn weigh_rows<S: Simd>(simd: S, float: Float, x: &[f32], matrix: Matrix, sums: &mut [f32]) {
    let done = weigh_columns::<S, 4>(simd, float, x, matrix, sums, 0);
    let done = weigh_columns::<S, 1>(simd, float, x, matrix, sums, done);
    for (col, sum) in sums.iter_mut().enumerate().skip(done) {
        *sum = 0.0;
        for (row, x) in x.iter().enumerate() {
            *sum += x * float.read(&matrix.dense_row(row)[col * float.size()..]);
        }
    }
}

/// Does the columns from `start` on, `VECTORS` vectors at a time, and returns where it stopped.
#[inline(always)]
fn weigh_columns<S: Simd, const VECTORS: usize>(
    simd: S,
    float: Float,
    x: &[f32],
    matrix: Matrix,
    sums: &mut [f32],
    mut start: usize,
) -> usize {
    let width = VECTORS * S::LANES;
    while start + width <= sums.len() {
        let mut vectors = [simd.splat(0.0); VECTORS];
        for (row, &x) in x.iter().enumerate() {
            let values = &matrix.dense_row(row)[start * float.size()..][..width * float.size()];
            for (index, vector) in vectors.iter_mut().enumerate() {
                let values = simd.widen(float, &values[index * S::LANES * float.size()..]);
                *vector = simd.mul_add(simd.splat(x), values, *vector);
            }
        }
        for vector in vectors {
            simd.store(vector, &mut sums[start..]);
            start += S::LANES;
        }
    }
    start
}
