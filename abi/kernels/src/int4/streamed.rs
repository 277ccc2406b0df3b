//! Four-bit weights times a few rows. The nibbles are summed as they are, and scaled by group.

use super::{MIDPOINT, PREFETCH_BYTES, Weights};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{CACHE_LINE, Simd, dispatch, prefetch};
use crate::{BatchMut, Cpu, Error, pool};

const MOST_COLUMNS: usize = 64;
/// Their sums fill half of AVX2's registers.
const TILE_ROWS: usize = 4;

pub(super) fn multiply(
    cpu: Cpu,
    left: Matrix,
    weights: Weights,
    output: BatchMut,
) -> Result<(), Error> {
    let Weights { nibbles: weights, scales, block, k } = weights;
    let ([.., m, n], groups, pool) = (output.shape(), scales.grid.rows, cpu.pool);
    let mut scratch = Scratch::default();
    let [rows, totals] = scratch.take_parts([m * k, m * groups])?;
    prepare(cpu.isa, left, k / groups, rows, totals);
    let left = Left { rows, totals, k, groups };
    // Neighbouring blocks share the cache lines of their scales.
    let width = n.div_ceil(2 * pool.threads()).next_multiple_of(block).clamp(block, 512);
    let tasks = output.matrices().flat_map(|(_, output)| output.col_blocks(width));
    pool::for_each(pool, tasks, |(), (task, output)| {
        for (cols, output) in output.col_blocks(block) {
            let (start, end) = (task.start + cols.start, task.start + cols.end);
            let weights = &weights[start / 2 * k..end / 2 * k];
            let scales = scales.cols(2 * start..2 * end);
            compute(
                cpu.isa,
                left,
                Block { weights, scales, is_whole: cols.len() == block },
                output,
            );
        }
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Left<'a> {
    rows: &'a [f32],
    /// For each row, the sum of each group.
    totals: &'a [f32],
    k: usize,
    groups: usize,
}

#[derive(Clone, Copy)]
struct Block<'a> {
    weights: &'a [u8],
    scales: Matrix<'a>,
    is_whole: bool,
}

dispatch! {
    fn prepare<S>(simd, left: Matrix, group_len: usize, rows: &mut [f32], totals: &mut [f32]) {
        for (row, target) in rows.chunks_exact_mut(left.grid.cols).enumerate() {
            left.widen_row(simd, row, target);
        }
        for (total, group) in totals.iter_mut().zip(rows.chunks_exact(group_len)) {
            *total = group.iter().sum();
        }
    }
}

dispatch! {
    fn compute<S>(simd, left: Left, block: Block, output: MatrixMut) {
        let (mut output, mut row) = (output, 0);
        while row < output.grid().rows {
            row += match output.grid().rows - row {
                1 => tile::<S, 1, 2>(simd, left, block, row, &mut output),
                2 | 3 => tile::<S, 2, 2>(simd, left, block, row, &mut output),
                _ => tile::<S, TILE_ROWS, 1>(simd, left, block, row, &mut output),
            };
        }
    }
}

/// Computes `ROWS` rows from `first` on, and gives that number.
#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: Left,
    block: Block,
    first: usize,
    output: &mut MatrixMut,
) -> usize {
    let (cols, group_len) = (output.grid().cols, left.k / left.groups);
    let line = cols / 2;
    let mut results = [[0.0; MOST_COLUMNS]; ROWS];
    let mut sums = [[0.0; MOST_COLUMNS]; ROWS];
    let mut scales = [0.0; 2 * MOST_COLUMNS];
    for (group, weights) in block.weights.chunks_exact(group_len * line).enumerate() {
        // Each group's scales lie in a row of their own, far from the last.
        let scales_ahead =
            block.scales.bytes.as_ptr().wrapping_add((group + 2) * block.scales.grid.row_stride);
        for line in (0..=2 * cols * block.scales.grid.col_stride).step_by(CACHE_LINE) {
            prefetch(scales_ahead.wrapping_add(line));
        }
        let mut x = [&left.rows[..0]; ROWS];
        for (row, x) in x.iter_mut().enumerate() {
            *x = &left.rows[(first + row) * left.k + group * group_len..][..group_len];
        }
        let done = weigh::<S, ROWS, VECTORS>(simd, x, weights, line, 0, &mut sums);
        let done = weigh::<S, ROWS, 1>(simd, x, weights, line, done, &mut sums);
        weigh_singly(x, weights, line, done, &mut sums);
        block.scales.widen_row(simd, group, &mut scales);
        for (row, (results, sums)) in results.iter_mut().zip(&mut sums).enumerate() {
            if !block.is_whole {
                let halves = *sums;
                (0..cols).for_each(|col| sums[col] = halves[col % 2 * line + col / 2]);
            }
            let total = left.totals[(first + row) * left.groups + group];
            let terms = sums.iter().zip(scales.as_chunks().0);
            for (result, (sum, [scale, zero])) in results[..cols].iter_mut().zip(terms) {
                *result += (sum - MIDPOINT * total) * scale + zero * total;
            }
        }
    }
    for (row, results) in results.iter().enumerate() {
        output.write_row(simd, first + row, &results[..cols]);
    }
    ROWS
}

/// Sums the nibbles of each line's bytes from `start` on, weighed by `x`, `VECTORS` vectors at a
/// time. Those of the high nibbles go `line` places further. Returns where it stopped.
#[inline(always)]
fn weigh<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    x: [&[f32]; ROWS],
    weights: &[u8],
    line: usize,
    mut start: usize,
    sums: &mut [[f32; MOST_COLUMNS]; ROWS],
) -> usize {
    let width = VECTORS * S::LANES;
    while start + width <= line {
        let mut vectors = [[[simd.splat(0.0); 2]; ROWS]; VECTORS];
        for (step, bytes) in (0..x[0].len()).zip(weights.chunks_exact(line)) {
            let bytes = &bytes[start..start + width];
            prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES));
            for (index, vectors) in vectors.iter_mut().enumerate() {
                let nibbles = simd.nibbles(&bytes[index * S::LANES..]);
                for (vectors, x) in vectors.iter_mut().zip(x) {
                    for (vector, nibbles) in vectors.iter_mut().zip(nibbles) {
                        *vector = simd.mul_add(simd.splat(x[step]), nibbles, *vector);
                    }
                }
            }
        }
        for vectors in vectors {
            for ([low, high], sums) in vectors.into_iter().zip(&mut *sums) {
                simd.store(low, &mut sums[start..]);
                simd.store(high, &mut sums[line + start..]);
            }
            start += S::LANES;
        }
    }
    start
}

/// [`weigh`], for the bytes that fill no vector.
#[inline(always)]
fn weigh_singly<const ROWS: usize>(
    x: [&[f32]; ROWS],
    weights: &[u8],
    line: usize,
    start: usize,
    sums: &mut [[f32; MOST_COLUMNS]; ROWS],
) {
    for at in start..line {
        for (x, sums) in x.iter().zip(&mut *sums) {
            for (shift, place) in [(0, at), (4, line + at)] {
                let nibbles = weights.chunks_exact(line).map(|bytes| bytes[at] >> shift & 15);
                sums[place] = x.iter().zip(nibbles).map(|(x, it)| x * f32::from(it)).sum();
            }
        }
    }
}
