//! The operands of a blocked matmul, and how they become rows of words and panels.
//!
//! Either operand is a set of lines that run along the sum: rows on the left, columns on the right.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Ahead, Kernel, Word};
use crate::Float;
use crate::matrix::{Matrix, blocks};
use crate::simd::{CACHE_LINE, MAX_LANES, dispatch, prefetch_far};

/// The words of a line that are transposed at once.
const CHUNK: usize = 256;
/// Padding keeps the lines in different cache sets.
const CHUNK_PITCH: usize = CHUNK + MAX_LANES;
/// The working space of [`Panels::pack`].
pub(crate) const PACK_SPACE: usize = MAX_LANES * CHUNK_PITCH;

/// Some lines, and some of their elements.
#[derive(Clone)]
pub(crate) struct Block {
    pub lines: Range<usize>,
    pub depth: Range<usize>,
}

/// What can be the vector side of a tile.
pub(crate) trait Panels: Sync {
    /// Fills `panel`, which is `[word][line]` with the lines padded to whole vectors. The padding
    /// must not be denormal, which would be slow.
    fn pack(&self, kernel: Kernel, block: Block, space: &mut [f32], panel: &mut [f32]);
}

/// What can be the side whose words are broadcast.
pub(crate) trait Rows: Sync {
    /// The block as a row of words for each line: in place, or in `space`, a `pitch` apart.
    fn words<'a>(&'a self, kernel: Kernel, block: Block, space: Space<'a>) -> Matrix<'a>;

    /// What to prefetch for a block, which may reach past the last line.
    fn ahead(&self, block: Block) -> Ahead;
}

/// What can be either side.
pub(crate) trait Operand: Rows + Panels {
    /// For each element, what [`Rows::words`] and [`Panels::pack`] cost, in multiply-adds.
    fn costs(&self, word: Word) -> [usize; 2];
}

/// Room for rows of words.
pub(crate) struct Space<'a> {
    pub words: &'a mut [f32],
    pub pitch: usize,
}

impl<'a> Space<'a> {
    /// The rows for a block. A word that the block does not fill ends in zeros.
    #[inline(always)]
    #[expect(clippy::manual_inspect, reason = "`inspect` cannot write")]
    pub fn rows(&mut self, word: Word, block: &Block) -> impl Iterator<Item = &mut [f32]> {
        let len = word.count(block.depth.len());
        self.words.chunks_mut(self.pitch).take(block.lines.len()).map(move |row| {
            row[len.saturating_sub(1)] = 0.0;
            row
        })
    }

    pub fn into_matrix(self, word: Word, block: &Block) -> Matrix<'a> {
        Matrix::pitched(self.words, [block.lines.len(), word.count(block.depth.len())], self.pitch)
    }
}

impl Matrix<'_> {
    #[inline(always)]
    fn block(self, block: &Block) -> Self {
        self.rows(block.lines.clone()).cols(block.depth.clone())
    }

    /// Whether neighbouring lines, and not neighbouring steps, are neighbours in memory.
    fn is_step_major(self) -> bool {
        !self.grid.has_dense_rows() && self.transposed().grid.has_dense_rows()
    }
}

impl Panels for Matrix<'_> {
    fn pack(&self, kernel: Kernel, block: Block, space: &mut [f32], panel: &mut [f32]) {
        if self.is_step_major() {
            pack_steps(kernel.isa, kernel.word, self.block(&block).transposed(), space, panel);
        } else {
            pack_lines(self, kernel, block, space, panel);
        }
    }
}

impl Rows for Matrix<'_> {
    fn words<'a>(&'a self, kernel: Kernel, block: Block, mut space: Space<'a>) -> Matrix<'a> {
        let source = self.block(&block);
        kernel.word.view(source).unwrap_or_else(move || {
            convert(kernel.isa, kernel.word, source, &block, &mut space);
            space.into_matrix(kernel.word, &block)
        })
    }

    fn ahead(&self, Block { lines, depth }: Block) -> Ahead {
        let lines = lines.start.min(self.grid.rows)..lines.end.min(self.grid.rows);
        let source = self.block(&Block { lines, depth });
        Ahead::of(source.bytes.as_ptr(), source.grid)
    }
}

impl Operand for Matrix<'_> {
    fn costs(&self, word: Word) -> [usize; 2] {
        let converting = if word.view(*self).is_some() { 0 } else { 4 };
        match (self.grid.has_dense_rows(), self.is_step_major()) {
            (true, _) => [converting, converting + 12],
            // Steps that lie far apart miss the caches and the TLB when they are read in place.
            (_, true) if self.grid.col_stride >= 1024 => [64, 6],
            (_, true) => [8 + 12 * converting, 6],
            _ => [64, 76],
        }
    }
}

