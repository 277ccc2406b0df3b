//! Matmuls with many rows, as in prefill.
//!
//! Vector lanes run across the rows of the left operand, which is small and is packed once. The
//! right one, the weights, is then needed one element at a time, so a tile of it only has to be
//! widened to `f32`, never transposed or kept.

use std::ops::Range;

use super::{STRIP, Terms};
use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::scratch::Scratch;
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, dispatch, prefetch, prefetch_far};
use crate::{Cpu, Error, pool};

/// The rows packed at once, which bounds the working memory.
const PACKED_ROWS: usize = 128;
/// The most steps in a partial sum: a tile this deep stays in the first-level cache.
const DEPTH: usize = 256;
/// With two vectors each, these columns fill three quarters of AVX-512's registers. Half as many
/// do so for AVX2.
const MOST_TILE_COLS: usize = 12;
/// Padding keeps the columns of a tile in different cache sets.
const COLUMN_PITCH: usize = DEPTH + MAX_LANES;
/// A panel comes from the second-level cache, and is asked for this many elements early.
const PANEL_LEAD: usize = 192;
/// A widened tile, which is also room for a vector's worth of rows.
const TILE_LEN: usize = MAX_LANES * COLUMN_PITCH;

pub(super) fn multiply(cpu: Cpu, terms: Terms, output: MatrixMut) -> Result<(), Error> {
    let isa = cpu.isa;
    let k = terms.right.grid.rows;
    let (panel_rows, panel_len) =
        (2 * isa.lanes(), 2 * isa.lanes() * k.next_multiple_of(MAX_LANES).max(1));
    let mut scratch = Scratch::default();
    for (rows, output) in output.row_blocks(PACKED_ROWS) {
        let (terms, panels) = (terms.rows(rows.clone()), rows.len().div_ceil(panel_rows));
        let packed = scratch.take(panels.saturating_mul(panel_len))?;
        let tasks = blocks(rows.len(), panel_rows).zip(packed.chunks_mut(panel_len));
        pool::for_each(cpu.pool, tasks, |scratch: &mut Scratch, (rows, panel)| {
            pack(isa, terms.left.rows(rows), scratch.take(TILE_LEN)?, panel);
            Ok(())
        })?;
        let strips = output.col_tasks(cpu.pool.threads(), 2 * MOST_TILE_COLS, STRIP);
        pool::for_each(cpu.pool, strips, |scratch: &mut Scratch, (cols, output)| {
            let (tile, sums) = scratch.take(TILE_LEN + STRIP * PACKED_ROWS)?.split_at_mut(TILE_LEN);
            add_strip(isa, terms.right.cols(cols.clone()), rows.len(), packed, tile, sums);
            finish_strip(isa, terms.cols(cols), sums, tile, output);
            Ok(())
        })?;
    }
    Ok(())
}

dispatch! {
    /// Stores up to two vectors of rows column by column, with zeros for the rows that are missing.
    fn pack<S>(simd, rows: Matrix, space: &mut [f32], panel: &mut [f32]) {
        let panel_rows = 2 * S::LANES;
        for some in blocks(rows.grid.rows, S::LANES) {
            space[some.len() * COLUMN_PITCH..S::LANES * COLUMN_PITCH].fill(0.0);
            for depth in blocks(rows.grid.cols, DEPTH) {
                for (row, target) in some.clone().zip(space.chunks_exact_mut(COLUMN_PITCH)) {
                    rows.cols(depth.clone()).widen_row(simd, row, target);
                }
                for at in (0..depth.len()).step_by(S::LANES) {
                    let target = &mut panel[(depth.start + at) * panel_rows + some.start..];
                    simd.copy_transposed((&space[at..], COLUMN_PITCH), (target, panel_rows));
                }
            }
        }
    }
}

