//! Attention for a few queries, as in decoding: two streamed matmuls around a softmax.

use std::ops::Range;

use super::{Head, Mask, Part, keys_seen, normalizer};
use crate::math::exp_of_negative;
use crate::matmul::{Terms, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, dispatch};
use crate::{Cpu, Error, Isa, Serial};

/// Of one task, over all of its heads.
pub(super) const MOST_QUERIES: usize = 8;

pub(super) fn attend(
    isa: Isa,
    head: Head,
    parts: &mut [Part],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (cpu, seen) = (Cpu { isa, pool: &Serial }, keys_seen(parts));
    let (width, value_width) = (head.keys.grid.cols, head.values.grid.cols);
    let (rows, pitch) =
        (parts.len() * parts[0].queries.grid.rows, seen.len().max(1).next_multiple_of(MAX_LANES));
    let [queries, scores, biases, results] =
        scratch.take_parts([rows * width, rows * pitch, pitch, rows * value_width])?;
    gather_queries(isa, parts, queries);
    let keys = head.keys.rows(seen.clone()).transposed();
    let terms = Terms::scaled(head.scale, Matrix::pitched(queries, [rows, width], width), keys);
    multiply(cpu, terms, MatrixMut::pitched(scores, [rows, seen.len()], pitch))?;
    let mut each = scores.chunks_exact_mut(pitch);
    for part in &mut *parts {
        for (row, scores) in (0..part.queries.grid.rows).zip(&mut each) {
            let log_sum = softmax(isa, &part.mask, row, seen.clone(), biases, scores);
            part.log_sums.write(row, 0, log_sum);
        }
    }
    let weights = Matrix::pitched(scores, [rows, seen.len()], pitch);
    let terms = Terms::scaled(1.0, weights, head.values.rows(seen));
    multiply(cpu, terms, MatrixMut::pitched(results, [rows, value_width], value_width))?;
    scatter_results(isa, results, parts);
    Ok(())
}

dispatch! {
    fn gather_queries<S>(simd, parts: &[Part], target: &mut [f32]) {
        for (at, Part { queries, .. }) in parts.iter().enumerate() {
            for row in 0..queries.grid.rows {
                let start = (at * queries.grid.rows + row) * queries.grid.cols;
                queries.widen_row(simd, row, &mut target[start..]);
            }
        }
    }
}

dispatch! {
    fn scatter_results<S>(simd, results: &[f32], parts: &mut [Part]) {
        let mut each = results.chunks_exact(parts[0].output.grid().cols);
        for Part { output, .. } in parts {
            for (row, values) in (0..output.grid().rows).zip(&mut each) {
                output.write_row(simd, row, values);
            }
        }
    }
}

dispatch! {
    /// Turns a query's scores for `keys` into weights, and returns the logarithm of their denominator.
    fn softmax<S>(simd, mask: &Mask, row: usize, keys: Range<usize>, biases: &mut [f32], scores: &mut [f32]) -> f32 {
        if let Some(all) = mask.biases {
            all.cols(keys.clone()).widen_row(simd, row, biases);
            for (score, bias) in scores[..keys.len()].iter_mut().zip(biases) {
                *score += *bias;
            }
        }
        let end = mask.causal_start.map_or(keys.end, |first| (first + row + 1).clamp(keys.start, keys.end));
        scores[end - keys.start..].fill(f32::NEG_INFINITY);

        let (mut lanes, mut tops) = ([0.0; MAX_LANES], simd.splat(f32::MIN));
        for scores in scores.chunks_exact(S::LANES) {
            tops = simd.max(simd.load(scores), tops);
        }
        simd.store(tops, &mut lanes);
        let (max, mut sums) = (lanes[..S::LANES].iter().fold(f32::MIN, |a, &b| a.max(b)), simd.splat(0.0));
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = exp_of_negative(simd, simd.sub(simd.load(scores), simd.splat(max)));
            simd.store(weights, scores);
            sums = simd.add(sums, weights);
        }
        let [factor, log_sum] = normalizer(max, simd.sums([sums; 4])[0]);
        for scores in scores.chunks_exact_mut(S::LANES) {
            simd.store(simd.mul(simd.load(scores), simd.splat(factor)), scores);
        }
        log_sum
    }
}
