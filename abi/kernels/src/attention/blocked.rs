//! Attention for many queries: a block of keys at a time, with an online softmax.
//!
//! Vector lanes run across the queries. So the softmax needs no sums across lanes, its weights
//! are a panel as they lie, and keys and values are never transposed.

use std::ops::Range;

use super::{Head, Part, keys_seen, normalizer};
use crate::Error;
use crate::math::exp_of_negative;
use crate::matmul::{
    Ahead, Block, Epilogue, GRAIN, Kernel, PACK_SPACE, Panels, Rows, Start, write_transposed,
};
use crate::matrix::{Matrix, MatrixMut, blocks};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, dispatch};

/// Of one task. They share the cost of converting the keys and values.
pub(super) const MOST_QUERIES: usize = 4 * GRAIN;
/// The scores of a part for this many keys stay in the first-level cache.
const MOST_KEYS: usize = 128;

/// A part's state. Each member has a column for each query, up to whole vectors.
struct Running<'a> {
    lanes: usize,
    /// `[width]`
    queries: &'a mut [f32],
    /// `[value width]`: the weighted values so far.
    results: &'a mut [f32],
    /// The highest score so far, to which the weights are relative.
    maxima: &'a mut [f32],
    /// Of the weights.
    sums: &'a mut [f32],
}

pub(super) fn attend(
    kernel: Kernel,
    head: Head,
    parts: &mut [Part],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (isa, seen) = (kernel.isa, keys_seen(parts));
    let (width, value_width) = (head.keys.grid.cols, head.values.grid.cols);
    let result_rows = value_width.next_multiple_of(MAX_LANES);
    let state_len = (width + result_rows + 2) * kernel.width();
    let score_len = MOST_KEYS * kernel.width();
    let [states, key_space, value_space, scores, biases, space] = scratch.take_parts([
        parts.len() * state_len,
        MOST_KEYS * width,
        MOST_KEYS * value_width,
        score_len,
        score_len,
        PACK_SPACE.max(Epilogue::space(value_width)),
    ])?;
    let mut states = Vec::from_iter(parts.iter().zip(states.chunks_exact_mut(state_len)).map(
        |(part, state)| {
            let lanes = part.queries.grid.rows.next_multiple_of(isa.lanes());
            let (queries, state) = state.split_at_mut(width * lanes);
            let (results, state) = state.split_at_mut(result_rows * lanes);
            let (maxima, sums) = state[..2 * lanes].split_at_mut(lanes);
            let all = Block { lines: 0..part.queries.grid.rows, depth: 0..width };
            part.queries.pack(kernel, all, space, queries);
            results.fill(0.0);
            maxima.fill(f32::MIN);
            sums.fill(0.0);
            Running { lanes, queries, results, maxima, sums }
        },
    ));

    let block_len =
        seen.len().div_ceil(seen.len().div_ceil(MOST_KEYS).max(1)).max(1).next_multiple_of(8);
    for block in blocks(seen.len(), block_len).map(|it| seen.start + it.start..seen.start + it.end)
    {
        let keys = widened(kernel, head.keys.rows(block.clone()), key_space);
        let values = widened(kernel, head.values.rows(block.clone()), value_space);
        let next = block.end..seen.end.min(block.end + block_len);
        let ahead = &mut [head.keys, head.values]
            .map(|it| it.ahead(Block { lines: next.clone(), depth: 0..it.grid.cols }));
        for (Part { mask, queries, .. }, state) in parts.iter().zip(&mut states) {
            let own = block.start.max(mask.seen.start)..block.end.min(mask.seen.end);
            if own.is_empty() {
                continue;
            }
            let (within, lanes) = (own.start - block.start..own.end - block.start, state.lanes);
            multiply(
                kernel,
                keys.rows(within.clone()),
                (state.queries, lanes),
                (scores, Start::Zero),
                ahead,
            );
            let biased = mask.biases.filter(|_| mask.first_biased < own.end).map(|all| {
                all.pack(
                    kernel,
                    Block { lines: 0..queries.grid.rows, depth: own.clone() },
                    space,
                    biases,
                );
                &*biases
            });
            let scores = &mut scores[..own.len() * lanes];
            let terms = ScoreTerms {
                scale: head.scale,
                biases: biased,
                keys: own,
                causal_start: mask.causal_start,
            };
            weigh(isa, terms, scores, state, value_width);
            multiply(
                kernel,
                values.rows(within).transposed(),
                (scores, lanes),
                (state.results, Start::Continue),
                ahead,
            );
        }
    }

    for (part, state) in parts.iter_mut().zip(&mut states) {
        let rows = part.queries.grid.rows;
        for (row, sum) in state.sums[..rows].iter_mut().enumerate() {
            let [factor, log_sum] = normalizer(state.maxima[row], *sum);
            part.log_sums.write(row, 0, log_sum);
            *sum = factor;
        }
        scale_columns(isa, state.results, state.sums);
        write_transposed(
            isa,
            &Epilogue::PLAIN,
            (state.results, state.lanes),
            space,
            part.output.rows(0..rows),
        );
    }
    Ok(())
}

