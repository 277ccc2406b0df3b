//! The arithmetic of a tile, for one group of inputs in each packing.

#![expect(clippy::needless_range_loop, reason = "the indices name registers")]

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::activations::FP4_OFFSET;
use super::ahead::{Ahead, FLOATS_PER_FETCH};
use super::{FP4_LEVELS, GROUP, LATER_SCALES, PANEL, SCALE_BYTES};
use crate::Float;
use crate::simd::{CACHE_LINE, Integers, MAX_LANES, Simd, prefetch};

/// Of a sum, weights and inputs: `vdpbf16ps`, or `vpdpbusd`, whose weights are unsigned.
pub(super) trait DotProduct<S: Simd>:
    Fn(S::Vector, S::Vector, S::Vector) -> S::Vector + Copy
{
}
impl<S: Simd, F: Fn(S::Vector, S::Vector, S::Vector) -> S::Vector + Copy> DotProduct<S> for F {}

/// For each 16 bytes of the widest vector.
const UNSIGNED_FP4: [u8; 64] = {
    let (mut table, mut at) = ([0; 64], 0);
    while at < table.len() {
        table[at] = (FP4_LEVELS[at % 16] + FP4_OFFSET) as u8;
        at += 1;
    }
    table
};
const LEAD_BYTES: usize = 12 * CACHE_LINE;
/// The word of a row's group that makes up for unsigned weights.
const CORRECTION: usize = GROUP / 4 + 1;

type Sums<S, const R: usize, const V: usize> = [[<S as Simd>::Vector; V]; R];

/// One group of `R` rows, and of `V` vectors of outputs.
///
/// # Safety
/// Each method needs every row to hold a group in the form that its packing takes, and every
/// block to be a whole one of that packing.
pub(super) struct Group<S, const R: usize, const V: usize> {
    pub simd: S,
    pub rows: [*const f32; R],
    pub blocks: [*const u8; V],
}

impl<S: Integers, const R: usize, const V: usize> Group<S, R, V> {
    #[inline(always)]
    pub fn advance(&mut self, row_words: usize, block_bytes: usize) {
        for row in &mut self.rows {
            *row = row.wrapping_add(row_words);
        }
        for block in &mut self.blocks {
            *block = block.wrapping_add(block_bytes);
        }
    }

    /// Called before these bytes of each block are used.
    #[inline(always)]
    pub fn fetch(&self, ahead: &mut Ahead, offset: usize, len: usize) {
        // One tile of few rows is quicker than memory, and some CPUs do not foresee a new page of
        // it. On a Zen 3, which has only AVX2, asking for that slows the stream by a sixth.
        if R <= 2 && S::LANES == MAX_LANES {
            for block in self.blocks {
                for line in 0..len.div_ceil(CACHE_LINE) {
                    prefetch(block.wrapping_add(offset + LEAD_BYTES + line * CACHE_LINE));
                }
            }
        }
        ahead.fetch();
    }

    /// A vector's part of the 16 elements at `offset` in its block.
    #[inline(always)]
    unsafe fn weights(&self, vector: usize, float: Float, offset: usize) -> S::Vector {
        let lane = vector * S::LANES % PANEL;
        // Vectors of one panel share a pointer, which saves registers.
        let block = self.blocks[vector - lane / S::LANES];
        // SAFETY: the caller keeps within the block.
        unsafe { self.simd.load_unchecked(float, block.add(offset + lane * float.size())) }
    }

    /// The same for words, in a read that the compiler does not merge with an earlier one.
    #[inline(always)]
    unsafe fn weights_again(&self, vector: usize, offset: usize) -> S::Vector {
        compiler_fence(SeqCst);
        // SAFETY: the caller keeps within the block.
        unsafe { self.weights(vector, Float::F32, offset) }
    }

    /// The words of a quantized block's step.
    #[inline(always)]
    unsafe fn quantized(&self, vector: usize, step: usize) -> S::Vector {
        // SAFETY: the caller keeps within the block.
        unsafe { self.weights(vector, Float::F32, SCALE_BYTES + 4 * PANEL * step) }
    }

