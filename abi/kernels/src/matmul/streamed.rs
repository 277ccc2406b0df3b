//! Matmuls with a few rows, as in decoding. Their speed is that of reading the right operand,
//! so it is read once, in place and in order.

use std::ops::Range;

use super::Terms;
use crate::float::specialize;
use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::scratch::Scratch;
use crate::simd::{CACHE_LINE, Simd, dispatch, prefetch};
use crate::{Cpu, Error, Float, pool};

/// Beyond these, packing pays. It pays sooner if the right operand's rows are the dense way.
const MOST_ROWS: usize = 15;
const MOST_WEIGHED_ROWS: usize = 8;
/// The most columns that are finished at once.
const STRIP: usize = 96;
/// A tile's sums fill twelve of AVX2's sixteen registers.
const TILE_ROWS: usize = 3;
const TILE_COLS: usize = 4;
/// Long enough for the prefetcher to settle, short enough to balance the threads.
const TASK_BYTES: usize = 1 << 20;
const PREFETCH_BYTES: usize = 768;

pub(super) fn suits(terms: Terms) -> bool {
    let (m, right) = (terms.left.grid.rows, terms.right);
    let dotted = m <= MOST_ROWS && right.transposed().grid.has_dense_rows();
    let weighed = m <= MOST_WEIGHED_ROWS && right.grid.has_dense_rows();
    right.grid.rows > 0 && (dotted || weighed)
}

pub(super) fn multiply(cpu: Cpu, terms: Terms, output: MatrixMut) -> Result<(), Error> {
    let right = terms.right.grid;
    let most = (TASK_BYTES / right.float.size()).div_ceil(right.rows).next_multiple_of(STRIP);
    // Where columns are not the dense way, a narrow task would use a part of each cache line.
    let least = if terms.right.transposed().grid.has_dense_rows() { 16 } else { 32 };
    let isa = cpu.isa;
    let mut scratch = Scratch::default();
    let left = scratch.take(terms.left.grid.rows.saturating_mul(right.rows))?;
    terms.left.widen(isa, left);
    pool::for_each(
        cpu.pool,
        output.col_tasks(cpu.pool.threads(), least, most),
        |(), (cols, output)| {
            compute(isa, &terms, left, cols.start, output);
            Ok(())
        },
    )
}

dispatch! {
    /// `output` has the columns from `first_col` on.
    fn compute<S>(simd, terms: &Terms, left: &[f32], first_col: usize, output: MatrixMut) {
        let k = terms.right.grid.rows;
        let (mut sums, mut space) = ([[0.0; STRIP]; TILE_ROWS], [0.0; 2 * STRIP]);
        for (cols, mut output) in output.col_blocks(STRIP) {
            let cols = first_col + cols.start..first_col + cols.end;
            let right = terms.right.cols(cols.clone());
            for rows in blocks(output.grid().rows, TILE_ROWS) {
                let (left, sums) = (&left[rows.start * k..rows.end * k], &mut sums[..rows.len()]);
                specialize!(float = right.grid.float => match sums.len() {
                    1 => some_rows::<S, 1>(simd, float, left, right, sums),
                    2 => some_rows::<S, 2>(simd, float, left, right, sums),
                    _ => some_rows::<S, TILE_ROWS>(simd, float, left, right, sums),
                });
                let epilogue = terms.epilogue.block(rows.clone(), cols.clone());
                epilogue.write(simd, (sums.as_flattened_mut(), STRIP), &mut space, output.rows(rows));
            }
        }
    }
}

type Sums = [[f32; STRIP]];

/// `left` has `ROWS` rows.
#[inline(always)]
fn some_rows<S: Simd, const ROWS: usize>(
    simd: S,
    float: Float,
    left: &[f32],
    right: Matrix,
    sums: &mut Sums,
) {
    let (k, columns) = (right.grid.rows, right.transposed());
    let mut rows = [left; ROWS];
    for (at, row) in rows.iter_mut().enumerate() {
        *row = &left[at * k..][..k];
    }
    let (n, done) = (right.grid.cols, k - k % S::LANES);
    if columns.grid.has_dense_rows() {
        dot_columns(simd, float, rows, columns, sums);
        if done < k {
            add_singly(left, right, done..k, 0..n, sums);
        }
    } else {
        let done = weigh_rows::<S, ROWS, 4>(simd, float, rows, right, sums, 0);
        let done = weigh_rows::<S, ROWS, 1>(simd, float, rows, right, sums, done);
        if done < n {
            sums.iter_mut().for_each(|sums| sums[done..n].fill(0.0));
            add_singly(left, right, 0..k, done..n, sums);
        }
    }
}

