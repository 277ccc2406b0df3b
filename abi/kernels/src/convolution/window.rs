//! The inputs under each output position, which are the rows of a matmul that is never stored.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::Axis;
use crate::matmul::{Ahead, Block, Kernel, Operand, Panels, Rows, Space, Word, pack_lines};
use crate::matrix::{Grid, Matrix};
use crate::simd::dispatch;

#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    /// `[position, channel]`
    pub input: Matrix<'a>,
    pub axes: [Axis; 3],
    pub transposed: bool,
}

impl Window<'_> {
    /// The coordinates of each output position.
    #[inline(always)]
    pub fn coordinates(self, positions: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
        let [_, rows, cols] = self.axes.map(|axis| axis.output);
        let line = positions.start / cols;
        let mut next = [line / rows, line % rows, positions.start % cols];
        positions.map(move |_| {
            let at @ [plane, row, col] = next;
            next = match (row + 1 < rows, col + 1 < cols) {
                (_, true) => [plane, row, col + 1],
                (true, false) => [plane, row + 1, 0],
                (false, false) => [plane + 1, 0, 0],
            };
            at
        })
    }

    /// The input position of the first tap at `at`, if no tap is padding. All such windows are alike.
    #[inline(always)]
    pub fn inner_corner(&self, at: [usize; 3]) -> Option<usize> {
        let mut corner = 0;
        for (axis, at) in self.axes.iter().zip(at) {
            let first = (at * axis.stride).checked_sub(axis.padding)?;
            if self.transposed || first + (axis.taps - 1) * axis.dilation >= axis.input {
                return None;
            }
            corner = corner * axis.input + first;
        }
        Some(corner)
    }

    /// Calls `visit` with all the taps in turn, in runs. With each run goes the first of the
    /// consecutive input positions that it brings to the output position `at`, unless it is padding.
    #[inline(always)]
    pub fn runs(&self, at: [usize; 3], mut visit: impl FnMut(Range<usize>, Option<usize>)) {
        let Self { axes: [planes, rows, cols], transposed, .. } = self;
        let (start, mut first) = (at[2] * cols.stride, 0);
        let is_inside = start >= cols.padding && start - cols.padding + cols.taps <= cols.input;
        let run_len = if is_inside && !transposed && cols.dilation == 1 { cols.taps } else { 1 };
        for plane_tap in 0..planes.taps {
            let plane = planes.source(*transposed, at[0], plane_tap);
            for row_tap in 0..rows.taps {
                let row = plane.zip(rows.source(*transposed, at[1], row_tap));
                let line = row.map(|(plane, row)| (plane * rows.input + row) * cols.input);
                let mut tap = 0;
                while tap < cols.taps {
                    let col = cols.source(*transposed, at[2], tap);
                    visit(first..first + run_len, line.zip(col).map(|(line, col)| line + col));
                    (tap, first) = (tap + run_len, first + run_len);
                }
            }
        }
    }
}

impl Panels for Window<'_> {
    fn pack(&self, kernel: Kernel, block: Block, space: &mut [f32], panel: &mut [f32]) {
        pack_lines(self, kernel, block, space, panel);
    }
}

impl Rows for Window<'_> {
    fn words<'a>(&'a self, kernel: Kernel, block: Block, mut space: Space<'a>) -> Matrix<'a> {
        gather(kernel.isa, self, kernel.word, &block, &mut space);
        space.into_matrix(kernel.word, &block)
    }

    /// Neighbouring windows overlap, so most of the input is in the cache already.
    fn ahead(&self, _: Block) -> Ahead {
        Ahead::NONE
    }
}

impl Operand for Window<'_> {
    fn costs(&self, _: Word) -> [usize; 2] {
        [6, 20]
    }
}

dispatch! {
    fn gather<S>(simd, window: &Window, word: Word, block: &Block, space: &mut Space) {
        let (Matrix { bytes, grid }, depth) = (window.input, &block.depth);
        let (channels, size) = (grid.cols, word.element_size());
        // Then the channels of consecutive positions are one row.
        let is_packed = grid.has_dense_rows() && grid.row_stride == channels * grid.float.size();
        let [planes, rows, cols] = window.axes;
        let (run_len, run_count) = (cols.taps * channels, planes.taps * rows.taps);
        let has_short_runs = is_packed && word == Word::F32 && planes.taps == 1 && cols.dilation == 1
            && run_len <= 16 * S::LANES && depth.len() == run_count * run_len;
        let run_pitch = rows.dilation * cols.input * grid.row_stride;
        for (at, words) in window.coordinates(block.lines.clone()).zip(space.rows(word, block)) {
            if has_short_runs && let Some(corner) = window.inner_corner(at) {
                let runs = Grid { rows: run_count, cols: run_len, row_stride: run_pitch, col_stride: grid.float.size(), ..grid };
                Matrix { bytes: &bytes[corner * grid.row_stride..], grid: runs }.widen_rows(simd, words);
                continue;
            }
            window.runs(at, #[inline(always)] |taps, source| {
                let run = taps.start * channels..taps.end * channels;
                let (mut start, end) = (run.start.max(depth.start), run.end.min(depth.end));
                while start < end {
                    let (skipped, first) = (start - run.start, start - depth.start);
                    let Some(source) = source else {
                        return cast_slice_mut::<_, u8>(words)[first * size..(end - depth.start) * size].fill(0);
                    };
                    let part = if is_packed {
                        let bytes = &bytes[source * grid.row_stride + skipped * grid.float.size()..];
                        Matrix { bytes, grid: Grid { rows: 1, cols: end - start, col_stride: grid.float.size(), ..grid } }
                    } else {
                        let (position, channel) = (source + skipped / channels, skipped % channels);
                        window.input.rows(position..position + 1).cols(channel..channels.min(channel + end - start))
                    };
                    word.convert(simd, (part, 0), words, first);
                    start += part.grid.cols;
                }
            });
        }
    }
}
