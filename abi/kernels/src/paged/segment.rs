//! The attention of a block of queries to one segment of their keys.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::ops::Range;
use std::ptr;

use bytemuck::cast_slice_mut;

use super::{Block, PAGE_TOKENS, PagedAttention, Pages};
use crate::math::{exp_of_negative, tanh};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Simd, dispatch, prefetch};
use crate::{Error, Float, Isa};

/// In keys. Changing it changes the last bits of results.
pub(super) const SEGMENT: usize = 256;

const MOST_ROWS: usize = 6;

type Scores = [[f32; SEGMENT]; MOST_ROWS];

/// Writes a partial result for each query.
pub(super) fn attend(
    isa: Isa,
    attention: &PagedAttention,
    pages: Pages,
    (block, segment): (&Block, usize),
    partials: &mut [f32],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (group, key_width, value_width) =
        (attention.group(), attention.keys.width, attention.values.width);
    let (count, start) = (block.tokens.len() * group, segment * SEGMENT);
    let tile_rows = count.div_ceil(count.div_ceil(MOST_ROWS));
    let [scores, queries] = scratch.take_parts([MOST_ROWS * SEGMENT, tile_rows * key_width])?;
    let scores: &mut Scores = &mut cast_slice_mut(scores)[0];
    let table = &attention.pages_of(block.tokens.start)[start / PAGE_TOKENS..];
    let mut each = block.tokens.clone().flat_map(|token| {
        let heads =
            (0..group).map(move |it| attention.queries.head(token, block.kv_head * group + it));
        let within = |position: usize| position.saturating_sub(start).min(SEGMENT);
        let Range { start, end } = attention.seen_by(token);
        heads.map(move |query| (query, within(start)..within(end)))
    });
    for (at, partials) in
        partials[..count * (value_width + 2)].chunks_mut(tile_rows * (value_width + 2)).enumerate()
    {
        let (mut seen, rows) = ([const { 0..0 }; MOST_ROWS], tile_rows.min(count - at * tile_rows));
        for ((target, range), (query, own)) in
            queries.chunks_exact_mut(key_width).zip(&mut seen).zip(&mut each)
        {
            target.iter_mut().zip(query).for_each(|(scaled, it)| *scaled = it * attention.scale);
            *range = own;
        }
        let positions = seen[0].start..seen[rows - 1].end;
        if positions.is_empty() {
            partials.fill(0.0);
            continue;
        }
        let table = &table[..positions.end.div_ceil(PAGE_TOKENS)];
        let tile =
            Tile { pages, table, head: block.kv_head, rows, key_width, value_width, positions };
        score(isa, &tile, queries, scores);
        softmax(isa, &tile, &seen[..rows], attention.soft_cap, scores, partials);
        mix(isa, &tile, scores, partials);
    }
    Ok(())
}

/// A few queries of a block, whose sums fit in registers.
struct Tile<'a> {
    pages: Pages<'a>,
    /// The segment's pages, as far as they are seen.
    table: &'a [u32],
    head: usize,
    rows: usize,
    key_width: usize,
    value_width: usize,
    /// Those that any of the queries sees, counted from the segment's start.
    positions: Range<usize>,
}

/// Calls a method of the tile with constants for its rows, its vectors and the cache's type.
macro_rules! shaped {
    ($tile:ident.$method:ident::<$S:ident>($($argument:expr),*)) => {
        match $tile.rows {
            1 => shaped!(@typed $tile.$method::<$S, 1, 4>($($argument),*)),
            2 => shaped!(@typed $tile.$method::<$S, 2, 4>($($argument),*)),
            3 => shaped!(@typed $tile.$method::<$S, 3, 4>($($argument),*)),
            4 if const { $S::LANES == MAX_LANES } => shaped!(@typed $tile.$method::<$S, 4, 4>($($argument),*)),
            5 if const { $S::LANES == MAX_LANES } => shaped!(@typed $tile.$method::<$S, 5, 4>($($argument),*)),
            _ if const { $S::LANES == MAX_LANES } => shaped!(@typed $tile.$method::<$S, 6, 4>($($argument),*)),
            4 => shaped!(@typed $tile.$method::<$S, 4, 2>($($argument),*)),
            5 => shaped!(@typed $tile.$method::<$S, 5, 2>($($argument),*)),
            _ => shaped!(@typed $tile.$method::<$S, 6, 2>($($argument),*)),
        }
    };
    (@typed $tile:ident.$method:ident::<$S:ident, $rows:literal, $vectors:literal>($($argument:expr),*)) => {
        match $tile.pages.float {
            Float::Bf16 => $tile.$method::<$S, $rows, $vectors>(Float::Bf16, $($argument),*),
            Float::F16 => $tile.$method::<$S, $rows, $vectors>(Float::F16, $($argument),*),
            Float::F32 => $tile.$method::<$S, $rows, $vectors>(Float::F32, $($argument),*),
            Float::I8 => unreachable!("a cache holds floats"),
        }
    };
}

