//! A few rows times a few vectors of outputs, with the sums in registers.

use std::arch::{asm, x86_64::*};
use std::ops::Range;
use std::{array, ptr, slice};

use super::activations::Form;
use super::ahead::Ahead;
use super::group::{DotProduct, Group};
use super::unpack::UNSIGNED_BLOCK_BYTES;
use super::{PANEL, PackedMatrix, Packing};
use crate::matmul::Word;
use crate::rows::SharedOutput;
use crate::simd::{Avx2, Avx512, Integers, Level, Portable, Simd, Support, is_amd};
use crate::{Float, Isa, Rows};

/// As many sums as the registers hold.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    /// [`multiply`] has a kernel for each.
    pub fn for_rows(isa: Isa, packing: Packing, count: usize) -> Self {
        let most = if packing.is_quantized() { 4 } else { 6 };
        let (rows, columns) = match isa.level {
            _ if isa.vnni == Support::Modelled => (2, 16),
            Level::Portable => (2, 16),
            // Memory is fastest when several panels are read at once: four on AMD, eight on Intel.
            Level::Avx2(_) if count <= 2 => (2, 64 / count),
            Level::Avx512(_) if count == 1 && !is_amd() => (1, 128),
            Level::Avx2(_) => (most, 16),
            Level::Avx512(_) => (most, 64),
        };
        Self { rows: count.div_ceil(count.div_ceil(rows)), columns }
    }

    /// The widest tile would mostly repeat itself on a small matrix, such as a router's.
    pub fn within(self, columns: usize) -> Self {
        if self.columns > 64 && columns <= 64 { Self { columns: 64, ..self } } else { self }
    }
}

/// Tiles of one shape, one below the other.
pub(super) struct Strip<'a> {
    pub matrix: PackedMatrix<'a>,
    /// The strip's own blocks, if they have been [unpacked](super::unpack).
    pub unpacked: Option<&'a [u8]>,
    /// Its rows divide those of the strip.
    pub shape: Shape,
    /// Whole rows in the packing's [`Form`].
    pub inputs: Rows<'a>,
    /// Those of the inputs that are multiplied, which are also those of the output.
    pub rows: &'a [usize],
    /// The strip has the first panel of these, and then one in every `panel_step`. It has fewer
    /// than its shape if they end too soon.
    pub columns: Range<usize>,
    pub panel_step: usize,
    pub groups: Range<usize>,
    /// Unless the groups are the first, it holds the sums of the earlier ones.
    pub output: &'a SharedOutput<'a>,
    /// Weights to fetch from memory meanwhile.
    pub ahead: &'a mut Ahead,
}

/// Calls `$kernel::<R, V>` for the strip's shape.
macro_rules! for_shape {
    ($kernel:ident($simd:expr, $strip:expr), $lanes:literal: $($rows:literal $vectors:literal),*) => {
        match ($strip.shape.rows, $strip.shape.columns / $lanes) {
            $(($rows, $vectors) => $kernel::<$rows, $vectors>($simd, $strip),)*
            _ => unreachable!("`Shape` has no other"),
        }
    };
}

/// # Safety
/// No other thread may use the strip's part of the output.
pub(super) unsafe fn multiply(isa: Isa, strip: Strip) {
    let packing = strip.matrix.packing;
    // SAFETY: a token exists only if the CPU has its features, and so does `Support::Present`.
    // The caller vouches for the output.
    unsafe {
        match (isa.level, packing.dot_product(isa)) {
            _ if isa.vnni == Support::Modelled => for_shape!(portable(true, strip), 4: 1 4, 2 4),
            (Level::Portable, _) => for_shape!(portable(false, strip), 4: 1 4, 2 4),
            (Level::Avx2(simd), Support::Present) => {
                for_shape!(avx2_vnni(simd, strip), 8: 1 8, 2 4, 3 2, 4 2, 1 2, 2 2)
            }
            (Level::Avx2(simd), _) => {
                for_shape!(avx2(simd, strip), 8: 1 2, 2 2, 3 2, 4 2, 5 2, 6 2, 1 8, 2 4)
            }
            (Level::Avx512(simd), Support::Present) if packing == Packing::Bf16 => {
                for_shape!(avx512_bf16(simd, strip), 16: 1 8, 1 4, 2 4, 3 4, 4 4, 5 4, 6 4)
            }
            (Level::Avx512(simd), Support::Present) => {
                for_shape!(avx512_vnni(simd, strip), 16: 1 8, 1 4, 2 4, 3 4, 4 4)
            }
            (Level::Avx512(simd), _) => {
                for_shape!(avx512(simd, strip), 16: 1 8, 1 4, 2 4, 3 4, 4 4, 5 4, 6 4)
            }
        }
    }
}

