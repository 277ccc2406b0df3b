//! The attention of a block of queries to one segment of their keys.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::array;
use std::ops::Range;

use super::{Block, PAGE_TOKENS, PagedAttention, Pages};
use crate::math::{exp_of_negative, tanh};
use crate::simd::{CACHE_LINE, MAX_LANES, Simd, dispatch, prefetch_far};
use crate::{Float, Isa};

/// In keys. Changing it changes the last bits of results.
pub(super) const SEGMENT: usize = 256;

const MOST_ROWS: usize = 6;

/// Writes a partial result for each query.
pub(super) fn attend(
    isa: Isa,
    attention: &PagedAttention,
    pages: Pages,
    block: &Block,
    segment: usize,
    partials: &mut [f32],
) {
    let (count, pitch) = (block.tokens.len() * attention.group(), attention.value_width() + 2);
    let tile_rows = count.div_ceil(count.div_ceil(MOST_ROWS));
    let mut scores = [[0.0; SEGMENT]; MOST_ROWS];
    for (at, partials) in partials[..count * pitch].chunks_mut(tile_rows * pitch).enumerate() {
        let tile =
            Tile { attention, pages, block, first_query: at * tile_rows, start: segment * SEGMENT };
        attend_tile(isa, tile, &mut scores, partials);
    }
}

/// A few queries of a block, whose sums fit in registers.
#[derive(Clone, Copy)]
struct Tile<'a> {
    attention: &'a PagedAttention<'a>,
    pages: Pages<'a>,
    block: &'a Block,
    first_query: usize,
    /// The segment's first position. All other positions here count from it.
    start: usize,
}

type Scores = [[f32; SEGMENT]; MOST_ROWS];

dispatch! {
    fn attend_tile<S>(simd, tile: Tile, scores: &mut Scores, partials: &mut [f32]) {
        macro_rules! shapes {
            ($($rows:literal $vectors:literal),*) => {
                match (partials.len() / (tile.attention.value_width() + 2), tile.pages.float) {
                    $(($rows, Float::Bf16) => tile.attend::<S, $rows, $vectors>(simd, Float::Bf16, scores, partials),
                    ($rows, Float::F16) => tile.attend::<S, $rows, $vectors>(simd, Float::F16, scores, partials),
                    ($rows, Float::F32) => tile.attend::<S, $rows, $vectors>(simd, Float::F32, scores, partials),)*
                    _ => unreachable!("a cache holds floats, and `MOST_ROWS` bounds the rows"),
                }
            };
        }
        if S::LANES == MAX_LANES {
            shapes!(1 4, 2 4, 3 4, 4 4, 5 4, 6 4)
        } else {
            shapes!(1 4, 2 4, 3 4, 4 2, 5 2, 6 2)
        }
    }
}

impl<'a> Tile<'a> {
    #[inline(always)]
    fn token(self, row: usize) -> usize {
        self.block.tokens.start + (self.first_query + row) / self.attention.group()
    }