dispatch! {
    fn score<S>(simd, tile: &Tile, queries: &[f32], scores: &mut Scores) {
        shaped!(tile.score::<S>(simd, queries, scores))
    }
}

dispatch! {
    fn mix<S>(simd, tile: &Tile, weights: &Scores, partials: &mut [f32]) {
        shaped!(tile.mix::<S>(simd, weights, partials))
    }
}

impl Tile<'_> {
    #[inline(always)]
    fn whole_pages(&self) -> Range<usize> {
        self.positions.start / PAGE_TOKENS * PAGE_TOKENS..self.table.len() * PAGE_TOKENS
    }

    /// The bytes from one of the table's pages to a later one, which the CPU cannot foresee.
    #[inline(always)]
    fn distance(&self, page: usize, later: usize) -> isize {
        self.table.get(later).map_or(0, |&later| self.pages.distance(self.table[page], later))
    }

    /// Multiplies the queries by the keys of whole pages.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const V: usize>(
        &self,
        float: Float,
        simd: S,
        queries: &[f32],
        scores: &mut Scores,
    ) {
        let &Self { pages, table, head, key_width, .. } = self;
        let (positions, mut rows) = (self.whole_pages(), [queries.as_ptr(); R]);
        for row in 0..R {
            rows[row] = queries[row * key_width..][..key_width].as_ptr();
        }
        let tile_pages = (V * S::LANES).div_ceil(PAGE_TOKENS);
        for first in positions.clone().step_by(V * S::LANES) {
            let (mut places, mut keys) = ([0; V], [ptr::null(); V]);
            for vector in 0..V {
                // Vectors past the last page repeat its end.
                let at = (first + vector * S::LANES).min(positions.end - S::LANES);
                let page = pages.keys(table[at / PAGE_TOKENS], head);
                (places[vector], keys[vector]) =
                    (at, page[at % PAGE_TOKENS * float.size()..].as_ptr());
            }
            let mut ahead = [ptr::null(); V];
            for vector in 0..V {
                let page = places[vector] / PAGE_TOKENS;
                ahead[vector] =
                    keys[vector].wrapping_offset(self.distance(page, page + tile_pages.max(2)));
            }
            let (mut sums, line) = ([[simd.splat(0.0); V]; R], PAGE_TOKENS * float.size());
            // SAFETY: a query has `key_width` elements, and the keys of a page as many lines.
            unsafe { accumulate(simd, float, rows, [keys, ahead], (key_width, line), &mut sums) };
            for row in 0..R {
                for vector in 0..V {
                    simd.store(sums[row][vector], &mut scores[row][places[vector]..]);
                }
            }
        }
    }

    /// The values of a page, from a position on.
    #[inline(always)]
    fn values_from(&self, at: usize, float: Float) -> &[u8] {
        let page = self.pages.values(self.table[at / PAGE_TOKENS], self.head);
        &page[at % PAGE_TOKENS * self.value_width * float.size()..]
    }

    /// Sums the values by their weights. Later slots of a page are not read, since they may hold anything.
    #[inline(always)]
    fn mix<S: Simd, const R: usize, const V: usize>(
        &self,
        float: Float,
        simd: S,
        weights: &Scores,
        partials: &mut [f32],
    ) {
        let (width, size, positions) = (self.value_width, float.size(), self.positions.clone());
        let whole = width - width % S::LANES;
        assert!(positions.end <= SEGMENT);
        for first in (0..whole).step_by(V * S::LANES) {
            let (mut sums, mut places, mut at) =
                ([[simd.splat(0.0); V]; R], [0; V], positions.start);
            for vector in 0..V {
                places[vector] = (first + vector * S::LANES).min(whole - S::LANES);
            }
            while at < positions.end {
                let end = positions.end.min((at / PAGE_TOKENS + 1) * PAGE_TOKENS);
                let (mut rows, mut columns) =
                    ([ptr::null(); R], [self.values_from(at, float).as_ptr(); V]);
                for row in 0..R {
                    rows[row] = weights[row].as_ptr().wrapping_add(at);
                }
                let (page, mut ahead) = (at / PAGE_TOKENS, columns);
                let distance = self.distance(page, page + 2);
                for vector in 0..V {
                    columns[vector] = columns[vector].wrapping_add(places[vector] * size);
                    ahead[vector] = columns[vector].wrapping_offset(distance);
                }
                // SAFETY: the weights and the page have these tokens, and a value has these lanes.
                unsafe {
                    accumulate(
                        simd,
                        float,
                        rows,
                        [columns, ahead],
                        (end - at, width * size),
                        &mut sums,
                    )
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
        self.mix_singly(whole..width, weights, partials);
    }

    /// For the elements that fill no vector.
    #[inline(never)]
    fn mix_singly(&self, elements: Range<usize>, weights: &Scores, partials: &mut [f32]) {
        let float = self.pages.float;
        for element in elements {
            for (weights, partial) in
                weights.iter().zip(partials.chunks_exact_mut(self.value_width + 2))
            {
                let value = |at| float.read(&self.values_from(at, float)[element * float.size()..]);
                partial[element] =
                    self.positions.clone().fold(0.0, |sum, at| sum + weights[at] * value(at));
            }
        }
    }
}

/// `ahead` are the same places in a later page, which are fetched meanwhile.
///
/// # Safety
/// Each row must have `steps` elements, and each column a vector at each step, `pitch` bytes apart.
#[inline(always)]
unsafe fn accumulate<S: Simd, const R: usize, const V: usize>(
    simd: S,
    float: Float,
    rows: [*const f32; R],
    [columns, ahead]: [[*const u8; V]; 2],
    (steps, pitch): (usize, usize),
    sums: &mut [[S::Vector; V]; R],
) {
    let mut vectors = [simd.splat(0.0); V];
    for step in 0..steps {
        for vector in (0..V).step_by((PAGE_TOKENS / S::LANES).max(1)) {
            prefetch(ahead[vector].wrapping_add(step * pitch));
        }
        // SAFETY: the caller's promise.
        unsafe {
            if R <= V {
                for vector in 0..V {
                    let column = simd.load_unchecked(float, columns[vector].add(step * pitch));
                    for row in 0..R {
                        let factor = simd.splat(rows[row].add(step).read());
                        sums[row][vector] = simd.mul_add(factor, column, sums[row][vector]);
                    }
                }
                continue;
            }
            // The other way round, so that the shorter side is the one held in registers.
            for vector in 0..V {
                vectors[vector] = simd.load_unchecked(float, columns[vector].add(step * pitch));
            }
            for row in 0..R {
                let factor = simd.splat(rows[row].add(step).read());
                for vector in 0..V {
                    sums[row][vector] = simd.mul_add(factor, vectors[vector], sums[row][vector]);
                }
            }
        }
    }
}

dispatch! {
    /// Turns each row's scores into weights, which are 0 where it has not `seen`. Its partial
    /// result gets the largest score and the sum of the weights.
    fn softmax<S>(
        simd,
        tile: &Tile,
        seen: &[Range<usize>],
        soft_cap: Option<f32>,
        scores: &mut Scores,
        partials: &mut [f32],
    ) {
        let (computed, width, mut lanes) = (tile.whole_pages(), tile.value_width, [0.0; MAX_LANES]);
        for ((scores, seen), partial) in scores.iter_mut().zip(seen).zip(partials.chunks_exact_mut(width + 2)) {
            if let Some(cap) = soft_cap {
                for page in scores[computed.clone()].as_chunks_mut::<PAGE_TOKENS>().0 {
                    page.iter_mut().for_each(|score| *score /= cap);
                    *page = tanh(*page);
                    page.iter_mut().for_each(|score| *score *= cap);
                }
            }
            scores[computed.start..seen.start.min(computed.end)].fill(f32::NEG_INFINITY);
            scores[seen.end.max(computed.start)..computed.end].fill(f32::NEG_INFINITY);
            let (scores, mut tops) = (&mut scores[computed.clone()], simd.splat(f32::MIN));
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
            partial[width..].copy_from_slice(&[top, simd.sums([sums; 4])[0]]);
        }
    }
}
