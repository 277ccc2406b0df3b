//! A 1-D input with a row for each channel, as audio models have it.
//!
//! What one tap of one channel sees is a slice of that row, and a step of a panel. So the weights are
//! read in place, and nothing is transposed.

use super::Axis;
use crate::Float;
use crate::matmul::{Block, Kernel, Panels};
use crate::matrix::{Grid, Matrix};
use crate::simd::{CACHE_LINE, Simd, dispatch, prefetch};

pub(super) struct Signal<'a> {
    /// `[channel, position]`
    pub input: Matrix<'a>,
    pub axis: Axis,
}

impl Panels for Signal<'_> {
    fn pack(&self, kernel: Kernel, block: Block, _: &mut [f32], panel: &mut [f32]) {
        pack(kernel.isa, self, block, panel);
    }
}

dispatch! {
    fn pack<S>(simd, signal: &Signal, block: Block, panel: &mut [f32]) {
        const CHANNELS_AHEAD: usize = 4;
        let (Axis { input, taps, stride, padding, dilation, .. }, Block { lines, depth }) = (signal.axis, block);
        let (grid, width) = (signal.input.grid, lines.len().next_multiple_of(S::LANES));
        let col_stride = grid.col_stride.saturating_mul(stride);
        for first_step in depth.clone().take(taps) {
            let (first_channel, shift) = (first_step / taps, first_step % taps * dilation);
            // The output positions to which this tap brings no padding.
            let [start, end] = [padding, padding + input]
                .map(|edge| edge.saturating_sub(shift).div_ceil(stride).clamp(lines.start, lines.end));
            for (channel, step) in (first_channel..).zip((first_step..depth.end).step_by(taps)) {
                let target = &mut panel[(step - depth.start) * width..][..width];
                if end - start < width {
                    target.fill(0.0);
                }
                if start == end {
                    continue;
                }
                let bytes = &signal.input.bytes[channel * grid.row_stride + (start * stride + shift - padding) * grid.col_stride..];
                for line in (0..=width * col_stride.min(8)).step_by(CACHE_LINE) {
                    prefetch(bytes.as_ptr().wrapping_add(CHANNELS_AHEAD * grid.row_stride + line));
                }
                let seen = Matrix { bytes, grid: Grid { rows: 1, cols: end - start, col_stride, ..grid } };
                widen(simd, seen, &mut target[start - lines.start..]);
            }
        }
    }
}

/// [`Matrix::widen_row`], but also in vectors for a stride of 2, which is common.
#[inline(always)]
fn widen<S: Simd>(simd: S, row: Matrix, target: &mut [f32]) {
    let Grid { float, cols, col_stride, .. } = row.grid;
    if (float, col_stride) != (Float::F32, 8) || cols < S::LANES {
        return row.widen_row(simd, 0, target);
    }
    // The last vector overlaps the one before, to end with the row.
    for col in (0..cols).step_by(S::LANES).map(|it| it.min(cols - S::LANES)) {
        let source = &row.bytes[8 * col..];
        // The second load starts one element early, so as not to read past the last one.
        let (low, high) =
            (simd.widen(float, source), simd.widen(float, &source[4 * (S::LANES - 1)..]));
        simd.store(simd.evens_and_odds(low, high), &mut target[col..]);
    }
}
