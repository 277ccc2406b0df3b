//! Elementwise functions, within 1 ULP, written without branches so that they vectorize.
//!
//! Each is inlined into its caller, which should enable FMA and pass a whole vector's lanes.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

use crate::simd::Simd;

/// Adding this rounds an `f64` to an integer, which is then the low bits of the sum.
const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;

/// Applies `fast` to each lane if `in_range` holds for all, and otherwise the scalar `exact`.
#[inline(always)]
fn lanewise<const N: usize>(
    mut lanes: [f32; N],
    in_range: impl Fn(f32) -> bool,
    fast: impl Fn(f64) -> f64,
    exact: fn(f64) -> f64,
) -> [f32; N] {
    if !lanes.iter().fold(true, |all, &x| all & in_range(x)) {
        return lanes.map(|x| exact(x.into()) as f32);
    }
    for lane in &mut lanes {
        *lane = fast((*lane).into()) as f32;
    }
    lanes
}

/// The polynomial with these coefficients, lowest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// `1/first!`, `1/(first + step)!`, and so on.
const fn inverse_factorials<const N: usize>(first: usize, step: usize) -> [f64; N] {
    let mut terms = [0.0; N];
    let (mut index, mut n, mut factorial) = (0, 1, 1.0);
    while index < N {
        while n < first + index * step {
            n += 1;
            factorial *= n as f64;
        }
        terms[index] = 1.0 / factorial;
        index += 1;
    }
    terms
}

/// The high part has so few bits that its products are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (LN_2 - LN_2_HIGH as f64) as f32;

/// `eˣ` for `x ≤ 0`, within 3 ULP and in half the time of [`exp`]. Below -87.7 it is 0.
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

/// `eˣ`. It stays in `f32` because softmax and SiLU spend their time here.
#[inline(always)]
fn exp_in_f32(x: f32) -> f32 {
    const ROUNDER: f32 = 1.5 * (1u32 << 23) as f32;
    const TAYLOR: [f64; 6] = inverse_factorials(2, 1);

    // Masked scores are common, and underflowing to zero by multiplication is slow.
    let vanishes = x < -104.0;
    let x = if vanishes {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    };
    let rounded = f32::mul_add(x, LOG2_E as f32, ROUNDER);
    let n = rounded - ROUNDER;
    let high = f32::mul_add(n, -LN_2_HIGH, x);
    let low = n * -LN_2_LOW;
    let r = high + low;
    let mut series = TAYLOR[5] as f32;
    for power in (0..5).rev() {
        series = f32::mul_add(series, r, TAYLOR[power] as f32);
    }
    let mantissa = 1.0 + (high + f32::mul_add(r * r, series, low));
    // In two factors, because 2ⁿ alone may be out of range when the result is not.
    let exponent = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let half = exponent >> 1;
    let first = f32::from_bits((half.wrapping_add(127) << 23) as u32);
    let second = f32::from_bits((exponent.wrapping_sub(half).wrapping_add(127) << 23) as u32);
    if vanishes { 0.0 } else { mantissa * first * second }
}

/// The exponential.
#[inline(always)]
pub fn exp<const N: usize>(mut lanes: [f32; N]) -> [f32; N] {
    for lane in &mut lanes {
        *lane = exp_in_f32(*lane);
    }
    lanes
}

