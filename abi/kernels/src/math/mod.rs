//! Elementwise functions, within 1 ULP, written without branches so that they vectorize.
//!
//! Each is inlined into its caller, which should enable FMA and pass a whole vector's lanes.

mod exp;

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

pub(crate) use exp::exp_of_negative;
pub use exp::{exp_f32x8, exp_f32x16, exp_f64x4, exp_f64x8};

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
