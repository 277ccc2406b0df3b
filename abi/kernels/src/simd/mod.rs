//! Vectors of `f32`, and the run-time choice between instruction sets.
//!
//! A kernel is written once, over [`Simd`], and [`dispatch!`] compiles it for each set. All that
//! it calls must be `#[inline(always)]` to share its target features, closures
//! around vector operations included.

mod integer;
mod isa;
mod portable;
mod x86;

pub(crate) use integer::Integers;
pub use isa::Isa;
pub(crate) use isa::{Level, Support, is_amd};
pub(crate) use portable::Portable;
pub(crate) use x86::{Avx2, Avx512, prefetch, prefetch_far};

use crate::Float;

/// The widest vector's lane count.
pub(crate) const MAX_LANES: usize = 16;
/// In bytes.
pub(crate) const CACHE_LINE: usize = 64;

/// An instruction set. A value of the type proves that this CPU has it.
pub(crate) trait Simd: Copy {
    const LANES: usize;
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b`, if either is NaN, like the next.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Moves each lane's lowest bits up, to where the exponent is.
    fn low_bits_as_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The sum of each one's lanes.
    fn sums(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// Writes the first `LANES` elements of `target`.
    fn store(self, vector: Self::Vector, target: &mut [f32]);

    /// Rounds into the first `LANES` elements of `target`, which holds `float`s.
    fn narrow(self, float: Float, vector: Self::Vector, target: &mut [u8]);

    /// # Safety
    /// `source` must be readable for `LANES` elements of `float`. It need not be aligned.
    unsafe fn load_unchecked(self, float: Float, source: *const u8) -> Self::Vector;

    /// The low and the high four bits of the first `LANES` bytes of `source`.
    fn nibbles(self, source: &[u8]) -> [Self::Vector; 2];

    /// The even lanes of `a`, and then the odd lanes of `b`.
    fn evens_and_odds(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Exchanges the rows and the columns of the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);

    /// The same for the first `LANES / 2` vectors, whose elements are pairs of lanes.
    fn transpose_pairs(self, square: &mut [Self::Vector; MAX_LANES / 2]);

    /// The columns of a square of `LANES` rows, which start `pitch` elements apart.
    #[inline(always)]
    fn load_transposed(self, source: &[f32], pitch: usize) -> [Self::Vector; MAX_LANES] {
        assert!(pitch <= source.len() && (Self::LANES - 1) * pitch + Self::LANES <= source.len());
        let mut square = [self.splat(0.0); MAX_LANES];
        for (row, vector) in square[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: even the last row lies in the source.
            *vector =
                unsafe { self.load_unchecked(Float::F32, source.as_ptr().add(row * pitch).cast()) };
        }
        self.transpose(&mut square);
        square
    }

    /// Reads the first `LANES` elements of `source`.
    #[inline(always)]
    fn load(self, source: &[f32]) -> Self::Vector {
        // SAFETY: the slicing checks that there are `LANES` elements.
        unsafe { self.load_unchecked(Float::F32, source[..Self::LANES].as_ptr().cast()) }
    }

    /// Reads the first `LANES` elements of `source`, which holds `float`s.
    #[inline(always)]
    fn widen(self, float: Float, source: &[u8]) -> Self::Vector {
        // SAFETY: the slicing checks that there are `LANES` elements.
        unsafe { self.load_unchecked(float, source[..Self::LANES * float.size()].as_ptr()) }
    }
}

/// Turns `fn name(simd, ...)`, written over `S: Simd`, into `fn name(isa: Isa, ...)`.
macro_rules! dispatch {
    (
        $(#[$attribute:meta])*
        $vis:vis fn $name:ident<$S:ident>($simd:ident, $($arg:ident: $type:ty),* $(,)?)
            $(-> $result:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $vis fn $name(isa: $crate::Isa, $($arg: $type),*) $(-> $result)? {
            use $crate::simd::{Avx2, Avx512, Level, Portable, Simd};

            #[inline(always)]
            fn generic<$S: Simd + $crate::simd::Integers>($simd: $S, $($arg: $type),*) $(-> $result)? $body

            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2(simd: Avx2, $($arg: $type),*) $(-> $result)? {
                generic(simd, $($arg),*)
            }

            #[target_feature(enable = "avx512f,avx512bw")]
            fn avx512(simd: Avx512, $($arg: $type),*) $(-> $result)? {
                generic(simd, $($arg),*)
            }

            match isa.level {
                Level::Portable => generic(Portable, $($arg),*),
                // SAFETY: the token exists only if the CPU has these features.
                Level::Avx2(simd) => unsafe { avx2(simd, $($arg),*) },
                // SAFETY: as above.
                Level::Avx512(simd) => unsafe { avx512(simd, $($arg),*) },
            }
        }
    };
}
pub(crate) use dispatch;