dispatch! {
    fn scale_columns<S>(simd, rows: &mut [f32], factors: &[f32]) {
        for row in rows.chunks_exact_mut(factors.len()) {
            for (values, factors) in row.chunks_exact_mut(S::LANES).zip(factors.chunks_exact(S::LANES)) {
                simd.store(simd.mul(simd.load(values), simd.load(factors)), values);
            }
        }
    }
}

/// A dense copy in `f32`. The rows of one head usually lie too far apart for the caches.
fn widened<'a>(kernel: Kernel, matrix: Matrix, space: &'a mut [f32]) -> Matrix<'a> {
    matrix.widen(kernel.isa, space);
    Matrix::pitched(space, [matrix.grid.rows, matrix.grid.cols], matrix.grid.cols)
}

/// Any number of rows times one panel.
#[inline(always)]
fn multiply(
    kernel: Kernel,
    rows: Matrix,
    (panel, lanes): (&[f32], usize),
    (sums, start): (&mut [f32], Start),
    ahead: &mut [Ahead; 2],
) {
    let mut sums = MatrixMut::pitched(sums, [rows.grid.rows, lanes], lanes);
    for tile in blocks(rows.grid.rows, kernel.height()) {
        kernel.multiply(rows.rows(tile.clone()), panel, start, sums.rows(tile), ahead);
    }
}

/// What turns the products of keys and queries into scores.
struct ScoreTerms<'a> {
    scale: f32,
    /// They lie like the scores.
    biases: Option<&'a [f32]>,
    keys: Range<usize>,
    causal_start: Option<usize>,
}

dispatch! {
    /// Turns products into weights, and brings the state to the same maxima.
    fn weigh<S>(simd, terms: ScoreTerms, scores: &mut [f32], state: &mut Running, value_width: usize) {
        match state.lanes / S::LANES {
            1 => weigh_vectors::<S, 1>(simd, terms, scores, state, value_width),
            2 => weigh_vectors::<S, 2>(simd, terms, scores, state, value_width),
            _ => weigh_vectors::<S, 3>(simd, terms, scores, state, value_width),
        }
    }
}

#[inline(always)]
fn weigh_vectors<S: Simd, const VECTORS: usize>(
    simd: S,
    terms: ScoreTerms,
    scores: &mut [f32],
    state: &mut Running,
    value_width: usize,
) {
    let (lanes, zero) = (VECTORS * S::LANES, simd.splat(0.0));
    let (mut maxima, mut sums, mut shrinking) = ([zero; VECTORS], [zero; VECTORS], [zero; VECTORS]);
    for (at, max) in maxima.iter_mut().enumerate() {
        *max = simd.load(&state.maxima[at * S::LANES..]);
    }
    let (before, scale) = (maxima, simd.splat(terms.scale));
    let diagonal = terms.causal_start.unwrap_or(usize::MAX);
    for (row, (scores, key)) in scores.chunks_exact_mut(lanes).zip(terms.keys).enumerate() {
        let biases =
            terms.biases.map_or(&[0.0; 3 * MAX_LANES][..lanes], |all| &all[row * lanes..][..lanes]);
        for (scores, biases) in scores.chunks_exact_mut(S::LANES).zip(biases.chunks_exact(S::LANES))
        {
            simd.store(simd.mul_add(simd.load(scores), scale, simd.load(biases)), scores);
        }
        if key > diagonal {
            scores[..key - diagonal].fill(f32::NEG_INFINITY);
        }
        for (max, scores) in maxima.iter_mut().zip(scores.chunks_exact(S::LANES)) {
            *max = simd.max(simd.load(scores), *max);
        }
    }
    for scores in scores.chunks_exact_mut(lanes) {
        for (at, scores) in scores.chunks_exact_mut(S::LANES).enumerate() {
            let weights = exp_of_negative(simd, simd.sub(simd.load(scores), maxima[at]));
            simd.store(weights, scores);
            sums[at] = simd.add(sums[at], weights);
        }
    }
    for (at, shrinking) in shrinking.iter_mut().enumerate() {
        *shrinking = exp_of_negative(simd, simd.sub(before[at], maxima[at]));
        let total = &mut state.sums[at * S::LANES..];
        simd.store(simd.mul_add(simd.load(total), *shrinking, sums[at]), total);
        simd.store(maxima[at], &mut state.maxima[at * S::LANES..]);
    }
    for results in state.results.chunks_exact_mut(lanes).take(value_width) {
        for (results, shrinking) in results.chunks_exact_mut(S::LANES).zip(shrinking) {
            simd.store(simd.mul(simd.load(results), shrinking), results);
        }
    }
}
