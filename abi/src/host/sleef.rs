//! The Sleef vector functions that an artifact's kernels call, for AVX2 and AVX-512.
//!
//! A name is `Sleef_`, the function, the vector type and an optional error bound: `Sleef_expf8_u10`.
//! What language models use in `f32` is vectorized, and so is `exp` in `f64`. The rest goes lane by
//! lane through `f64`.

#![expect(
    improper_ctypes_definitions,
    reason = "with the target feature, vectors are passed as in C"
)]

use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::{array, mem};

use aotload_ops::math;

/// The entry point for one vector type. `$body` works on its arguments as arrays.
macro_rules! entry {
    ($features:literal, $vector:ty, $function:path) => {{
        #[target_feature(enable = $features)]
        extern "C" fn entry(x: $vector) -> $vector {
            $function(x)
        }
        entry as *const ()
    }};
    ($features:literal, $vector:ty, $lanes:ty, |$($arg:ident),*| $body:expr) => {{
        #[target_feature(enable = $features)]
        extern "C" fn entry($($arg: $vector),*) -> $vector {
            // SAFETY: a vector and the array of its lanes have the same size and valid values.
            $(let $arg = unsafe { mem::transmute::<$vector, $lanes>($arg) };)*
            let result = $body;
            // SAFETY: as above.
            unsafe { mem::transmute::<$lanes, $vector>(result) }
        }
        entry as *const ()
    }};
}

/// The one function with two results, which C returns through memory.
macro_rules! sincos {
    ($features:literal, $vector:ty, $lane:ty, $count:literal) => {{
        #[target_feature(enable = $features)]
        extern "C" fn entry(angles: $vector) -> Pair<[$lane; $count]> {
            // SAFETY: a vector and the array of its lanes have the same size and valid values.
            let angles = unsafe { mem::transmute::<$vector, [$lane; $count]>(angles) };
            let each = |function: fn(f64) -> f64| angles.map(|it| function(it.into()) as $lane);
            Pair(each(libm::sin), each(libm::cos))
        }
        entry as *const ()
    }};
}

#[repr(C)]
struct Pair<Lanes>(Lanes, Lanes);

macro_rules! sleef_functions {
    ($($name:ident($($arg:ident),*) = $double:path $(, $single:expr)?;)*) => {
        fn find_entry(function: &str, vector: &str) -> Option<*const ()> {
            Some(match function {
                "exp" => match vector {
                    "f8" => entry!("avx2,fma", __m256, math::exp_f32x8),
                    "f16" => entry!("avx512f", __m512, math::exp_f32x16),
                    "d4" => entry!("avx2,fma", __m256d, math::exp_f64x4),
                    _ => entry!("avx512f", __m512d, math::exp_f64x8),
                },
                "sincos" => match vector {
                    "f8" => sincos!("avx2,fma", __m256, f32, 8),
                    "f16" => sincos!("avx512f", __m512, f32, 16),
                    "d4" => sincos!("avx2,fma", __m256d, f64, 4),
                    _ => sincos!("avx512f", __m512d, f64, 8),
                },
                $(stringify!($name) => sleef_functions!(
                    @vectors vector, ($($arg),*), $double $(, $single)?
                ),)*
                _ => return None,
            })
        }
    };
    (@vectors $vector:ident, ($($arg:ident),*), $double:path) => {
        sleef_functions!(@vectors $vector, ($($arg),*), $double,
            array::from_fn(|lane| $double($($arg[lane].into()),*) as f32))
    };
    (@vectors $vector:ident, ($($arg:ident),*), $double:path, $single:expr) => {
        match $vector {
            "f8" => entry!("avx2,fma", __m256, [f32; 8], |$($arg),*| $single),
            "f16" => entry!("avx512f", __m512, [f32; 16], |$($arg),*| $single),
            "d4" => entry!("avx2,fma", __m256d, [f64; 4], |$($arg),*| array::from_fn(|lane| $double($($arg[lane]),*))),
            _ => entry!("avx512f", __m512d, [f64; 8], |$($arg),*| array::from_fn(|lane| $double($($arg[lane]),*))),
        }
    };
}

sleef_functions! {
    log(x) = libm::log, math::log(x);
    tanh(x) = libm::tanh, math::tanh(x);
    erf(x) = libm::erf, math::erf(x);
    sin(x) = libm::sin, math::sin(x);
    cos(x) = libm::cos, math::cos(x);
    acos(x) = libm::acos;
    acosh(x) = libm::acosh;
    asin(x) = libm::asin;
    asinh(x) = libm::asinh;
    atan(x) = libm::atan;
    atanh(x) = libm::atanh;
    cosh(x) = libm::cosh;
    erfc(x) = libm::erfc;
    exp2(x) = libm::exp2;
    expm1(x) = libm::expm1;
    lgamma(x) = libm::lgamma;
    log10(x) = libm::log10;
    log1p(x) = libm::log1p;
    log2(x) = libm::log2;
    sinh(x) = libm::sinh;
    tan(x) = libm::tan;
    atan2(y, x) = libm::atan2;
    copysign(x, sign) = libm::copysign;
    fmod(x, y) = libm::fmod;
    hypot(x, y) = libm::hypot;
    pow(x, y) = libm::pow;
    nextafter(x, y) = libm::nextafter, array::from_fn(|lane| libm::nextafterf(x[lane], y[lane]));
}

/// The entry point for `symbol`. Only code for the same instructions can call it.
pub(crate) fn find(symbol: &str) -> Option<*const ()> {
    let name = symbol.strip_prefix("Sleef_")?.split('_').next()?;
    let mut vectors = ["f8", "d4", "f16", "d8"].into_iter();
    vectors.find_map(|vector| find_entry(name.strip_suffix(vector)?, vector))
}