    #[inline(always)]
    unsafe fn broadcast(&self, row: usize, word: usize) -> S::Vector {
        // SAFETY: the caller keeps within the group.
        self.simd.splat(unsafe { self.rows[row].add(word).read() })
    }

    /// Combines one word of each row with each vector's weights.
    #[inline(always)]
    unsafe fn outer(
        &self,
        word: usize,
        weights: [S::Vector; V],
        sums: &mut Sums<S, R, V>,
        combine: impl DotProduct<S>,
    ) {
        for row in 0..R {
            // SAFETY: the caller keeps within the group.
            let input = unsafe { self.broadcast(row, word) };
            for vector in 0..V {
                sums[row][vector] = combine(sums[row][vector], weights[vector], input);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn add_floats(&self, float: Float, ahead: &mut Ahead, sums: &mut Sums<S, R, V>) {
        let simd = self.simd;
        let mut weights = [simd.splat(0.0); V];
        for first in (0..GROUP).step_by(FLOATS_PER_FETCH) {
            self.fetch(
                ahead,
                first * PANEL * float.size(),
                FLOATS_PER_FETCH * PANEL * float.size(),
            );
            for step in 0..FLOATS_PER_FETCH {
                let input = first + step;
                // SAFETY: see the type.
                unsafe {
                    for vector in 0..V {
                        weights[vector] = self.weights(vector, float, input * PANEL * float.size());
                    }
                    self.outer(
                        input,
                        weights,
                        sums,
                        #[inline(always)]
                        |sum, a, b| simd.mul_add(a, b, sum),
                    );
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn add_pairs(
        &self,
        dot: Option<impl DotProduct<S>>,
        ahead: &mut Ahead,
        sums: &mut Sums<S, R, V>,
    ) {
        let simd = self.simd;
        let mut weights = [simd.splat(0.0); V];
        for first in (0..GROUP).step_by(FLOATS_PER_FETCH) {
            self.fetch(ahead, 2 * PANEL * first, 2 * PANEL * FLOATS_PER_FETCH);
            for step in 0..FLOATS_PER_FETCH / 2 {
                let pair = first / 2 + step;
                if let Some(dot) = dot {
                    // SAFETY: see the type.
                    unsafe {
                        for vector in 0..V {
                            weights[vector] = self.weights(vector, Float::F32, 4 * PANEL * pair);
                        }
                        self.outer(pair, weights, sums, dot);
                    }
                    continue;
                }
                for half in 0..2 {
                    // SAFETY: see the type.
                    unsafe {
                        for vector in 0..V {
                            // Read twice, since there is no register to keep it in.
                            let both = self.weights_again(vector, 4 * PANEL * pair);
                            weights[vector] = match half {
                                0 => simd.words_left_16(both),
                                _ => simd.and(both, simd.splat_word(0xffff_0000)),
                            };
                        }
                        let word = 2 * pair + half;
                        self.outer(
                            word,
                            weights,
                            sums,
                            #[inline(always)]
                            |sum, a, b| simd.mul_add(a, b, sum),
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn corrections(&self, word: usize) -> Sums<S, R, V> {
        let mut dots = [[self.simd.splat(0.0); V]; R];
        for row in 0..R {
            // SAFETY: the caller's rows are bytes.
            dots[row] = [unsafe { self.broadcast(row, word) }; V];
        }
        dots
    }

    #[inline(always)]
    pub unsafe fn int8_dots(
        &self,
        dot: Option<impl DotProduct<S>>,
        is_unsigned: bool,
    ) -> Sums<S, R, V> {
        let simd = self.simd;
        let mut weights = [simd.splat(0.0); V];
        // SAFETY: see the type.
        unsafe {
            if let Some(dot) = dot {
                let mut dots = self.corrections(CORRECTION);
                for step in 0..GROUP / 4 {
                    for vector in 0..V {
                        weights[vector] = self.quantized(vector, step);
                        if !is_unsigned {
                            weights[vector] =
                                simd.xor(weights[vector], simd.splat_word(0x8080_8080));
                        }
                    }
                    self.outer(step, weights, &mut dots, dot);
                }
                return dots;
            }
            let mut dots = [weights; R];
            for step in 0..GROUP / 4 {
                for parity in 0..2 {
                    for vector in 0..V {
                        let all = self.quantized(vector, step);
                        weights[vector] = match parity {
                            0 => simd.halves_left_8(all),
                            _ => simd.and(all, simd.splat_word(0xff00_ff00)),
                        };
                    }
                    self.outer(
                        2 * step + parity,
                        weights,
                        &mut dots,
                        #[inline(always)]
                        |sum, a, b| simd.pinned(simd.add_words(sum, simd.dot_halves(a, b))),
                    );
                }
            }
            dots
        }
    }

    #[inline(always)]
    pub unsafe fn int4_dots(&self, dot: Option<impl DotProduct<S>>) -> Sums<S, R, V> {
        // SAFETY: see the type.
        unsafe { self.nibble_dots(dot, 0..GROUP / 8, CORRECTION, None) }
    }

    /// Each half of the group has scales of its own.
    #[inline(always)]
    pub unsafe fn add_fp4(
        &self,
        dot: Option<impl DotProduct<S>>,
        words: usize,
        sums: &mut Sums<S, R, V>,
    ) {
        // SAFETY: see the type, and the table is as long as any vector.
        unsafe {
            let table = Some(self.simd.load_unchecked(Float::F32, UNSIGNED_FP4.as_ptr()));
            self.add_scaled(self.nibble_dots(dot, 0..2, words - 3, table), 0, words, sums);
            self.add_scaled(
                self.nibble_dots(dot, 2..4, words - 1, table),
                LATER_SCALES,
                words,
                sums,
            );
        }
    }

    /// A step is eight inputs. A nibble stands for its entry in the `table`, or else for itself.
    #[inline(always)]
    unsafe fn nibble_dots(
        &self,
        dot: Option<impl DotProduct<S>>,
        steps: Range<usize>,
        correction: usize,
        table: Option<S::Vector>,
    ) -> Sums<S, R, V> {
        let simd = self.simd;
        let mut weights = [simd.splat(0.0); V];
        // SAFETY: see the type.
        unsafe {
            let mut dots = if dot.is_some() { self.corrections(correction) } else { [weights; R] };
            for step in steps {
                for nibble in 0..2 {
                    for vector in 0..V {
                        let both = self.quantized(vector, step);
                        let moved = if nibble == 0 { both } else { simd.halves_right_4(both) };
                        weights[vector] = simd.and(moved, simd.splat_word(0x0f0f_0f0f));
                        if let Some(table) = table {
                            weights[vector] = simd.look_up_bytes(table, weights[vector]);
                        }
                    }
                    let word = 2 * step + nibble;
                    match dot {
                        Some(dot) => self.outer(word, weights, &mut dots, dot),
                        // A half holds the 16 products of its part of a group.
                        None => self.outer(
                            word,
                            weights,
                            &mut dots,
                            #[inline(always)]
                            |sum, a, b| simd.pinned(simd.add_halves(sum, simd.dot_bytes(a, b))),
                        ),
                    }
                }
            }
            if dot.is_none() {
                let ones = [simd.splat_word(0x0001_0001); V];
                self.outer(
                    correction,
                    ones,
                    &mut dots,
                    #[inline(always)]
                    |halves, ones, correction| {
                        simd.add_words(simd.dot_halves(halves, ones), correction)
                    },
                );
            }
            dots
        }
    }

    /// Adds a group's integer `dots`, times their rows' scales and those at `offset` in the blocks.
    #[inline(always)]
    pub unsafe fn add_scaled(
        &self,
        dots: Sums<S, R, V>,
        offset: usize,
        words: usize,
        sums: &mut Sums<S, R, V>,
    ) {
        let simd = self.simd;
        for vector in 0..V {
            // SAFETY: see the type.
            let scales = unsafe { self.weights(vector, Float::F16, offset) };
            for row in 0..R {
                // SAFETY: as above.
                let scale = simd.mul(scales, unsafe { self.broadcast(row, words - 2) });
                let dot = simd.to_float(dots[row][vector]);
                sums[row][vector] = simd.mul_add(dot, scale, sums[row][vector]);
            }
        }
    }
}
