//! Products with a few rows, as in decoding. Their speed is that of reading the right operand,
//! so it is read once, in place and in order.

use super::{STRIP, Terms};
use crate::float::specialize;
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch, prefetch};
use crate::{Cpu, Error, Float, pool};

const MOST_ROWS: usize = 4;
/// Long enough for the prefetcher to settle, short enough to balance the threads.
const TASK_BYTES: usize = 1 << 20;
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;

pub(super) fn suits(terms: Terms) -> bool {
    let right = terms.right;
    terms.left.grid.rows <= MOST_ROWS
        && right.grid.rows > 0
        && (right.grid.has_dense_rows() || right.transposed().grid.has_dense_rows())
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
        let dense_columns = terms.right.transposed().grid.has_dense_rows();
        // Later rows must find the strip still in cache.
        let strip = if dense_columns && left.len() > k { 16 } else { STRIP };
        for (cols, mut output) in output.col_blocks(strip) {
            let terms = terms.cols(cols.clone());
            for (row, x) in left.chunks_exact(k).enumerate() {
                let sums = &mut [0.0; STRIP][..cols.len()];
                specialize!(float = terms.right.grid.float => if dense_columns {
                    for (col, sum) in sums.iter_mut().enumerate() {
                        *sum = dot(simd, float, x, terms.right.transposed().dense_row(col));
                    }
                } else {
                    weigh_rows(simd, float, x, terms.right, sums);
                });
                terms.finish_row(simd, row, sums, &mut output);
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
    let x_tail = x_vectors.remainder();
    let weight_tail = weight_vectors.remainder().chunks_exact(float.size());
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
    let mut total = simd.sum(sum);
    for (x, weight) in x_tail.iter().zip(weight_tail) {
        total += x * float.read(weight);
    }
    total
}

/// Sets `sums`, which start at zero, to the rows of `matrix` weighed by `x`.
#[inline(always)]
fn weigh_rows<S: Simd>(simd: S, float: Float, x: &[f32], matrix: Matrix, sums: &mut [f32]) {
    let done = weigh_columns::<S, 4>(simd, float, x, matrix, sums, 0);
    let done = weigh_columns::<S, 1>(simd, float, x, matrix, sums, done);
    for (col, sum) in sums.iter_mut().enumerate().skip(done) {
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
