//! Four-bit weights as panels of `f32`, for matmuls with many rows.

use super::{MIDPOINT, PREFETCH_BYTES, Weights};
use crate::matmul::{Block, Kernel, Panels};
use crate::matrix::blocks;
use crate::simd::{MAX_LANES, dispatch, prefetch};

impl Panels for Weights<'_> {
    fn pack(&self, kernel: Kernel, block: Block, _: &mut [f32], panel: &mut [f32]) {
        unpack(kernel.isa, self, block, panel);
    }
}

dispatch! {
    fn unpack<S>(simd, weights: &Weights, part: Block, panel: &mut [f32]) {
        let (&Weights { nibbles, scales, block, k }, Block { lines, depth }) = (weights, part);
        let (width, group_len) = (lines.len().next_multiple_of(S::LANES), k / scales.grid.rows);
        for group in depth.start / group_len..depth.end.div_ceil(group_len) {
            let steps = depth.start.max(group * group_len)..depth.end.min((group + 1) * group_len);
            for some in blocks(lines.len(), S::LANES) {
                let (col, mut pairs) = (lines.start + some.start, [0.0; 2 * MAX_LANES]);
                let own_scales = scales.cols(2 * col..2 * (col + some.len()));
                own_scales.widen_row(simd, group, &mut pairs);
                prefetch(own_scales.bytes.as_ptr().wrapping_add((group + 2) * scales.grid.row_stride));
                let (mut factors, mut offsets) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
                for (lane, [scale, zero]) in pairs.as_chunks().0.iter().enumerate() {
                    (factors[lane], offsets[lane]) = (*scale, zero - MIDPOINT * scale);
                }
                let (factors, offsets) = (simd.load(&factors), simd.load(&offsets));
                let (first, within) = (col & !(block - 1), col & (block - 1));
                let line = (scales.grid.cols / 2 - first).min(block) / 2;
                let source = &nibbles[first / 2 * k + steps.start * line..][..steps.len() * line];
                let targets = panel[(steps.start - depth.start) * width..].chunks_exact_mut(width);
                let (is_high, byte) = (within >= line, within & (block / 2 - 1));
                for (bytes, target) in source.chunks_exact(line).zip(targets) {
                    prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES));
                    let values = if 2 * line == block {
                        let [low, high] = simd.nibbles(&bytes[byte..]);
                        if is_high { high } else { low }
                    } else {
                        simd.load(&alternating(&bytes[within / 2..]))
                    };
                    simd.store(simd.mul_add(values, factors, offsets), &mut target[some.start..]);
                }
            }
        }
    }
}

/// The first nibbles of a short block's line.
#[cold]
fn alternating(bytes: &[u8]) -> [f32; MAX_LANES] {
    std::array::from_fn(|at| {
        bytes.get(at / 2).map_or(0.0, |byte| (byte >> (at % 2 * 4) & 15).into())
    })
}
