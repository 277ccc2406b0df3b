//! Integer arithmetic on the bits of a vector, each of whose lanes is one word of 32 bits.

use std::arch::{asm, x86_64::*};
use std::array;
use std::mem::transmute;

use super::{Avx2, Avx512, Portable, Simd};

/// Sums wrap around.
pub(crate) trait Integers: Simd {
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_words(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The sum of the products of each word's two signed halves.
    fn dot_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The sum of the products of each half's two bytes, which must fit in the half.
    fn dot_bytes(self, unsigned: Self::Vector, signed: Self::Vector) -> Self::Vector;
    /// Each index is below 16, and `table` repeats every 16 bytes.
    fn look_up_bytes(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    fn words_left_16(self, vector: Self::Vector) -> Self::Vector;
    fn halves_left_8(self, vector: Self::Vector) -> Self::Vector;
    fn halves_right_4(self, vector: Self::Vector) -> Self::Vector;
    fn signed_halves_right_8(self, vector: Self::Vector) -> Self::Vector;
    /// The value of each signed word.
    fn to_float(self, vector: Self::Vector) -> Self::Vector;

    /// The same vector. It keeps the compiler from reordering a chain of integer sums into a tree,
    /// which needs more registers than there are.
    #[inline(always)]
    fn pinned(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Self::Vector {
        self.splat(f32::from_bits(word))
    }
}

macro_rules! intrinsics {
    ($simd:ty, $bits:ty, $to_float:ident, $features:literal $register:ident,
        $($binary:ident = $of_two:ident),*; $($shift:ident = $of_one:ident::<$count:literal>),*) => {
        impl Integers for $simd {
            $(#[inline(always)]
            fn $binary(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
                // SAFETY: `self` proves the features, and any bits are valid as either type.
                unsafe {
                    let [a, b] = transmute::<[Self::Vector; 2], [$bits; 2]>([a, b]);
                    transmute::<$bits, Self::Vector>($of_two(a, b))
                }
            })*

            $(#[inline(always)]
            fn $shift(self, vector: Self::Vector) -> Self::Vector {
                // SAFETY: as above.
                unsafe {
                    let bits = transmute::<Self::Vector, $bits>(vector);
                    transmute::<$bits, Self::Vector>($of_one::<$count>(bits))
                }
            })*

            #[inline(always)]
            fn pinned(self, vector: Self::Vector) -> Self::Vector {
                type Vector = <$simd as Simd>::Vector;

                #[inline]
                #[target_feature(enable = $features)]
                fn pin(mut vector: Vector) -> Vector {
                    // SAFETY: it has no instruction.
                    unsafe { asm!("/* {} */", inout($register) vector, options(pure, nomem, nostack, preserves_flags)) };
                    vector
                }
                // SAFETY: `self` proves the features.
                unsafe { pin(vector) }
            }

            #[inline(always)]
            fn to_float(self, vector: Self::Vector) -> Self::Vector {
                // SAFETY: as above.
                unsafe { $to_float(transmute::<Self::Vector, $bits>(vector)) }
            }
        }
    };
}

intrinsics!(Avx2, __m256i, _mm256_cvtepi32_ps, "avx2" ymm_reg,
    and = _mm256_and_si256, xor = _mm256_xor_si256,
    add_words = _mm256_add_epi32, add_halves = _mm256_add_epi16,
    dot_halves = _mm256_madd_epi16, dot_bytes = _mm256_maddubs_epi16,
    look_up_bytes = _mm256_shuffle_epi8;
    words_left_16 = _mm256_slli_epi32::<16>, halves_left_8 = _mm256_slli_epi16::<8>,
    halves_right_4 = _mm256_srli_epi16::<4>, signed_halves_right_8 = _mm256_srai_epi16::<8>);

intrinsics!(Avx512, __m512i, _mm512_cvtepi32_ps, "avx512f" zmm_reg,
    and = _mm512_and_si512, xor = _mm512_xor_si512,
    add_words = _mm512_add_epi32, add_halves = _mm512_add_epi16,
    dot_halves = _mm512_madd_epi16, dot_bytes = _mm512_maddubs_epi16,
    look_up_bytes = _mm512_shuffle_epi8;
    words_left_16 = _mm512_slli_epi32::<16>, halves_left_8 = _mm512_slli_epi16::<8>,
    halves_right_4 = _mm512_srli_epi16::<4>, signed_halves_right_8 = _mm512_srai_epi16::<8>);

#[inline(always)]
fn wordwise(a: [f32; 4], b: [f32; 4], each: impl Fn(u32, u32) -> u32) -> [f32; 4] {
    array::from_fn(|lane| f32::from_bits(each(a[lane].to_bits(), b[lane].to_bits())))
}

#[inline(always)]
fn halfwise(a: [f32; 4], b: [f32; 4], each: impl Fn(u16, u16) -> u16) -> [f32; 4] {
    let [a, b]: [[u16; 8]; 2] = bytemuck::cast([a, b]);
    bytemuck::cast(array::from_fn::<u16, 8, _>(|half| each(a[half], b[half])))
}

impl Integers for Portable {
    #[inline(always)]
    fn and(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        wordwise(a, b, |a, b| a & b)
    }

    #[inline(always)]
    fn xor(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        wordwise(a, b, |a, b| a ^ b)
    }

    #[inline(always)]
    fn add_words(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        wordwise(a, b, u32::wrapping_add)
    }

    #[inline(always)]
    fn add_halves(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        halfwise(a, b, u16::wrapping_add)
    }

    #[inline(always)]
    fn dot_halves(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        let product = |a: u32, b: u32| (i32::from(a as i16) * i32::from(b as i16)).cast_unsigned();
        wordwise(a, b, |a, b| product(a, b).wrapping_add(product(a >> 16, b >> 16)))
    }

    #[inline(always)]
    fn dot_bytes(self, unsigned: [f32; 4], signed: [f32; 4]) -> [f32; 4] {
        let product = |a: u16, b: u16| (i16::from(a as u8) * i16::from(b as i8)).cast_unsigned();
        halfwise(unsigned, signed, |a, b| product(a, b).wrapping_add(product(a >> 8, b >> 8)))
    }

    #[inline(always)]
    fn look_up_bytes(self, table: [f32; 4], indices: [f32; 4]) -> [f32; 4] {
        let [table, indices]: [[u8; 16]; 2] = bytemuck::cast([table, indices]);
        bytemuck::cast(indices.map(|it| table[usize::from(it & 15)]))
    }

    #[inline(always)]
    fn words_left_16(self, vector: [f32; 4]) -> [f32; 4] {
        wordwise(vector, vector, |word, _| word << 16)
    }

    #[inline(always)]
    fn halves_left_8(self, vector: [f32; 4]) -> [f32; 4] {
        halfwise(vector, vector, |half, _| half << 8)
    }

    #[inline(always)]
    fn halves_right_4(self, vector: [f32; 4]) -> [f32; 4] {
        halfwise(vector, vector, |half, _| half >> 4)
    }

    #[inline(always)]
    fn signed_halves_right_8(self, vector: [f32; 4]) -> [f32; 4] {
        halfwise(vector, vector, |half, _| (half.cast_signed() >> 8).cast_unsigned())
    }

    #[inline(always)]
    fn to_float(self, vector: [f32; 4]) -> [f32; 4] {
        vector.map(|word| word.to_bits().cast_signed() as f32)
    }
}
