//! The elementwise functions against `f64`, across all of `f32`.

use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::mem::transmute;

use aotload_kernels::{Isa, math};

/// Those of two vector functions that this CPU can run, as functions of one lane.
macro_rules! at_each_width {
    ($lane:ty, $($isa:ident: $function:ident($vector:ty, $count:literal)),*) => {{
        let functions = [$(Isa::$isa().map(|_| -> fn([$lane; 1]) -> [$lane; 1] {
            // SAFETY: the CPU has the instructions, and a vector is the array of its lanes.
            |[x]| unsafe {
                let result = math::$function(transmute::<[$lane; $count], $vector>([x; $count]));
                [transmute::<$vector, [$lane; $count]>(result)[$count - 1]]
            }
        })),*];
        assert!(functions[0].is_some(), "this test needs AVX2");
        functions.into_iter().flatten()
    }};
}

fn assert_within_one_ulp(function: fn([f32; 1]) -> [f32; 1], reference: fn(f64) -> f64) {
    let edges = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73, -103.9, -87.4, 1.0];
    for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(edges) {
        let ([found], exact) = (function([x]), reference(x.into()));
        let rounded = exact as f32;
        let ulp = f64::from(rounded.abs().next_up() - rounded.abs());
        let right = if exact.is_nan() {
            found.is_nan()
        } else {
            (found == rounded || (f64::from(found) - exact).abs() <= ulp)
                && found.is_sign_negative() == rounded.is_sign_negative()
        };
        assert!(right, "at {x:e}: {found:e} is not {exact:e}");
    }
}

#[test]
fn exp() {
    for exp in at_each_width!(f32, avx2: exp_f32x8(__m256, 8), avx512: exp_f32x16(__m512, 16)) {
        assert_within_one_ulp(exp, f64::exp);
    }
}

#[test]
fn log() {
    assert_within_one_ulp(math::log, f64::ln);
}

#[test]
fn tanh() {
    assert_within_one_ulp(math::tanh, f64::tanh);
}

#[test]
fn erf() {
    assert_within_one_ulp(math::erf, libm::erf);
}

#[test]
fn sin() {
    assert_within_one_ulp(math::sin, f64::sin);
}

#[test]
fn cos() {
    assert_within_one_ulp(math::cos, f64::cos);
}

#[test]
fn double_exp() {
    at_each_width!(f64, avx2: exp_f64x4(__m256d, 4), avx512: exp_f64x8(__m512d, 8))
        .for_each(assert_is_the_exponential);
}

fn assert_is_the_exponential(exp: fn([f64; 1]) -> [f64; 1]) {
    let edges = [0.0, -0.0, 709.78, 709.79, -745.1, -745.2, -708.5, f64::INFINITY, f64::MIN];
    let spread = (0..=u64::MAX).step_by(0x1_2345_6789_abcd).map(f64::from_bits);
    for x in spread.chain((-75_000..72_000).map(|it| f64::from(it) / 100.3)).chain(edges) {
        let ([found], exact) = (exp([x]), x.exp());
        let is_close = found.to_bits().abs_diff(exact.to_bits()) <= 1;
        assert!(
            if x.is_nan() { found.is_nan() } else { is_close },
            "at {x:e}: {found:e} is not {exact:e}"
        );
    }
}
