//! Some rows times [`WIDTH`] outputs, a few of each at a time, with the sums in registers.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use super::finish::Columns;
use super::{Form, HEIGHT, WIDTH};
use crate::matmul::Word;
use crate::simd::{Avx2, Avx512, Integers, Level, MAX_LANES, Portable, Support, prefetch_far};
use crate::{Float, Isa};

/// One part of the sums' terms.
pub(super) struct Strip<'a> {
    pub isa: Isa,
    pub form: Form,
    pub input: *const u8,
    /// Where each row's window starts in that.
    pub windows: &'a [usize],
    /// Those of the output.
    pub rows: Range<usize>,
    /// The weights of each vector of outputs. The last repeats, to a multiple of four.
    pub vectors: &'a [*const u8],
    pub vector_count: usize,
    /// The bytes from a window to an input, and from a vector's first weights to its own.
    pub steps: &'a [[u32; 2]],
    /// With the steps, these lead to the cache lines of the next strip's weights.
    pub ahead: [*const u8; WIDTH / MAX_LANES],
    /// They carry the sums from one part to the next.
    pub sums: &'a mut [[f32; WIDTH]],
    pub is_first: bool,
    /// For the last part.
    pub columns: Option<&'a Columns<'a>>,
}

/// # Safety
/// Every step must lead to readable words, and no other thread may use the strip's outputs.
pub(super) unsafe fn multiply(strip: Strip) {
    let has_vnni = strip.form == Form::Vnni && strip.isa.vnni == Support::Present;
    // SAFETY: the tokens and `Present` prove the features, and the caller vouches for the rest.
    unsafe {
        match strip.isa.level {
            Level::Avx2(simd) if has_vnni => avx2_vnni(simd, strip),
            Level::Avx512(simd) if has_vnni => avx512_vnni(simd, strip),
            _ if strip.form == Form::Vnni => modelled_vnni(strip),
            Level::Avx2(simd) => avx2(simd, strip),
            Level::Avx512(simd) => avx512(simd, strip),
            Level::Portable => without_vnni(Portable, strip),
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn avx2(simd: Avx2, strip: Strip) {
    // SAFETY: as for `multiply`.
    unsafe { without_vnni(simd, strip) }
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn avx512(simd: Avx512, strip: Strip) {
    // SAFETY: as for `multiply`.
    unsafe { without_vnni(simd, strip) }
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
unsafe fn avx2_vnni(simd: Avx2, strip: Strip) {
    // SAFETY: as for `multiply`. Vectors of one width hold any bits.
    unsafe {
        run::<_, 1>(
            simd,
            strip,
            |it, _| it,
            |input, weights, sum| {
                let [input, weights, sum] =
                    transmute::<[__m256; 3], [__m256i; 3]>([input, weights, sum]);
                _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(sum, input, weights))
            },
        );
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn avx512_vnni(simd: Avx512, strip: Strip) {
    // SAFETY: as above.
    unsafe {
        run::<_, 1>(
            simd,
            strip,
            |it, _| it,
            |input, weights, sum| {
                let [input, weights, sum] =
                    transmute::<[__m512; 3], [__m512i; 3]>([input, weights, sum]);
                _mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, input, weights))
            },
        );
    }
}

unsafe fn modelled_vnni(strip: Strip) {
    let dot = |input: [f32; 4], weights: [f32; 4], sum: [f32; 4]| {
        std::array::from_fn(|lane| Word::I8Quad.model(weights[lane], input[lane], sum[lane]))
    };
    // SAFETY: as for `multiply`.
    unsafe { run::<_, 1>(Portable, strip, |it, _| it, dot) }
}

#[inline(always)]
unsafe fn without_vnni<S: Integers>(simd: S, strip: Strip) {
    let high = simd.splat_word(0xffff_0000);
    // SAFETY: as for `multiply`.
    unsafe {
        match strip.form {
            Form::F32 => run::<S, 1>(
                simd,
                strip,
                |it, _| it,
                #[inline(always)]
                |a, b, sum| simd.mul_add(a, b, sum),
            ),
            Form::Bf16 => run::<S, 2>(
                simd,
                strip,
                #[inline(always)]
                |it, part| if part == 0 { simd.words_left_16(it) } else { simd.and(it, high) },
                #[inline(always)]
                |a, b, sum| simd.mul_add(a, b, sum),
            ),
            Form::Vnni | Form::Halves => run::<S, 2>(
                simd,
                strip,
                #[inline(always)]
                |it, part| {
                    simd.signed_halves_right_8(if part == 0 { simd.halves_left_8(it) } else { it })
                },
                #[inline(always)]
                |a, b, sum| simd.pinned(simd.add_words(sum, simd.dot_halves(a, b))),
            ),
        }
    }
}

/// A word of weights meets `PARTS` words of the input, each time as `unpack` gives it.
#[inline(always)]
unsafe fn run<S: Integers, const PARTS: usize>(
    simd: S,
    mut strip: Strip,
    unpack: impl Fn(S::Vector, usize) -> S::Vector,
    dot: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
) {
    macro_rules! tile {
        ($rows:literal, $vectors:literal, $row:ident, $vector:ident) => {
            // SAFETY: as for `multiply`.
            unsafe {
                tile::<S, PARTS, $rows, $vectors>(simd, &mut strip, [$row, $vector], &unpack, &dot)
            }
        };
    }
    let (mut row, is_wide) = (0, S::LANES == MAX_LANES && strip.vector_count > 2);
    while let left @ 1.. = strip.windows.len() - row {
        let height = if left >= HEIGHT { HEIGHT } else { left.min(2) };
        let rows = strip.rows.start + row..strip.rows.start + row + height;
        if let Some(columns) = strip.columns {
            rows.clone().for_each(|row| columns.prefetch(row));
        }
        let mut vector = 0;
        while vector < strip.vector_count {
            match (height, is_wide) {
                (HEIGHT, true) => tile!(6, 4, row, vector),
                (HEIGHT, false) => tile!(6, 2, row, vector),
                (2, true) => tile!(2, 4, row, vector),
                (2, false) => tile!(2, 2, row, vector),
                (_, true) => tile!(1, 4, row, vector),
                (_, false) => tile!(1, 2, row, vector),
            }
            vector += if is_wide { 4 } else { 2 };
        }
        if let Some(columns) = strip.columns {
            for (at, sums) in rows.zip(&strip.sums[strip.place_of(row)..]) {
                // SAFETY: as for `multiply`.
                unsafe {
                    columns.write(
                        simd,
                        strip.isa,
                        at,
                        #[inline(always)]
                        |first| columns.read(simd, sums, first),
                    )
                };
            }
        }
        row += height;
    }
}

impl Strip<'_> {
    /// Sums that are finished at once all take the same place, which stays in the cache.
    #[inline(always)]
    fn place_of(&self, row: usize) -> usize {
        if self.is_first && self.columns.is_some() { 0 } else { row }
    }
}

#[inline(always)]
unsafe fn tile<S: Integers, const PARTS: usize, const R: usize, const V: usize>(
    simd: S,
    strip: &mut Strip,
    [row, vector]: [usize; 2],
    unpack: &impl Fn(S::Vector, usize) -> S::Vector,
    dot: &impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
) {
    let (mut inputs, mut vectors, place) =
        ([strip.input; R], [strip.input; V], strip.place_of(row));
    vectors.copy_from_slice(&strip.vectors[vector..][..V]);
    let (windows, kept) = (&strip.windows[row..][..R], &mut strip.sums[place..][..R]);
    let mut sums = [[simd.splat(0.0); V]; R];
    assert!((vector + V) * S::LANES <= WIDTH);
    for r in 0..R {
        inputs[r] = strip.input.wrapping_add(windows[r]);
        for v in (0..V).filter(|_| !strip.is_first) {
            sums[r][v] = simd.load(&kept[r][(vector + v) * S::LANES..]);
        }
    }
    let ahead = strip.ahead[(row / HEIGHT + vector / 2) % strip.ahead.len()];
    for &[input, weight] in strip.steps {
        prefetch_far(ahead.wrapping_add(weight as usize));
        for part in 0..PARTS {
            let mut weights = [simd.splat(0.0); V];
            for v in 0..V {
                // SAFETY: the caller's promise.
                let words =
                    unsafe { simd.load_unchecked(Float::F32, vectors[v].add(weight as usize)) };
                weights[v] = unpack(words, part);
            }
            for r in 0..R {
                // SAFETY: as above.
                let word = unsafe {
                    inputs[r].add(input as usize + 4 * part).cast::<f32>().read_unaligned()
                };
                for v in 0..V {
                    sums[r][v] = dot(simd.splat(word), weights[v], sums[r][v]);
                }
            }
        }
    }
    for r in 0..R {
        for v in 0..V {
            simd.store(sums[r][v], &mut kept[r][(vector + v) * S::LANES..]);
        }
    }
}