dispatch! {
    fn convert<S>(simd, word: Word, source: Matrix, block: &Block, space: &mut Space) {
        for (row, words) in space.rows(word, block).enumerate() {
            word.convert(simd, (source, row), words, 0);
        }
    }
}

/// [`Panels::pack`], by transposing the operand's rows of words.
pub(crate) fn pack_lines(
    operand: &dyn Rows,
    kernel: Kernel,
    block: Block,
    space: &mut [f32],
    panel: &mut [f32],
) {
    let (lanes, word) = (kernel.isa.lanes(), kernel.word);
    let width = block.lines.len().next_multiple_of(lanes);
    for some in blocks(block.lines.len(), lanes) {
        for chunk in blocks(block.depth.len(), CHUNK * 4 / word.element_size()) {
            let target = &mut panel[word.count(chunk.start) * width + some.start..];
            let part = Block {
                lines: shifted(&some, block.lines.start),
                depth: shifted(&chunk, block.depth.start),
            };
            let words = operand.words(kernel, part, Space { words: space, pitch: CHUNK_PITCH });
            transpose(kernel.isa, words, target, width);
        }
    }
}

pub(crate) fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

dispatch! {
    /// Up to a vector's worth of rows become columns. The last row stands in for missing ones.
    fn transpose<S>(simd, words: Matrix, target: &mut [f32], pitch: usize) {
        let (grid, mut square) = (words.grid, [simd.splat(0.0); MAX_LANES]);
        let whole = if grid.has_dense_rows() { grid.cols - grid.cols % S::LANES } else { 0 };
        if whole > 0 {
            let mut rows = [words.bytes.as_ptr(); MAX_LANES];
            for (at, row) in rows[..S::LANES].iter_mut().enumerate() {
                *row = words.dense_row(at.min(grid.rows - 1)).as_ptr();
            }
            // The last square overlaps the one before, to end with the rows.
            for step in (0..grid.cols).step_by(S::LANES).map(|it| it.min(grid.cols - S::LANES)) {
                for (vector, row) in square[..S::LANES].iter_mut().zip(rows) {
                    // SAFETY: the row has `LANES` words from `step` on.
                    *vector = unsafe { simd.load_unchecked(Float::F32, row.add(4 * step)) };
                    prefetch_far(row.wrapping_add(4 * step + 4 * CACHE_LINE));
                }
                simd.transpose(&mut square);
                let target = &mut target[step * pitch..][..(S::LANES - 1) * pitch + S::LANES];
                for (at, &vector) in square[..S::LANES].iter().enumerate() {
                    simd.store(vector, &mut target[at * pitch..]);
                }
            }
        } else {
            for step in 0..grid.cols {
                let target = &mut target[step * pitch..][..S::LANES];
                target.fill(0.0);
                words.transposed().widen_row(simd, step, target);
            }
        }
    }
}

dispatch! {
    /// [`Panels::pack`], for a `source` that has a row for each element of the depth.
    fn pack_steps<S>(simd, word: Word, source: Matrix, space: &mut [f32], panel: &mut [f32]) {
        const ROWS_AHEAD: usize = 16;
        let (grid, per_word) = (source.grid, 4 / word.element_size());
        let width = grid.cols.next_multiple_of(S::LANES);
        for (rows, target) in blocks(grid.rows, per_word).zip(panel.chunks_exact_mut(width)) {
            if word == Word::F32 {
                let ahead = source.bytes.as_ptr().wrapping_add((rows.start + ROWS_AHEAD) * grid.row_stride);
                for line in (0..grid.cols * grid.float.size()).step_by(CACHE_LINE) {
                    prefetch_far(ahead.wrapping_add(line));
                }
                simd.store(simd.splat(0.0), &mut target[width - S::LANES..]);
                source.widen_row(simd, rows.start, target);
                continue;
            }
            let target: &mut [u32] = cast_slice_mut(target);
            target.fill(0);
            for (place, row) in rows.enumerate() {
                word.convert(simd, (source, row), space, 0);
                let shift = 8 * word.element_size() * place;
                match word {
                    Word::I8Quad => interleave::<u8>(cast_slice(space), shift, &mut target[..grid.cols]),
                    _ => interleave::<u16>(cast_slice(space), shift, &mut target[..grid.cols]),
                }
            }
        }
    }
}

#[inline(always)]
fn interleave<Element: Copy + Into<u32>>(elements: &[Element], shift: usize, words: &mut [u32]) {
    for (word, &element) in words.iter_mut().zip(elements) {
        *word |= element.into() << shift;
    }
}
