//! Vectors of `f32`, and the run-time choice between instruction sets.
//!
//! A kernel is written once, over [`Simd`], and [`dispatch!`] compiles it for each set. All that
//! it calls must be `#[inline(always)]` to share its target features, so it avoids closures
//! around vector operations.

mod portable;
mod x86;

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
    /// Whether `f32::mul_add` is one instruction, not a slow call.
    const FUSED: bool;
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The sum of each one's lanes.
    fn sums(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// Writes the first `LANES` elements of `target`.
    fn store(self, vector: Self::Vector, target: &mut [f32]);

    /// # Safety
    /// `source` must be readable for `LANES` elements of `float`. It need not be aligned.
    unsafe fn load_unchecked(self, float: Float, source: *const u8) -> Self::Vector;

    /// The low and the high four bits of the first `LANES` bytes of `source`.
    fn nibbles(self, source: &[u8]) -> [Self::Vector; 2];

    /// Exchanges the rows and the columns of the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Vector; MAX_LANES]);

    /// Copies a square of `LANES` rows, with its rows as columns. A pitch is from row to row.
    #[inline(always)]
    fn copy_transposed(
        self,
        (from, from_pitch): (&[f32], usize),
        (to, to_pitch): (&mut [f32], usize),
    ) {
        let mut square = [self.splat(0.0); MAX_LANES];
        for (row, vector) in square[..Self::LANES].iter_mut().enumerate() {
            *vector = self.load(&from[row * from_pitch..]);
        }
        self.transpose(&mut square);
        for (row, &vector) in square[..Self::LANES].iter().enumerate() {
            self.store(vector, &mut to[row * to_pitch..]);
        }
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

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Level);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Portable,
    Avx2(Avx2),
    Avx512(Avx512),
}

impl Isa {
    /// The widest one.
    pub fn best() -> Self {
        Self::avx512().or_else(Self::avx2).unwrap_or(Self::portable())
    }

    /// Plain Rust, which needs no extension.
    pub fn portable() -> Self {
        Self(Level::Portable)
    }

    /// AVX2 with FMA and F16C.
    pub fn avx2() -> Option<Self> {
        Avx2::detect().map(|simd| Self(Level::Avx2(simd)))
    }

    /// AVX-512 Foundation.
    pub fn avx512() -> Option<Self> {
        Avx512::detect().map(|simd| Self(Level::Avx512(simd)))
    }

    pub(crate) fn lanes(self) -> usize {
        match self.0 {
            Level::Portable => Portable::LANES,
            Level::Avx2(_) => Avx2::LANES,
            Level::Avx512(_) => Avx512::LANES,
        }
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
            fn generic<$S: Simd>($simd: $S, $($arg: $type),*) $(-> $result)? $body

            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2(simd: Avx2, $($arg: $type),*) $(-> $result)? {
                generic(simd, $($arg),*)
            }

            #[target_feature(enable = "avx512f")]
            fn avx512(simd: Avx512, $($arg: $type),*) $(-> $result)? {
                generic(simd, $($arg),*)
            }

            match isa.0 {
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
