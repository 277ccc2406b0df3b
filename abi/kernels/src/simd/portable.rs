//! Vectors as plain arrays, for CPUs without AVX2.

use std::{array, slice};

use super::{MAX_LANES, Simd};
use crate::Float;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Simd for Portable {
    const LANES: usize = 4;
    type Vector = [f32; 4];

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn sub(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| a[lane] - b[lane])
    }

    #[inline(always)]
    fn mul(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn div(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| a[lane] / b[lane])
    }

    #[inline(always)]
    fn min(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn max(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, vector: [f32; 4]) -> [f32; 4] {
        vector.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    #[inline(always)]
    fn narrow(self, float: Float, vector: [f32; 4], target: &mut [u8]) {
        (0..4).for_each(|lane| float.write(vector[lane], &mut target[lane * float.size()..]));
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        array::from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline(always)]
    fn sums(self, vectors: [[f32; 4]; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d]| (a + c) + (b + d))
    }

    #[inline(always)]
    fn store(self, vector: [f32; 4], target: &mut [f32]) {
        target[..4].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn transpose(self, square: &mut [[f32; 4]; MAX_LANES]) {
        let old = *square;
        (0..4).for_each(|row| square[row] = array::from_fn(|col| old[col][row]));
    }

    #[inline(always)]
    fn evens_and_odds(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0], a[2], b[1], b[3]]
    }

    #[inline(always)]
    fn transpose_pairs(self, square: &mut [[f32; 4]; MAX_LANES / 2]) {
        let [[a, b, c, d], [e, f, g, h], ..] = *square;
        (square[0], square[1]) = ([a, b, e, f], [c, d, g, h]);
    }

    #[inline(always)]
    fn nibbles(self, source: &[u8]) -> [[f32; 4]; 2] {
        [0, 4].map(|shift| array::from_fn(|lane| (source[lane] >> shift & 15).into()))
    }

    #[inline(always)]
    unsafe fn load_unchecked(self, float: Float, source: *const u8) -> [f32; 4] {
        // SAFETY: the caller promises four readable elements.
        let bytes = unsafe { slice::from_raw_parts(source, 4 * float.size()) };
        array::from_fn(|lane| float.read(&bytes[lane * float.size()..]))
    }
}
