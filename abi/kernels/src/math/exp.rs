//! The exponential, where softmax and SiLU spend their time.
//!
//! It is written with intrinsics, because LLVM does not vectorize it for every width.

use std::arch::x86_64::*;
use std::f64::consts::{LN_2, LOG2_E};

use super::{ROUNDER, inverse_factorials};
use crate::simd::Simd;

/// The high part has so few bits that its products are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;

/// `eˣ` for `x ≤ 0`, within 3 ULP and in half the time of the others. Below -87.7 it is 0.
#[inline(always)]
pub(crate) fn exp_of_negative<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    /// Adding this leaves the biased exponent of the nearest power of two in the low bits.
    const ROUNDER: f32 = 1.5 * (1u32 << 23) as f32 + 127.0;
    /// Fitted to `eʳ` for `|r| ≤ ln(2)/2`, highest power first.
    const SERIES: [f32; 6] = [0.008290315, 0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0];
    let x = simd.max(simd.splat(-88.0), x);
    let rounded = simd.mul_add(x, simd.splat(LOG2_E as f32), simd.splat(ROUNDER));
    let n = simd.sub(rounded, simd.splat(ROUNDER));
    let r = simd.mul_add(n, simd.splat(-LN_2_LOW), simd.mul_add(n, simd.splat(-LN_2_HIGH), x));
    let mut series = simd.splat(SERIES[0]);
    for coefficient in &SERIES[1..] {
        series = simd.mul_add(series, r, simd.splat(*coefficient));
    }
    simd.mul(series, simd.low_bits_as_exponent(rounded))
}

/// What `eˣ = 2ⁿ eʳ` needs in one precision.
struct Constants<Lane, const TERMS: usize> {
    /// At the first, the result is 0, and at the second it is infinite.
    range: [Lane; 2],
    log2_e: Lane,
    /// Adding this rounds to an integer, which is then the low bits of the sum.
    rounder: Lane,
    /// A high part and the rest.
    ln_2: [Lane; 2],
    /// From the square's coefficient on.
    taylor: [f64; TERMS],
}

const SINGLE: Constants<f32, 6> = Constants {
    range: [-104.0, 89.0],
    log2_e: LOG2_E as f32,
    rounder: 1.5 * (1u32 << 23) as f32,
    ln_2: [LN_2_HIGH, LN_2_LOW],
    taylor: inverse_factorials(2, 1),
};

const DOUBLE: Constants<f64, 12> = Constants {
    range: [-746.0, 710.0],
    log2_e: LOG2_E,
    rounder: ROUNDER,
    ln_2: [LN_2, 2.3190468138462996e-17],
    taylor: inverse_factorials(2, 1),
};

/// `$scale` multiplies `$mantissa` by `2ⁿ`. It must give 0 where `$x` is `$least` without
/// underflowing, because masked scores are common and an underflow is slow.
macro_rules! exp {
    (
        $name:ident($vector:ty, $features:literal, $constants:ident),
        [$splat:ident, $add:ident, $sub:ident, $mul:ident, $mul_add:ident, $min:ident, $max:ident],
        |$mantissa:ident, $n:ident, $x:ident, $least:ident| $scale:expr
    ) => {
        /// The exponential of each lane.
        ///
        /// # Safety
        #[doc = concat!("The CPU must have `", $features, "`.")]
        #[target_feature(enable = $features)]
        #[inline]
        pub fn $name(x: $vector) -> $vector {
            let Constants { range: [least, most], log2_e, rounder, ln_2, taylor } = $constants;
            // In this order, a NaN passes through.
            let ($least, rounder) = ($splat(least), $splat(rounder));
            let $x = $min($splat(most), $max($least, x));
            let $n = $sub($mul_add($x, $splat(log2_e), rounder), rounder);
            let (high, low) = ($mul_add($n, $splat(-ln_2[0]), $x), $mul($n, $splat(-ln_2[1])));
            let r = $add(high, low);
            let mut series = $splat(taylor[taylor.len() - 1] as _);
            for power in (0..taylor.len() - 1).rev() {
                series = $mul_add(series, r, $splat(taylor[power] as _));
            }
            let $mantissa = $add($splat(1.0), $add(high, $mul_add($mul(r, r), series, low)));
            $scale
        }
    };
}

exp! {
    exp_f32x16(__m512, "avx512f", SINGLE),
    [_mm512_set1_ps, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_fmadd_ps, _mm512_min_ps, _mm512_max_ps],
    |mantissa, n, x, least| _mm512_maskz_scalef_ps(_mm512_cmpneq_ps_mask(x, least), mantissa, n)
}

exp! {
    exp_f64x8(__m512d, "avx512f", DOUBLE),
    [_mm512_set1_pd, _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_fmadd_pd, _mm512_min_pd, _mm512_max_pd],
    |mantissa, n, x, least| _mm512_maskz_scalef_pd(_mm512_cmpneq_pd_mask(x, least), mantissa, n)
}

// AVX2 scales by two factors, because 2ⁿ alone may be out of range when the result is not.
exp! {
    exp_f32x8(__m256, "avx2,fma", SINGLE),
    [_mm256_set1_ps, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_fmadd_ps, _mm256_min_ps, _mm256_max_ps],
    |mantissa, n, x, least| {
        let exponents = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(2 * 127));
        let half = _mm256_srli_epi32(exponents, 1);
        let power = |biased| _mm256_castsi256_ps(_mm256_slli_epi32(biased, 23));
        let rest = _mm256_and_ps(power(_mm256_sub_epi32(exponents, half)), _mm256_cmp_ps(x, least, _CMP_NEQ_UQ));
        _mm256_mul_ps(_mm256_mul_ps(mantissa, power(half)), rest)
    }
}

exp! {
    exp_f64x4(__m256d, "avx2,fma", DOUBLE),
    [_mm256_set1_pd, _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_fmadd_pd, _mm256_min_pd, _mm256_max_pd],
    |mantissa, n, x, least| {
        let exponents = _mm256_castpd_si256(_mm256_add_pd(n, _mm256_set1_pd(ROUNDER + 2.0 * 1023.0)));
        let half = _mm256_srli_epi64(exponents, 1);
        let power = |biased| _mm256_castsi256_pd(_mm256_slli_epi64(biased, 52));
        let rest = _mm256_and_pd(power(_mm256_sub_epi64(exponents, half)), _mm256_cmp_pd(x, least, _CMP_NEQ_UQ));
        _mm256_mul_pd(_mm256_mul_pd(mantissa, power(half)), rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn the_softmaxs_exponential_is_within_three_ulp() {
        let exp = |x: f32| exp_of_negative(Portable, [x; 4])[0];
        for x in (0..87f32.to_bits()).step_by(4099).map(|bits| -f32::from_bits(bits)) {
            let (found, exact) = (exp(x), f64::from(x).exp());
            let ulp = f64::from(found.next_up() - found);
            assert!(
                (f64::from(found) - exact).abs() <= 3.0 * ulp,
                "at {x:e}: {found:e} is not {exact:e}"
            );
        }
        assert_eq!([0.0, -87.7, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
