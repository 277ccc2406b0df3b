//! Scaled dot-product attention. Query heads that share keys and values read them once, and keys
//! that the mask hides are not read at all.

mod blocked;
mod mask;
mod streamed;

use mask::{Mask, Masks};

use crate::matmul::{Kernel, Word};
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::Scratch;
use crate::{Batch, BatchMut, Cpu, Error, pool};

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

/// Some queries of one head.
struct Part<'a> {
    /// The batch and the key head.
    shared: [usize; 2],
    queries: Matrix<'a>,
    mask: Mask<'a>,
    output: MatrixMut<'a>,
    log_sums: MatrixMut<'a>,
}

/// What the parts of one task have in common.
#[derive(Clone, Copy)]
struct Head<'a> {
    keys: Matrix<'a>,
    values: Matrix<'a>,
    scale: f32,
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
    if output.shape().contains(&0) {
        return Ok(());
    }
    let pool =
        pool::sized_for(cpu.pool, score_shape.into_iter().fold(width, usize::saturating_mul));
    let kernel = Kernel { isa: cpu.isa, word: Word::F32 };
    let is_streamed = query_count <= streamed::MOST_QUERIES;
    let (part_len, most_queries) = match is_streamed {
        true => (query_count, streamed::MOST_QUERIES),
        false => (kernel.width(), blocked::MOST_QUERIES),
    };
    let masks = Masks::survey(Cpu { pool, ..cpu }, mask, causal, score_shape, part_len)?;

    let (mut parts, count) = (Vec::new(), batches * heads * query_count.div_ceil(part_len));
    parts
        .try_reserve_exact(count)
        .map_err(|_| Error::OutOfMemory(count.saturating_mul(size_of::<Part>())))?;
    for ((index, output), (_, log_sums)) in output.matrices().zip(log_sums.matrices()) {
        let shared = [index[0], index[1] / (heads / key_heads)];
        for ((rows, output), (_, log_sums)) in
            output.row_blocks(part_len).zip(log_sums.row_blocks(part_len))
        {
            let (queries, mask) = (queries.matrix(index).rows(rows.clone()), masks.of(index, rows));
            parts.push(Part { shared, queries, mask, output, log_sums });
        }
    }
    let least_tasks = pool.threads() * if is_streamed { 1 } else { 4 };
    let together = (count / least_tasks).clamp(1, most_queries / part_len);
    let tasks = parts.chunk_by_mut(|one, next| one.shared == next.shared).flat_map(|sharing| {
        sharing.chunks_mut(sharing.len().div_ceil(sharing.len().div_ceil(together)))
    });
    pool::for_each(pool, tasks, |scratch: &mut Scratch, parts| {
        let shared = parts[0].shared;
        let head = Head { keys: keys.matrix(shared), values: values.matrix(shared), scale };
        match is_streamed {
            true => streamed::attend(cpu.isa, head, parts, scratch),
            false => blocked::attend(kernel, head, parts, scratch),
        }
    })
}

/// The shortest range that holds every key that any of the parts sees.
fn keys_seen(parts: &[Part]) -> std::ops::Range<usize> {
    let ranges = parts.iter().map(|part| part.mask.seen.clone()).filter(|it| !it.is_empty());
    ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0)
}

/// The factor that makes a softmax's weights sum to 1, and the logarithm of its denominator.
#[inline(always)]
fn normalizer(max: f32, sum: f32) -> [f32; 2] {
    if sum == 0.0 { [0.0; 2] } else { [1.0 / sum, max + sum.ln()] }
}