dispatch! {
    /// Multiplies the packed rows with some columns. `sums` is `[panel][column][row in panel]`.
    fn add_strip<S>(simd, right: Matrix, rows: usize, packed: &[f32], tile: &mut [f32], sums: &mut [f32]) {
        let (k, n, panel_rows) = (right.grid.rows, right.grid.cols, 2 * S::LANES);
        let panel_count = rows.div_ceil(panel_rows);
        let tile_cols = if S::LANES == MAX_LANES { MOST_TILE_COLS } else { MOST_TILE_COLS / 2 };
        let depth_len = k.div_ceil(k.div_ceil(DEPTH).max(1)).max(1).next_multiple_of(MAX_LANES);
        let by_step = right.grid.has_dense_rows() && n > 1;
        if k == 0 {
            sums.fill(0.0);
        }
        let mut tiles = blocks(k, depth_len).flat_map(|depth| blocks(n, tile_cols).map(move |cols| (depth.clone(), cols))).peekable();
        while let Some((depth, cols)) = tiles.next() {
            widen_tile(simd, right.rows(depth.clone()), cols.clone(), by_step, tile);
            let next = tiles.peek().map(|(depth, cols)| right.rows(depth.clone()).cols(cols.clone()));
            let mut ahead = Ahead::of(next.filter(|_| !by_step).map(Matrix::transposed));
            let panels = packed.chunks_exact(packed.len() / panel_count).zip(blocks(rows, panel_rows));
            for ((panel, rows), sums) in panels.zip(sums.chunks_exact_mut(STRIP * panel_rows)) {
                let pass = Pass {
                    panel: &panel[depth.start * panel_rows..depth.end * panel_rows],
                    tile,
                    sums: &mut sums[cols.start * panel_rows..],
                    is_first: depth.start == 0,
                    ahead: &mut ahead,
                };
                match (rows.len() > S::LANES, by_step) {
                    (true, false) => pass.add_some::<S, 2, false>(simd, cols.len()),
                    (true, true) => pass.add_some::<S, 2, true>(simd, cols.len()),
                    (false, false) => pass.add_some::<S, 1, false>(simd, cols.len()),
                    (false, true) => pass.add_some::<S, 1, true>(simd, cols.len()),
                }
            }
        }
    }
}

/// The tile is `[column][step]`, or `by_step`, `[step][column]`: whichever needs no transposing.
#[inline(always)]
fn widen_tile<S: Simd>(
    simd: S,
    block: Matrix,
    cols: Range<usize>,
    by_step: bool,
    tile: &mut [f32],
) {
    if by_step {
        // A whole vector is read faster than a part.
        let block =
            block.cols(cols.start..block.grid.cols.min(cols.start + S::LANES.max(cols.len())));
        for (step, target) in tile.chunks_exact_mut(MAX_LANES).take(block.grid.rows).enumerate() {
            block.widen_row(simd, step, target);
        }
    } else {
        for (col, target) in cols.zip(tile.chunks_exact_mut(COLUMN_PITCH)) {
            block.transposed().widen_row(simd, col, target);
        }
    }
}

/// The cache lines of the next tile. Its rows are too short for the processor to see them coming.
struct Ahead {
    row: *const u8,
    row_stride: usize,
    row_len: usize,
    rows_left: usize,
    done: usize,
}

impl Ahead {
    #[inline(always)]
    fn of(tile: Option<Matrix>) -> Self {
        let Some(Matrix { bytes, grid }) = tile.filter(|it| it.grid.has_dense_rows()) else {
            return Self {
                row: std::ptr::null(),
                row_stride: 0,
                row_len: 0,
                rows_left: 0,
                done: 0,
            };
        };
        let row_len = grid.cols * grid.float.size();
        Self {
            row: bytes.as_ptr(),
            row_stride: grid.row_stride,
            row_len,
            rows_left: grid.rows,
            done: 0,
        }
    }