/// The exponential in `f64`, in the same steps as in `f32`.
#[inline(always)]
pub fn double_exp<const N: usize>(mut lanes: [f64; N]) -> [f64; N] {
    /// What `LN_2` lacks of ln 2.
    const LN_2_LOW: f64 = 2.3190468138462996e-17;
    for lane in &mut lanes {
        let vanishes = *lane < -746.0;
        let x = if vanishes {
            0.0
        } else if *lane > 710.0 {
            710.0
        } else {
            *lane
        };
        let rounded = x.mul_add(LOG2_E, ROUNDER);
        let n = rounded - ROUNDER;
        let (high, low) = (n.mul_add(-LN_2, x), n * -LN_2_LOW);
        let r = high + low;
        let series = polynomial(r, const { inverse_factorials::<12>(2, 1) });
        let mantissa = 1.0 + (high + (r * r).mul_add(series, low));
        let both_exponents = rounded.to_bits().wrapping_sub(ROUNDER.to_bits() - 2 * 1023);
        let half = both_exponents >> 1;
        let (first, second) =
            (f64::from_bits(half << 52), f64::from_bits((both_exponents - half) << 52));
        *lane = if vanishes { 0.0 } else { mantissa * first * second };
    }
    lanes
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    #[inline(always)]
    fn fast(x: f64) -> f64 {
        let doubled = 2.0 * x.abs().min(10.0);
        let rounded = doubled.mul_add(LOG2_E, ROUNDER);
        let r = (rounded - ROUNDER).mul_add(-LN_2, doubled);
        let scale = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
        let series = r * polynomial(r, const { inverse_factorials::<9>(1, 1) });
        let exp_minus_one = series.mul_add(scale, scale - 1.0);
        (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
    }
    lanewise(lanes, |x| !x.is_nan(), fast, libm::tanh)
}

/// The error function.
#[inline(always)]
pub fn erf<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    /// The Chebyshev interpolant of `erf(x)/x` on `|x| ≤ 4`, in powers of `x²/8 - 1`.
    const QUOTIENT: [f64; 19] = [
        0.3535309956434049,
        -0.17657623580039228,
        0.13167511777582963,
        -0.10771029288641266,
        0.09020894134279632,
        -0.07473048679705468,
        0.05988782958300683,
        -0.04574431267502724,
        0.033053291696067265,
        -0.022562558293108114,
        0.014381038744396328,
        -0.008384044276092753,
        0.0047749462205666495,
        -0.0029097129559724944,
        0.0014101528932398749,
        -0.00032551962727953547,
        0.0001732295034487736,
        -0.0002464220145300619,
        9.403816578637098e-05,
    ];

    #[inline(always)]
    fn fast(x: f64) -> f64 {
        let x = x.clamp(-4.0, 4.0);
        x * polynomial((x * x).mul_add(0.125, -1.0), QUOTIENT)
    }
    lanewise(lanes, |x| !x.is_nan(), fast, libm::erf)
}

/// The natural logarithm.
#[inline(always)]
pub fn log<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    #[inline(always)]
    fn fast(x: f64) -> f64 {
        // x = 2ⁿ m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
        let bits = (x as f32).to_bits() as i32;
        let n = (bits - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
        let m = f64::from(f32::from_bits((bits - (n << 23)) as u32));
        let s = (m - 1.0) / (m + 1.0);
        let series = polynomial(s * s, [2.0, 2.0 / 3.0, 0.4, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0]);
        f64::from(n).mul_add(LN_2, s * series)
    }
    lanewise(lanes, |x| (f32::MIN_POSITIVE..=f32::MAX).contains(&x), fast, libm::log)
}

/// `sin(x + quarter_turns * π/2)`
#[inline(always)]
fn shifted_sine(x: f64, quarter_turns: u64) -> f64 {
    /// What `FRAC_PI_2` lacks of π/2.
    const FRAC_PI_2_LOW: f64 = 6.123233995736766e-17;
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-FRAC_PI_2_LOW, n.mul_add(-FRAC_PI_2, x));
    let sine = r * polynomial(-r * r, const { inverse_factorials::<6>(1, 2) });
    let cosine = polynomial(-r * r, const { inverse_factorials::<6>(0, 2) });
    let quadrant = rounded.to_bits().wrapping_add(quarter_turns);
    let value = if quadrant & 1 == 0 { sine } else { cosine };
    f64::from_bits(value.to_bits() ^ ((quadrant & 2) << 62))
}

/// Whether two parts of π/2 are enough to reduce the angle.
#[inline(always)]
fn is_moderate(angle: f32) -> bool {
    angle.abs() < 1e9
}

/// The sine.
#[inline(always)]
pub fn sin<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    #[inline(always)]
    fn fast(x: f64) -> f64 {
        shifted_sine(x, 0)
    }
    lanewise(lanes, is_moderate, fast, libm::sin)
}

/// The cosine.
#[inline(always)]
pub fn cos<const N: usize>(lanes: [f32; N]) -> [f32; N] {
    #[inline(always)]
    fn fast(x: f64) -> f64 {
        shifted_sine(x, 1)
    }
    lanewise(lanes, is_moderate, fast, libm::cos)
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