    #[inline(always)]
    fn query(self, row: usize) -> &'a [f32] {
        let (group, width) = (self.attention.group(), self.attention.key_width());
        let head = self.block.kv_head * group + (self.first_query + row) % group;
        &self.attention.queries.row(self.token(row))[head * width..][..width]
    }

    #[inline(always)]
    fn seen_by(self, row: usize) -> Range<usize> {
        let Range { start, end } = self.attention.seen_by(self.token(row));
        let within = |position: usize| position.saturating_sub(self.start).min(SEGMENT);
        within(start)..within(end)
    }

    #[inline(always)]
    fn attend<S: Simd, const R: usize, const V: usize>(
        self,
        simd: S,
        float: Float,
        scores: &mut Scores,
        partials: &mut [f32],
    ) {
        let width = self.attention.value_width();
        let seen = self.seen_by(0).start..self.seen_by(R - 1).end;
        if seen.is_empty() {
            return partials.fill(0.0);
        }
        let table = &self.attention.pages_of(self.token(0))[self.start / PAGE_TOKENS..];
        let table = &table[..seen.end.div_ceil(PAGE_TOKENS)];
        let whole_pages = seen.start / PAGE_TOKENS * PAGE_TOKENS..table.len() * PAGE_TOKENS;
        self.score::<S, R, V>(simd, float, table, whole_pages.clone(), scores);
        for (row, partial) in partials.chunks_exact_mut(width + 2).enumerate() {
            let totals = softmax(
                simd,
                self.attention,
                &mut scores[row],
                whole_pages.clone(),
                self.seen_by(row),
            );
            partial[width..].copy_from_slice(&totals);
        }
        self.mix::<S, R, V>(simd, float, table, seen, scores, partials);
    }

    /// Multiplies the queries by the keys at `positions`, which are whole pages.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const V: usize>(
        self,
        simd: S,
        float: Float,
        table: &[u32],
        positions: Range<usize>,
        scores: &mut Scores,
    ) {
        let (head, line) = (self.block.kv_head, PAGE_TOKENS * float.size());
        let (queries, width) =
            (array::from_fn(|row| self.query(row).as_ptr()), self.attention.key_width());
        let tile_pages = (V * S::LANES).div_ceil(PAGE_TOKENS);
        for first in positions.clone().step_by(V * S::LANES) {
            // Vectors past the last page repeat its end.
            let places: [usize; V] =
                array::from_fn(|it| (first + it * S::LANES).min(positions.end - S::LANES));
            let keys = places.map(|at| {
                self.pages.keys(table[at / PAGE_TOKENS], head)[at % PAGE_TOKENS * float.size()..]
                    .as_ptr()
            });
            if self.first_query == 0 {
                // Pages lie apart, so the CPU does not foresee them.
                let pages = table[first / PAGE_TOKENS..].iter();
                pages.clone().take(tile_pages).for_each(|&it| fetch(self.pages.values(it, head)));
                pages
                    .skip(tile_pages)
                    .take(tile_pages)
                    .for_each(|&it| fetch(self.pages.keys(it, head)));
            }
            let mut sums = [[simd.splat(0.0); V]; R];
            // SAFETY: a query has `width` elements, and the keys of a page as many lines.
            unsafe { accumulate(simd, float, queries, keys, (width, line), &mut sums) };
            for row in 0..R {
                for vector in 0..V {
                    simd.store(sums[row][vector], &mut scores[row][places[vector]..]);
                }
            }
        }
    }

    /// Sums the values at `positions` by their weights. Later slots of a page are not read,
    /// since they may hold anything.
    #[inline(always)]
    fn mix<S: Simd, const R: usize, const V: usize>(
        self,
        simd: S,
        float: Float,
        table: &[u32],
        positions: Range<usize>,
        weights: &Scores,
        partials: &mut [f32],
    ) {
        let (width, size) = (self.attention.value_width(), float.size());
        let values_from = |at: usize| {
            &self.pages.values(table[at / PAGE_TOKENS], self.block.kv_head)
                [at % PAGE_TOKENS * width * size..]
        };
        let whole = width - width % S::LANES;
        for first in (0..whole).step_by(V * S::LANES) {
            let places: [usize; V] =
                array::from_fn(|it| (first + it * S::LANES).min(whole - S::LANES));
            let (mut sums, mut at) = ([[simd.splat(0.0); V]; R], positions.start);
            while at < positions.end {
                let end = positions.end.min((at / PAGE_TOKENS + 1) * PAGE_TOKENS);
                let rows = array::from_fn(|row| weights[row][at..end].as_ptr());
                let values = values_from(at).as_ptr();
                let columns = places.map(|place| values.wrapping_add(place * size));
                // SAFETY: the weights and the page have these tokens, and a value has these lanes.
                unsafe {
                    accumulate(simd, float, rows, columns, (end - at, width * size), &mut sums)
                };
                at = end;
            }
            for row in 0..R {
                for vector in 0..V {
                    simd.store(
                        sums[row][vector],
                        &mut partials[row * (width + 2) + places[vector]..],
                    );
                }
            }
        }
        for element in whole..width {
            for row in 0..R {
                let terms = positions
                    .clone()
                    .map(|at| weights[row][at] * float.read(&values_from(at)[element * size..]));
                partials[row * (width + 2) + element] = terms.fold(0.0, |sum, term| sum + term);
            }
        }
    }
}

#[inline(always)]
fn fetch(bytes: &[u8]) {
    bytes.chunks(CACHE_LINE).for_each(|line| prefetch_far(line.as_ptr()));
}

/// # Safety
/// Each row must have `steps` elements, and each column a vector at each step, `pitch` bytes apart.
#[inline(always)]
unsafe fn accumulate<S: Simd, const R: usize, const V: usize>(
    simd: S,
    float: Float,
    rows: [*const f32; R],
    columns: [*const u8; V],
    (steps, pitch): (usize, usize),
    sums: &mut [[S::Vector; V]; R],
) {
    for step in 0..steps {
        for vector in 0..V {
            // SAFETY: the caller's promise.
            unsafe {
                let column = simd.load_unchecked(float, columns[vector].add(step * pitch));
                for row in 0..R {
                    let factor = simd.splat(rows[row].add(step).read());
                    sums[row][vector] = simd.mul_add(factor, column, sums[row][vector]);
                }
            }
        }
    }
}

/// Turns the `computed` products into weights, which are 0 outside `seen`. Gives the largest
/// score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(
    simd: S,
    attention: &PagedAttention,
    scores: &mut [f32; SEGMENT],
    computed: Range<usize>,
    seen: Range<usize>,
) -> [f32; 2] {
    let (scale, mut lanes) = (attention.scale, [0.0; MAX_LANES]);
    for page in scores[computed.clone()].as_chunks_mut::<PAGE_TOKENS>().0 {
        *page = match attention.soft_cap {
            Some(cap) => tanh(page.map(|it| it * (scale / cap))).map(|it| it * cap),
            None => page.map(|it| it * scale),
        };
    }
    scores[computed.start..seen.start.min(computed.end)].fill(f32::NEG_INFINITY);
    scores[seen.end.max(computed.start)..computed.end].fill(f32::NEG_INFINITY);
    let (scores, mut tops) = (&mut scores[computed], simd.splat(f32::MIN));
    for scores in scores.chunks_exact(S::LANES) {
        tops = simd.max(simd.load(scores), tops);
    }
    simd.store(tops, &mut lanes);
    let top = lanes[..S::LANES].iter().fold(f32::MIN, |top, &it| if it > top { it } else { top });
    let mut sums = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = exp_of_negative(simd, simd.sub(simd.load(scores), simd.splat(top)));
        simd.store(weights, scores);
        sums = simd.add(sums, weights);
    }
    [top, simd.sums([sums; 4])[0]]
}