    #[inline(always)]
    fn fetch_line(&mut self) {
        if self.rows_left > 0 {
            prefetch_far(self.row.wrapping_add(self.done));
            if self.done >= self.row_len {
                (self.row, self.done) = (self.row.wrapping_add(self.row_stride), 0);
                self.rows_left -= 1;
            } else {
                self.done += CACHE_LINE;
            }
        }
    }
}

/// One panel times one tile.
struct Pass<'a> {
    panel: &'a [f32],
    tile: &'a [f32],
    sums: &'a mut [f32],
    is_first: bool,
    ahead: &'a mut Ahead,
}

impl Pass<'_> {
    /// For `cols` columns or a few more, whose sums mean nothing.
    #[inline(always)]
    fn add_some<S: Simd, const VECTORS: usize, const BY_STEP: bool>(self, simd: S, cols: usize) {
        match cols {
            ..=4 => self.add::<S, VECTORS, 4, BY_STEP>(simd),
            _ if S::LANES < MAX_LANES => self.add::<S, VECTORS, 6, BY_STEP>(simd),
            5..=8 => self.add::<S, VECTORS, 8, BY_STEP>(simd),
            _ => self.add::<S, VECTORS, MOST_TILE_COLS, BY_STEP>(simd),
        }
    }

    /// For the first `VECTORS` vectors of the panel's rows.
    #[inline(always)]
    fn add<S: Simd, const VECTORS: usize, const COLS: usize, const BY_STEP: bool>(self, simd: S) {
        const STEPS: usize = 32;
        let Self { panel, tile, sums, is_first, ahead } = self;
        let (panel_rows, tile) = (2 * S::LANES, &tile[..TILE_LEN]);
        let mut vectors = [[simd.splat(0.0); VECTORS]; COLS];
        for (first, part) in (0..DEPTH).step_by(STEPS).zip(panel.chunks(STEPS * panel_rows)) {
            (0..STEPS / 4).for_each(|_| ahead.fetch_line());
            // With a branch in this loop, the compiler loads every column first, and spills sums.
            for (step, rows) in (first..DEPTH).zip(part.chunks_exact(panel_rows)) {
                for line in (0..VECTORS * S::LANES).step_by(MAX_LANES) {
                    prefetch(rows.as_ptr().wrapping_add(PANEL_LEAD + line).cast());
                }
                let mut left = [simd.splat(0.0); VECTORS];
                for (index, left) in left.iter_mut().enumerate() {
                    *left = simd.load(&rows[index * S::LANES..]);
                }
                for (col, vectors) in vectors.iter_mut().enumerate() {
                    let at =
                        if BY_STEP { step * MAX_LANES + col } else { col * COLUMN_PITCH + step };
                    let right = simd.splat(tile[at]);
                    for (vector, left) in vectors.iter_mut().zip(left) {
                        *vector = simd.mul_add(left, right, *vector);
                    }
                }
            }
        }
        let sums = &mut sums[..COLS * panel_rows];
        for (col, vectors) in vectors.iter().enumerate() {
            for (index, &vector) in vectors.iter().enumerate() {
                let sums = &mut sums[col * panel_rows + index * S::LANES..];
                simd.store(if is_first { vector } else { simd.add(simd.load(sums), vector) }, sums);
            }
        }
    }
}

dispatch! {
    fn finish_strip<S>(simd, terms: Terms, sums: &[f32], space: &mut [f32], output: MatrixMut) {
        let (mut output, panel_rows) = (output, 2 * S::LANES);
        let (m, n) = (output.grid().rows, output.grid().cols);
        for rows in blocks(m, S::LANES) {
            let sums = &sums[rows.start / panel_rows * STRIP * panel_rows + rows.start % panel_rows..];
            for col in (0..n).step_by(S::LANES) {
                simd.copy_transposed((&sums[col * panel_rows..], panel_rows), (&mut space[col..], STRIP));
            }
            for (row, values) in rows.zip(space.chunks_exact_mut(STRIP)) {
                terms.finish_row(simd, row, &mut values[..n], &mut output);
            }
        }
    }
}
