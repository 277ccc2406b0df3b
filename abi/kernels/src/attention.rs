//! Scaled dot-product attention, a block of queries at a time.

use std::ops::Range;

use crate::math::exp_with;
use crate::matmul::{Terms, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::{self, Serial};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, dispatch};
use crate::{Batch, BatchMut, Cpu, Error};

const QUERY_BLOCK: usize = 64;

/// `softmax(scale * queries × keysᵀ + mask) × values`
pub struct Attention<'a> {
    /// `[batch, heads, queries, width]`
    pub queries: Batch<'a>,
    /// `[batch, key heads, keys, width]`. Consecutive query heads share a key head.
    pub keys: Batch<'a>,
    /// `[batch, key heads, keys, value width]`
    pub values: Batch<'a>,
    /// Broadcasts to `[batch, heads, queries, keys]`. Minus infinity hides a key.
    pub mask: Option<Batch<'a>>,
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// The factor on the scores.
    pub scale: f32,
}

/// Computes `attention` into `output`, `[batch, heads, queries, value width]`, and the logarithm
/// of each softmax's denominator into `log_sums`, `[batch, heads, queries, 1]`.
///
/// A query that sees no key gets zeros, as in PyTorch.
pub fn attention(
    cpu: Cpu,
    attention: Attention,
    output: BatchMut,
    log_sums: BatchMut,
) -> Result<(), Error> {
    let Attention { queries, keys, values, mask, causal, scale } = attention;
    let [batches, heads, query_count, width] = queries.shape();
    let [_, key_heads, key_count, value_width] = values.shape();
    let shapes = [keys.shape(), values.shape(), output.shape(), log_sums.shape()];
    let expected = [
        [batches, key_heads, key_count, width],
        [batches, key_heads, key_count, value_width],
        [batches, heads, query_count, value_width],
        [batches, heads, query_count, 1],
    ];
    if shapes != expected || !heads.is_multiple_of(key_heads) {
        return Err(Error::Shapes([&[queries.shape()], &shapes[..]].concat()));
    }
    let score_shape = [batches, heads, query_count, key_count];
    let mask = mask.map(|mask| mask.broadcast(score_shape)).transpose()?;

    let tasks =
        output.matrices().zip(log_sums.matrices()).flat_map(|((index, output), (_, logs))| {
            let blocks = output.row_blocks(QUERY_BLOCK).zip(logs.row_blocks(QUERY_BLOCK));
            blocks.map(move |((rows, output), (_, logs))| (index, rows, output, logs))
        });
    let pool =
        pool::sized_for(cpu.pool, score_shape.into_iter().fold(width, usize::saturating_mul));
    let cpu = Cpu { pool: &Serial, ..cpu };
    pool::for_each(pool, tasks, |scratch: &mut Scratch, (index, rows, output, logs)| {
        let shared = [index[0], index[1] / (heads / key_heads)];
        let block = Block {
            queries: queries.matrix(index).rows(rows.clone()),
            keys: keys.matrix(shared),
            values: values.matrix(shared),
            mask: mask.map(|mask| mask.matrix(index).rows(rows.clone())),
            causal_start: causal.then_some(rows.start),
            scale,
        };
        block.attend(cpu, scratch, output, logs)
    })
}

/// Some queries of one head.
#[derive(Clone, Copy)]
struct Block<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    mask: Option<Matrix<'a>>,
    /// The index of the first query, if the attention is causal.
    causal_start: Option<usize>,
    scale: f32,
}

impl Block<'_> {
    fn attend(
        self,
        cpu: Cpu,
        scratch: &mut Scratch,
        output: MatrixMut,
        mut log_sums: MatrixMut,
    ) -> Result<(), Error> {
        let (query_count, key_count) = (self.queries.grid.rows, self.keys.grid.rows);
        let space = scratch.take(key_count.saturating_mul(query_count + 1))?;
        let (mask_row, scores) = space.split_at_mut(key_count);
        // Most of a KV cache is still unfilled and masked, and is never read.
        let seen = visible_keys(cpu.isa, self, mask_row);
        let scores = &mut scores[..query_count * seen.len()];
        if !seen.is_empty() {
            let keys = self.keys.rows(seen.clone()).transposed();
            let terms = Terms::scaled(self.scale, self.queries, keys);
            multiply(cpu, terms, MatrixMut::from_f32(scores, seen.len()))?;
        }
        for row in 0..query_count {
            let scores = &mut scores[row * seen.len()..][..seen.len()];
            apply_masks(cpu.isa, self, row, seen.clone(), mask_row, scores);
            log_sums.write_row(row, &[softmax(cpu.isa, scores)]);
        }
        let weights = Matrix::from_f32(scores, seen.len()).rows(0..query_count);
        multiply(cpu, Terms::scaled(1.0, weights, self.values.rows(seen)), output)
    }
}

dispatch! {
    /// The shortest range that holds every key that any of the queries sees.
    fn visible_keys<S>(simd, block: Block, mask_row: &mut [f32]) -> Range<usize> {
        let (query_count, key_count) = (block.queries.grid.rows, block.keys.grid.rows);
        let limit = block.causal_start.map_or(key_count, |first| key_count.min(first + query_count));
        let Some(mask) = block.mask else { return 0..limit };
        let (mut start, mut end) = (limit, 0);
        let mask_row = &mut mask_row[..limit];
        let visible = |&bias: &f32| bias != f32::NEG_INFINITY;
        for row in 0..query_count {
            mask.cols(0..limit).widen_row(simd, row, mask_row);
            start = mask_row[..start].iter().position(visible).unwrap_or(start);
            end += mask_row[end..].iter().rposition(visible).map_or(0, |last| last + 1);
        }
        start.min(end)..end
    }
}

dispatch! {
    fn apply_masks<S>(
        simd,
        block: Block,
        row: usize,
        seen: Range<usize>,
        mask_row: &mut [f32],
        scores: &mut [f32],
    ) {
        if let Some(mask) = block.mask {
            mask.cols(seen.clone()).widen_row(simd, row, mask_row);
            for (score, bias) in scores.iter_mut().zip(mask_row) {
                *score += *bias;
            }
        }
        if let Some(first) = block.causal_start {
            let past = (first + row + 1).clamp(seen.start, seen.end) - seen.start;
            scores[past..].fill(f32::NEG_INFINITY);
        }
    }
}

dispatch! {
    /// Turns scores into weights, and returns the logarithm of their denominator.
    fn softmax<S>(_simd, scores: &mut [f32]) -> f32 {
        let max = fold_lanes(scores, f32::NEG_INFINITY, |a, b| if b > a || b.is_nan() { b } else { a });
        if max == f32::NEG_INFINITY {
            scores.fill(0.0);
            return 0.0;
        }
        for score in scores.iter_mut() {
            *score = exp_with(S::FUSED, *score - max);
        }
        let sum = fold_lanes(scores, 0.0, |a, b| a + b);
        let inverse = 1.0 / sum;
        for score in scores.iter_mut() {
            *score *= inverse;
        }
        max + sum.ln()
    }
}

/// A fold in independent lanes, which the compiler can vectorize.
#[inline(always)]
fn fold_lanes(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, tail) = values.as_chunks::<MAX_LANES>();
    let mut lanes = [identity; MAX_LANES];
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = combine(*lane, value);
        }
    }
    lanes.iter().chain(tail).fold(identity, |total, &value| combine(total, value))
}
