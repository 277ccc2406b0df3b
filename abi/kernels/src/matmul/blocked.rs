//! Products with many rows, as in prefill.
//!
//! Vector lanes run across the rows of the left operand, which is small and is packed once. The
//! right one, the weights, is then needed one element at a time, so a block of it only has to be
//! widened to `f32`, never transposed or kept.

use super::{STRIP, Terms};
use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, dispatch, prefetch};
use crate::{Cpu, Error, pool};

/// The rows packed at once, which bounds the working memory.
const PACKED_ROWS: usize = 128;
/// The length of the partial sums: a panel this deep stays in the first-level cache.
const DEPTH: usize = 256;
/// With two vectors each, these columns fill twelve of AVX2's sixteen registers.
const TILE_COLS: usize = 6;
/// Padding keeps the columns of a tile in different cache sets.
const COLUMN_PITCH: usize = DEPTH + MAX_LANES;

pub(super) fn multiply(cpu: Cpu, terms: Terms, output: MatrixMut) -> Result<(), Error> {
    let isa = cpu.isa;
    let (k, n) = (terms.right.grid.rows, terms.right.grid.cols);
    let panel_rows = 2 * isa.lanes();
    let strip = n.div_ceil(cpu.pool.threads()).next_multiple_of(TILE_COLS).clamp(TILE_COLS, STRIP);
    let mut scratch = Scratch::default();
    for (rows, output) in output.row_blocks(PACKED_ROWS) {
        let terms = terms.rows(rows.clone());
        let padded_rows = rows.len().next_multiple_of(panel_rows);
        let packed = scratch.take(padded_rows.saturating_mul(k))?;
        let panels = blocks(rows.len(), panel_rows).zip(packed.chunks_mut(panel_rows * k.max(1)));
        pool::for_each(cpu.pool, panels, |(), (rows, panel)| {
            pack(isa, terms.left.rows(rows), panel);
            Ok(())
        })?;
        let strips = output.col_blocks(strip);
        pool::for_each(cpu.pool, strips, |scratch: &mut Scratch, (cols, output)| {
            let space = scratch.take(strip * (COLUMN_PITCH + padded_rows))?;
            let (columns, sums) = space.split_at_mut(strip * COLUMN_PITCH);
            compute(isa, terms.cols(cols), packed, columns, sums, output);
            Ok(())
        })?;
    }
    Ok(())
}

dispatch! {
    /// Stores up to two vectors of rows column by column, with zeros for the rows that are missing.
    fn pack<S>(simd, rows: Matrix, panel: &mut [f32]) {
        let panel_rows = 2 * S::LANES;
        let mut values = [0.0; DEPTH];
        let depths = blocks(rows.grid.cols, DEPTH);
        for (depth, block) in depths.zip(panel.chunks_mut(DEPTH * panel_rows)) {
            block.fill(0.0);
            for row in 0..rows.grid.rows {
                rows.cols(depth.clone()).widen_row(simd, row, &mut values);
                for (column, &value) in block.chunks_exact_mut(panel_rows).zip(&values) {
                    column[row] = value;
                }
            }
        }
    }
}

dispatch! {
    /// Computes one strip of columns. `sums` is laid out `[panel][column][row in panel]`.
    fn compute<S>(
        simd,
        terms: Terms,
        packed: &[f32],
        columns: &mut [f32],
        sums: &mut [f32],
        output: MatrixMut,
    ) {
        let mut output = output;
        let panel_rows = 2 * S::LANES;
        let (m, k, n) = (terms.left.grid.rows, terms.left.grid.cols, output.grid().cols);
        let panel_sums = n.next_multiple_of(TILE_COLS) * panel_rows;
        sums.fill(0.0);
        for depth in blocks(k, DEPTH) {
            let block = terms.right.rows(depth.clone()).transposed();
            for (col, column) in columns.chunks_exact_mut(COLUMN_PITCH).take(n).enumerate() {
                prefetch_row(block, col + TILE_COLS);
                block.widen_row(simd, col, column);
            }
            let panels = packed.chunks_exact(panel_rows * k).zip(blocks(m, panel_rows));
            for ((panel, rows), sums) in panels.zip(sums.chunks_exact_mut(panel_sums)) {
                let panel = &panel[depth.start * panel_rows..depth.end * panel_rows];
                let tiles = sums.chunks_exact_mut(TILE_COLS * panel_rows);
                for (sums, columns) in tiles.zip(columns.chunks_exact(TILE_COLS * COLUMN_PITCH)) {
                    if rows.len() > S::LANES {
                        add_tile::<S, 2>(simd, panel, columns, sums);
                    } else {
                        add_tile::<S, 1>(simd, panel, columns, sums);
                    }
                }
            }
        }
        let values = &mut [0.0; STRIP][..n];
        for row in 0..m {
            let panel = sums[row / panel_rows * panel_sums..].chunks_exact(panel_rows);
            for (value, column) in values.iter_mut().zip(panel) {
                *value = column[row % panel_rows];
            }
            terms.finish_row(simd, row, values, &mut output);
        }
    }
}

/// The rows of a block are too short for the processor to see them coming.
#[inline(always)]
fn prefetch_row(block: Matrix, row: usize) {
    if block.grid.has_dense_rows() && row < block.grid.rows {
        for line in block.dense_row(row).chunks(64) {
            prefetch(line.as_ptr());
        }
    }
}

/// Adds `panel × columns` to `sums`, for the first `VECTORS` vectors of the panel's rows.
#[inline(always)]
fn add_tile<S: Simd, const VECTORS: usize>(
    simd: S,
    panel: &[f32],
    columns: &[f32],
    sums: &mut [f32],
) {
    let panel_rows = 2 * S::LANES;
    let columns = &columns[..TILE_COLS * COLUMN_PITCH];
    let mut tile = [[simd.splat(0.0); VECTORS]; TILE_COLS];
    for (step, rows) in (0..DEPTH).zip(panel.chunks_exact(panel_rows)) {
        let mut left = [simd.splat(0.0); VECTORS];
        for (index, left) in left.iter_mut().enumerate() {
            *left = simd.load(&rows[index * S::LANES..]);
        }
        for (col, vectors) in tile.iter_mut().enumerate() {
            let right = simd.splat(columns[col * COLUMN_PITCH + step]);
            for (vector, left) in vectors.iter_mut().zip(left) {
                *vector = simd.mul_add(left, right, *vector);
            }
        }
    }
    let sums = &mut sums[..TILE_COLS * panel_rows];
    for (col, vectors) in tile.into_iter().enumerate() {
        for (index, vector) in vectors.into_iter().enumerate() {
            let sums = &mut sums[col * panel_rows + index * S::LANES..];
            simd.store(simd.add(simd.load(sums), vector), sums);
        }
    }
}