/// For tests, plain Rust can stand in for the dot-product instructions.
unsafe fn portable<const R: usize, const V: usize>(is_modelled: bool, strip: Strip) {
    let word = if strip.matrix.packing == Packing::Bf16 { Word::Bf16Pair } else { Word::I8Quad };
    let dot = |sums: [f32; 4], weights: [f32; 4], inputs: [f32; 4]| {
        array::from_fn(|lane| word.model(inputs[lane], weights[lane], sums[lane]))
    };
    // SAFETY: as for `multiply`.
    unsafe { any_packing::<_, R, V>(Portable, strip, is_modelled.then_some(dot)) }
}

type NoDotProduct<Vector> = fn(Vector, Vector, Vector) -> Vector;

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn avx2<const R: usize, const V: usize>(simd: Avx2, strip: Strip) {
    // SAFETY: as for `multiply`.
    unsafe { any_packing::<_, R, V>(simd, strip, None::<NoDotProduct<__m256>>) }
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn avx512<const R: usize, const V: usize>(simd: Avx512, strip: Strip) {
    // SAFETY: as for `multiply`.
    unsafe { any_packing::<_, R, V>(simd, strip, None::<NoDotProduct<__m512>>) }
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
unsafe fn avx2_vnni<const R: usize, const V: usize>(simd: Avx2, strip: Strip) {
    let dot = |sum, unsigned, signed| {
        let (unsigned, signed) = (_mm256_castps_si256(unsigned), _mm256_castps_si256(signed));
        _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(_mm256_castps_si256(sum), unsigned, signed))
    };
    // SAFETY: as for `multiply`.
    unsafe { quantized::<_, R, V>(simd, strip, Some(dot)) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn avx512_vnni<const R: usize, const V: usize>(simd: Avx512, strip: Strip) {
    let dot = |sum, unsigned, signed| {
        let (unsigned, signed) = (_mm512_castps_si512(unsigned), _mm512_castps_si512(signed));
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sum), unsigned, signed))
    };
    // SAFETY: as for `multiply`.
    unsafe { quantized::<_, R, V>(simd, strip, Some(dot)) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
unsafe fn avx512_bf16<const R: usize, const V: usize>(simd: Avx512, strip: Strip) {
    let dot = |mut sum: __m512, weights: __m512, inputs: __m512| {
        // The intrinsic is moved behind all of a group's loads, for which the registers are too few.
        // SAFETY: it has the function's features, and changes only `sum`.
        unsafe {
            asm!(
                "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) weights, in(zmm_reg) inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sum
    };
    // SAFETY: as for `multiply`.
    unsafe { run::<_, R, V>(simd, Packing::Bf16, false, strip, Some(dot)) }
}

#[inline(always)]
unsafe fn any_packing<S: Integers, const R: usize, const V: usize>(
    simd: S,
    strip: Strip,
    dot: Option<impl DotProduct<S>>,
) {
    // SAFETY: as for `multiply`.
    unsafe {
        match strip.matrix.packing {
            Packing::F16 => run::<S, R, V>(simd, Packing::F16, false, strip, dot),
            Packing::Bf16 if strip.unpacked.is_none() => {
                run::<S, R, V>(simd, Packing::Bf16, false, strip, dot)
            }
            Packing::F32 | Packing::Bf16 => run::<S, R, V>(simd, Packing::F32, false, strip, dot),
            _ if const { R <= 4 } => quantized::<S, R, V>(simd, strip, dot),
            _ => unreachable!("`Shape` has no other"),
        }
    }
}

#[inline(always)]
unsafe fn quantized<S: Integers, const R: usize, const V: usize>(
    simd: S,
    strip: Strip,
    dot: Option<impl DotProduct<S>>,
) {
    // SAFETY: as for `multiply`.
    unsafe {
        match strip.matrix.packing {
            _ if strip.unpacked.is_some() => run::<S, R, V>(simd, Packing::Int8, true, strip, dot),
            Packing::Int8 => run::<S, R, V>(simd, Packing::Int8, false, strip, dot),
            Packing::Int4 => run::<S, R, V>(simd, Packing::Int4, false, strip, dot),
            Packing::Fp4 => run::<S, R, V>(simd, Packing::Fp4, false, strip, dot),
            _ => unreachable!("floats take another kernel"),
        }
    }
}

#[inline(always)]
unsafe fn run<S: Integers, const R: usize, const V: usize>(
    simd: S,
    packing: Packing,
    is_unsigned: bool,
    Strip { matrix, unpacked, inputs, rows, columns, panel_step, groups, output, ahead, .. }: Strip,
    dot: Option<impl DotProduct<S>>,
) {
    let words = Form::of(packing, dot.is_some()).words();
    let block_bytes = if is_unsigned { UNSIGNED_BLOCK_BYTES } else { packing.block_bytes() };
    assert!(
        groups.end <= matrix.groups()
            && columns.start < columns.end
            && columns.end <= matrix.outputs
    );
    let (mut blocks, mut offsets) = ([matrix.bytes.as_ptr(); V], [0; V]);
    for vector in 0..V {
        let lane = vector * S::LANES;
        offsets[vector] = lane / PANEL * panel_step * PANEL + lane % PANEL;
        // Vectors past the end repeat the first panel, and their sums are dropped.
        let panel = (columns.start
            + if offsets[vector] < columns.len() { offsets[vector] } else { 0 })
            / PANEL;
        let own = match unpacked {
            Some(bytes) => &bytes[(panel - columns.start / PANEL) * groups.len() * block_bytes..],
            None => &matrix.bytes[panel * matrix.panel_bytes() + groups.start * block_bytes..],
        };
        blocks[vector] = own[..groups.len() * block_bytes].as_ptr();
    }
    let is_whole = offsets[V - 1] + S::LANES <= columns.len();
    let mut room = [[simd.splat(0.0); V]; R];
    let padded = Padded(room.as_mut_ptr().cast());
    for rows in rows.as_chunks::<R>().0 {
        let mut group = Group::<S, R, V> { simd, rows: [ptr::null(); R], blocks };
        let (mut sums, mut stored) = ([[simd.splat(0.0); V]; R], [ptr::null_mut(); R]);
        for at in 0..R {
            group.rows[at] =
                inputs.row(rows[at])[groups.start * words..groups.end * words].as_ptr();
            let start = rows[at] * matrix.outputs + columns.start;
            // SAFETY: the caller's promise.
            stored[at] = unsafe { output.part(start..start + columns.len()) }.as_mut_ptr();
        }
        // A tile at the end of the columns works on a copy that has room for all its vectors.
        let (places, place_offsets) =
            if is_whole { (stored, offsets) } else { padded.places::<S, R, V>() };
        if groups.start > 0 {
            if !is_whole {
                // SAFETY: each row has the columns.
                unsafe {
                    padded.exchange(S::LANES, &stored, &offsets, columns.len(), |stored, own| {
                        *own = *stored
                    })
                };
            }
            for at in 0..R {
                for vector in 0..V {
                    // SAFETY: each place has a whole vector.
                    sums[at][vector] = unsafe {
                        simd.load_unchecked(
                            Float::F32,
                            places[at].add(place_offsets[vector]).cast(),
                        )
                    };
                }
            }
        }
        for _ in groups.clone() {
            if packing.is_quantized() {
                group.fetch(ahead, 0, block_bytes);
            }
            // SAFETY: the rows and the panels have this group, as checked above.
            unsafe {
                match packing {
                    Packing::F32 => group.add_floats(Float::F32, ahead, &mut sums),
                    Packing::F16 => group.add_floats(Float::F16, ahead, &mut sums),
                    Packing::Bf16 => group.add_pairs(dot, ahead, &mut sums),
                    Packing::Int8 => {
                        group.add_scaled(group.int8_dots(dot, is_unsigned), 0, words, &mut sums)
                    }
                    Packing::Int4 => group.add_scaled(group.int4_dots(dot), 0, words, &mut sums),
                    Packing::Fp4 => group.add_fp4(dot, words, &mut sums),
                }
            }
            group.advance(words, block_bytes);
        }
        for at in 0..R {
            for vector in 0..V {
                // SAFETY: each place has a whole vector, which is ours.
                let place = unsafe {
                    slice::from_raw_parts_mut(places[at].add(place_offsets[vector]), S::LANES)
                };
                simd.store(sums[at][vector], place);
            }
        }
        if !is_whole {
            // SAFETY: each row has the columns.
            unsafe {
                padded.exchange(S::LANES, &stored, &offsets, columns.len(), |stored, own| {
                    *stored = *own
                })
            };
        }
    }
}

/// The sums of a tile, row after row.
struct Padded(*mut f32);

impl Padded {
    #[inline(always)]
    fn places<S: Simd, const R: usize, const V: usize>(&self) -> ([*mut f32; R], [usize; V]) {
        (
            array::from_fn(|row| self.0.wrapping_add(row * V * S::LANES)),
            array::from_fn(|it| it * S::LANES),
        )
    }

    /// Pairs each sum with its place in the output, if it has one.
    ///
    /// # Safety
    /// Each of `rows` must have `len` elements that no other thread uses.
    #[cold]
    #[inline(never)]
    unsafe fn exchange(
        &self,
        lanes: usize,
        rows: &[*mut f32],
        offsets: &[usize],
        len: usize,
        copy: impl Fn(&mut f32, &mut f32),
    ) {
        let vectors = rows.iter().flat_map(|row| offsets.iter().map(move |&offset| (row, offset)));
        for (at, (row, offset)) in vectors.enumerate() {
            for lane in 0..lanes.min(len.saturating_sub(offset)) {
                // SAFETY: the caller's promise, and we have room for a whole tile.
                unsafe { copy(&mut *row.add(offset + lane), &mut *self.0.add(at * lanes + lane)) };
            }
        }
    }
}
