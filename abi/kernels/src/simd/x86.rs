//! AVX2 and AVX-512 vectors. Only `detect` makes a token, so `self` proves the CPU's features.

use std::arch::x86_64::*;

use super::{MAX_LANES, Simd};
use crate::Float;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        Avx2::detect().filter(|_| present).map(|_| Self(()))
    }
}

/// The methods that are one intrinsic each.
macro_rules! arithmetic {
    ($splat:ident, $mul_add:ident, $store:ident, $($binary:ident = $intrinsic:ident),*) => {
        #[inline(always)]
        fn splat(self, value: f32) -> Self::Vector {
            // SAFETY: `self` proves the features.
            unsafe { $splat(value) }
        }

        $(
            #[inline(always)]
            fn $binary(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
                // SAFETY: `self` proves the features.
                unsafe { $intrinsic(a, b) }
            }
        )*

        #[inline(always)]
        fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves the features.
            unsafe { $mul_add(a, b, c) }
        }

        #[inline(always)]
        fn store(self, vector: Self::Vector, target: &mut [f32]) {
            // SAFETY: `self` proves the features, and the slicing checks the length.
            unsafe { $store(target[..Self::LANES].as_mut_ptr(), vector) }
        }
    };
}

/// `a b => c d` makes rows `c` and `d` from rows `a` and `b`.
macro_rules! interleave {
    ($rows:ident, [$($a:literal $b:literal => $c:literal $d:literal),*], $low:path, $high:path) => {
        let old = *$rows;
        $(($rows[$c], $rows[$d]) = ($low(old[$a], old[$b]), $high(old[$a], old[$b]));)*
    };
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    type Vector = __m256;

    arithmetic!(
        _mm256_set1_ps,
        _mm256_fmadd_ps,
        _mm256_storeu_ps,
        add = _mm256_add_ps,
        sub = _mm256_sub_ps,
        mul = _mm256_mul_ps,
        div = _mm256_div_ps,
        min = _mm256_min_ps,
        max = _mm256_max_ps
    );

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(vector), 23)) }
    }

    #[inline(always)]
    fn narrow(self, float: Float, vector: __m256, target: &mut [u8]) {
        let start = target[..8 * float.size()].as_mut_ptr();
        // SAFETY: `self` proves the features, and the slicing checks the length.
        unsafe {
            match float {
                Float::F32 => _mm256_storeu_ps(start.cast(), vector),
                Float::F16 => _mm_storeu_si128(
                    start.cast(),
                    _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT),
                ),
                Float::Bf16 => {
                    let bits = _mm256_castps_si256(vector);
                    let odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
                    let rounded =
                        _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
                    let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
                    let nan = _mm256_cmp_ps(vector, vector, _CMP_UNORD_Q);
                    let kept = _mm256_blendv_epi8(rounded, quiet, _mm256_castps_si256(nan));
                    let halves = _mm256_srli_epi32(kept, 16);
                    let (low, high) =
                        (_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
                    _mm_storeu_si128(start.cast(), _mm_packus_epi32(low, high));
                }
                Float::I8 => narrow_singly(self, float, vector, target),
            }
        }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features, and any bits are an `f32`.
        unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let sums = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
            std::mem::transmute::<__m128, [f32; 4]>(sums)
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m256; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            // Interleaving twice transposes each four rows within each half.
            for _ in 0..2 {
                interleave!(rows, [0 2 => 0 1, 1 3 => 2 3, 4 6 => 4 5, 5 7 => 6 7], _mm256_unpacklo_ps, _mm256_unpackhi_ps);
            }
            interleave!(rows, [0 4 => 0 4, 1 5 => 1 5, 2 6 => 2 6, 3 7 => 3 7], _mm256_permute2f128_ps::<0x20>, _mm256_permute2f128_ps::<0x31>);
        }
    }

    #[inline(always)]
    fn evens_and_odds(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            let by_half = _mm256_castps_pd(_mm256_shuffle_ps::<0xd8>(a, b));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(by_half))
        }
    }

    #[inline(always)]
    fn transpose_pairs(self, rows: &mut [__m256; MAX_LANES / 2]) {
        // SAFETY: `self` proves the features.
        unsafe {
            interleave!(rows, [0 1 => 0 1, 2 3 => 2 3], _mm256_shuffle_ps::<0x44>, _mm256_shuffle_ps::<0xee>);
            interleave!(rows, [0 2 => 0 2, 1 3 => 1 3], _mm256_permute2f128_ps::<0x20>, _mm256_permute2f128_ps::<0x31>);
        }
    }

    #[inline(always)]
    fn nibbles(self, source: &[u8]) -> [__m256; 2] {
        // SAFETY: `self` proves the features, and the slicing checks the length.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(source[..8].as_ptr().cast()));
            let low = _mm256_and_si256(bytes, _mm256_set1_epi32(15));
            [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(_mm256_srli_epi32(bytes, 4))]
        }
    }

    #[inline(always)]
    unsafe fn load_unchecked(self, float: Float, source: *const u8) -> __m256 {
        // SAFETY: `self` proves the features, and the caller promises eight readable elements.
        unsafe {
            match float {
                Float::F32 => _mm256_loadu_ps(source.cast()),
                Float::I8 => {
                    _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source.cast())))
                }
                Float::F16 => _mm256_cvtph_ps(_mm_loadu_si128(source.cast())),
                Float::Bf16 => {
                    let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32(words, 16))
                }
            }
        }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    type Vector = __m512;

    arithmetic!(
        _mm512_set1_ps,
        _mm512_fmadd_ps,
        _mm512_storeu_ps,
        add = _mm512_add_ps,
        sub = _mm512_sub_ps,
        mul = _mm512_mul_ps,
        div = _mm512_div_ps,
        min = _mm512_min_ps,
        max = _mm512_max_ps
    );

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(vector), 23)) }
    }

    #[inline(always)]
    fn narrow(self, float: Float, vector: __m512, target: &mut [u8]) {
        let start = target[..16 * float.size()].as_mut_ptr();
        // SAFETY: `self` proves the features, and the slicing checks the length.
        unsafe {
            match float {
                Float::F32 => _mm512_storeu_ps(start.cast(), vector),
                Float::F16 => _mm256_storeu_si256(
                    start.cast(),
                    _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT),
                ),
                Float::Bf16 => {
                    let bits = _mm512_castps_si512(vector);
                    let odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
                    let rounded =
                        _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff));
                    let quiet = _mm512_or_si512(bits, _mm512_set1_epi32(0x40_0000));
                    let nan = _mm512_cmp_ps_mask(vector, vector, _CMP_UNORD_Q);
                    let kept = _mm512_mask_blend_epi32(nan, rounded, quiet);
                    _mm256_storeu_si256(
                        start.cast(),
                        _mm512_cvtepi32_epi16(_mm512_srli_epi32(kept, 16)),
                    );
                }
                Float::I8 => narrow_singly(self, float, vector, target),
            }
        }
    }

    #[inline(always)]
    fn sums(self, vectors: [__m512; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features, AVX2's among them.
        unsafe {
            let mut folded = [_mm256_setzero_ps(); 4];
            for (folded, vector) in folded.iter_mut().zip(vectors) {
                let high = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(vector), 1));
                *folded = _mm256_add_ps(_mm512_castps512_ps256(vector), high);
            }
            Avx2(()).sums(folded)
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m512; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            // Interleaving the first half of the rows with the second, four times, transposes them.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let old = *rows;
                for at in 0..8 {
                    rows[2 * at] = _mm512_permutex2var_ps(old[at], low, old[at + 8]);
                    rows[2 * at + 1] = _mm512_permutex2var_ps(old[at], high, old[at + 8]);
                }
            }
        }
    }

    #[inline(always)]
    fn evens_and_odds(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            let lanes =
                _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 17, 19, 21, 23, 25, 27, 29, 31);
            _mm512_permutex2var_ps(a, lanes, b)
        }
    }

    #[inline(always)]
    fn transpose_pairs(self, rows: &mut [__m512; MAX_LANES / 2]) {
        // SAFETY: `self` proves the features.
        unsafe {
            let low = _mm512_setr_epi32(0, 1, 16, 17, 2, 3, 18, 19, 4, 5, 20, 21, 6, 7, 22, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..3 {
                let old = *rows;
                for at in 0..4 {
                    rows[2 * at] = _mm512_permutex2var_ps(old[at], low, old[at + 4]);
                    rows[2 * at + 1] = _mm512_permutex2var_ps(old[at], high, old[at + 4]);
                }
            }
        }
    }

    #[inline(always)]
    fn nibbles(self, source: &[u8]) -> [__m512; 2] {
        // SAFETY: `self` proves the features, and the slicing checks the length.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(source[..16].as_ptr().cast()));
            let low = _mm512_and_si512(bytes, _mm512_set1_epi32(15));
            [_mm512_cvtepi32_ps(low), _mm512_cvtepi32_ps(_mm512_srli_epi32(bytes, 4))]
        }
    }

    #[inline(always)]
    unsafe fn load_unchecked(self, float: Float, source: *const u8) -> __m512 {
        // SAFETY: `self` proves the features, and the caller promises 16 readable elements.
        unsafe {
            match float {
                Float::F32 => _mm512_loadu_ps(source.cast()),
                Float::I8 => {
                    _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source.cast())))
                }
                Float::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())),
                Float::Bf16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32(words, 16))
                }
            }
        }
    }
}

#[inline(always)]
fn narrow_singly<S: Simd>(simd: S, float: Float, vector: S::Vector, target: &mut [u8]) {
    let mut lanes = [0.0; MAX_LANES];
    simd.store(vector, &mut lanes);
    (0..S::LANES).for_each(|lane| float.write(lanes[lane], &mut target[lane * float.size()..]));
}

/// Asks for the cache line at `address`, which need not be readable.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe { _mm_prefetch(address.cast(), _MM_HINT_T0) }
}

/// As [`prefetch`], but only into the second-level cache, which can wait for more lines at once.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    // SAFETY: as above.
    unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) }
}