/// For what fills no vector.
#[inline(never)]
fn add_singly(
    left: &[f32],
    right: Matrix,
    steps: Range<usize>,
    cols: Range<usize>,
    sums: &mut Sums,
) {
    let Matrix { bytes, grid } = right;
    for (x, sums) in left.chunks_exact(grid.rows).zip(sums) {
        for col in cols.clone() {
            let weight = |step: usize| {
                grid.float.read(&bytes[step * grid.row_stride + col * grid.col_stride..])
            };
            sums[col] += steps.clone().map(|step| x[step] * weight(step)).sum::<f32>();
        }
    }
}

/// The dot product of each of `rows` with each row of `columns`, over the whole vectors. A tile's
/// columns lie far apart, since several streams keep the memory busier than one.
#[inline(always)]
fn dot_columns<S: Simd, const ROWS: usize>(
    simd: S,
    float: Float,
    rows: [&[f32]; ROWS],
    columns: Matrix,
    sums: &mut Sums,
) {
    let (n, k) = (columns.grid.rows, columns.grid.cols);
    let (spacing, line) = (n.div_ceil(TILE_COLS), CACHE_LINE / float.size());
    assert!(rows.iter().all(|row| row.len() == k) && columns.grid.float == float);
    for first in 0..spacing {
        // Past the last column, the tile repeats it.
        let mut weights = [columns.bytes.as_ptr(); TILE_COLS];
        for (col, weights) in weights.iter_mut().enumerate() {
            *weights = columns.dense_row((first + col * spacing).min(n - 1)).as_ptr();
        }
        let (mut tile, mut at) = ([[simd.splat(0.0); TILE_COLS]; ROWS], 0);
        while at + line <= k {
            for column in weights {
                prefetch(column.wrapping_add(at * float.size() + PREFETCH_BYTES));
            }
            for _ in 0..line / S::LANES {
                // SAFETY: `at + LANES <= k`, which is the length of each row and each column.
                unsafe { add_step(simd, float, rows, weights, at, &mut tile) };
                at += S::LANES;
            }
        }
        while at + S::LANES <= k {
            // SAFETY: as above.
            unsafe { add_step(simd, float, rows, weights, at, &mut tile) };
            at += S::LANES;
        }
        for (vectors, sums) in tile.into_iter().zip(&mut *sums) {
            for (col, sum) in simd.sums(vectors).into_iter().enumerate() {
                sums[first + col * spacing] = sum;
            }
        }
    }
}

/// # Safety
/// Each row and each column must have a vector's worth of elements from `at` on.
#[inline(always)]
unsafe fn add_step<S: Simd, const ROWS: usize>(
    simd: S,
    float: Float,
    rows: [&[f32]; ROWS],
    columns: [*const u8; TILE_COLS],
    at: usize,
    tile: &mut [[S::Vector; TILE_COLS]; ROWS],
) {
    // SAFETY: the caller's promise.
    unsafe {
        for (col, column) in columns.into_iter().enumerate() {
            let weights = simd.load_unchecked(float, column.add(at * float.size()));
            for (vectors, row) in tile.iter_mut().zip(rows) {
                let x = simd.load_unchecked(Float::F32, row.as_ptr().add(at).cast());
                vectors[col] = simd.mul_add(x, weights, vectors[col]);
            }
        }
    }
}

/// Sums the rows of `matrix`, weighed by each of `rows`. It does the columns from `start` on,
/// `VECTORS` vectors at a time, and returns where it stopped.
#[inline(always)]
fn weigh_rows<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    float: Float,
    rows: [&[f32]; ROWS],
    matrix: Matrix,
    sums: &mut Sums,
    mut start: usize,
) -> usize {
    const ROWS_AHEAD: usize = 12;
    let (width, grid) = (VECTORS * S::LANES, matrix.grid);
    while start + width <= grid.cols {
        let mut tile = [[simd.splat(0.0); ROWS]; VECTORS];
        for step in 0..grid.rows {
            let values = &matrix.bytes[step * grid.row_stride + start * float.size()..]
                [..width * float.size()];
            for line in (0..values.len()).step_by(CACHE_LINE) {
                prefetch(values.as_ptr().wrapping_add(ROWS_AHEAD * grid.row_stride + line));
            }
            for (index, vectors) in tile.iter_mut().enumerate() {
                let values = simd.widen(float, &values[index * S::LANES * float.size()..]);
                for (vector, x) in vectors.iter_mut().zip(rows) {
                    *vector = simd.mul_add(simd.splat(x[step]), values, *vector);
                }
            }
        }
        for vectors in tile {
            for (vector, sums) in vectors.into_iter().zip(&mut *sums) {
                simd.store(vector, &mut sums[start..]);
            }
            start += S::LANES;
        }
    }
    start
}
