//! A few rows times a few vectors of outputs, with the sums in registers.

use std::arch::x86_64::*;
use std::array;
use std::mem::transmute;
use std::ops::Range;

use super::activations::Form;
use super::group::{Group, Vnni};
use super::{PANEL, PackedMatrix, Packing};
use crate::matmul::Word;
use crate::simd::{
    Avx2, Avx512, CACHE_LINE, Integers, Level, MAX_LANES, Portable, Support, prefetch_far,
};
use crate::{Float, Isa};

pub(super) const MOST_ROWS: usize = 6;

/// As many sums as the registers hold.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn for_rows(isa: Isa, packing: Packing, rows: usize) -> Self {
        let most = if packing.is_quantized() { 4 } else { MOST_ROWS };
        let is_wide = isa.lanes() == MAX_LANES || (rows <= 2 && !packing.is_quantized());
        Self { rows: most, columns: isa.lanes() * if is_wide { 4 } else { 2 } }
    }
}

pub(super) struct Tile<'a> {
    pub matrix: PackedMatrix<'a>,
    /// Whole rows, in the packing's [`Form`].
    pub rows: &'a [&'a [f32]],
    /// They start on a multiple of their count, and may reach past the matrix.
    pub columns: Range<usize>,
    pub groups: Range<usize>,
    /// Row after row. Unless the groups are the first, they hold the sums of the earlier ones.
    pub sums: &'a mut [f32],
    /// Weights to fetch from memory meanwhile.
    pub ahead: Ahead,
}

/// Some cache lines for each group. They need not be readable.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const u8,
    pub bytes_per_group: usize,
}

impl Ahead {
    #[inline(always)]
    fn fetch(&mut self) {
        let end = self.start.wrapping_add(self.bytes_per_group);
        while self.start < end {
            prefetch_far(self.start);
            self.start = self.start.wrapping_add(CACHE_LINE);
        }
        self.start = end;
    }
}

pub(super) fn multiply(isa: Isa, tile: Tile) {
    macro_rules! shapes {
        ($($rows:literal)*) => {
            match (tile.rows.len(), tile.columns.len() / isa.lanes()) {
                $(($rows, 2) => on_isa::<$rows, 2>(isa, tile), ($rows, 4) => on_isa::<$rows, 4>(isa, tile),)*
                _ => unreachable!("`Shape` has no other"),
            }
        };
    }
    shapes!(1 2 3 4 5 6)
}

fn on_isa<const R: usize, const V: usize>(isa: Isa, tile: Tile) {
    #[inline(always)]
    fn without_vnni<S: Integers, const R: usize, const V: usize>(simd: S, tile: Tile) {
        run::<S, R, V>(simd, tile, None::<fn(S::Vector, S::Vector, S::Vector) -> S::Vector>);
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn avx2<const R: usize, const V: usize>(simd: Avx2, tile: Tile) {
        without_vnni::<_, R, V>(simd, tile);
    }

    #[target_feature(enable = "avx512f,avx512bw")]
    fn avx512<const R: usize, const V: usize>(simd: Avx512, tile: Tile) {
        without_vnni::<_, R, V>(simd, tile);
    }

    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    fn avx2_vnni<const R: usize, const V: usize>(simd: Avx2, tile: Tile) {
        let vnni = |sum, unsigned, signed| {
            // SAFETY: any bits are valid as either type.
            let [sum, a, b] =
                unsafe { transmute::<[__m256; 3], [__m256i; 3]>([sum, unsigned, signed]) };
            _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(sum, a, b))
        };
        run::<_, R, V>(simd, tile, Some(vnni));
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    fn avx512_vnni<const R: usize, const V: usize>(simd: Avx512, tile: Tile) {
        let vnni = |sum, unsigned, signed| {
            // SAFETY: any bits are valid as either type.
            let [sum, a, b] =
                unsafe { transmute::<[__m512; 3], [__m512i; 3]>([sum, unsigned, signed]) };
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, a, b))
        };
        run::<_, R, V>(simd, tile, Some(vnni));
    }

    let vnni = if tile.matrix.packing.is_quantized() { isa.vnni } else { Support::Absent };
    // SAFETY: a token exists only if the CPU has its features, and so does `Support::Present`.
    unsafe {
        match (isa.level, vnni) {
            (Level::Portable, Support::Absent) => without_vnni::<_, R, V>(Portable, tile),
            (Level::Portable, _) | (_, Support::Modelled) => modelled::<R>(tile),
            (Level::Avx2(simd), Support::Absent) => avx2::<R, V>(simd, tile),
            (Level::Avx2(simd), Support::Present) => avx2_vnni::<R, V>(simd, tile),
            (Level::Avx512(simd), Support::Absent) => avx512::<R, V>(simd, tile),
            (Level::Avx512(simd), Support::Present) => avx512_vnni::<R, V>(simd, tile),
        }
    }
}

/// The path of VNNI in plain Rust, for tests.
fn modelled<const R: usize>(tile: Tile) {
    let vnni = |sums: [f32; 4], unsigned: [f32; 4], signed: [f32; 4]| {
        array::from_fn(|lane| Word::I8Quad.model(signed[lane], unsigned[lane], sums[lane]))
    };
    match tile.columns.len() {
        8 => run::<_, R, 2>(Portable, tile, Some(vnni)),
        16 => run::<_, R, 4>(Portable, tile, Some(vnni)),
        _ => run::<_, R, 16>(Portable, tile, Some(vnni)),
    }
}

#[inline(always)]
fn run<S: Integers, const R: usize, const V: usize>(
    simd: S,
    tile: Tile,
    vnni: Option<impl Vnni<S>>,
) {
    match tile.matrix.packing {
        Packing::Int8 => run_as::<S, R, V>(simd, Packing::Int8, tile, vnni),
        Packing::Int4 => run_as::<S, R, V>(simd, Packing::Int4, tile, vnni),
        _ if vnni.is_some() => unreachable!("floats take the other entry"),
        Packing::F32 => run_as::<S, R, V>(simd, Packing::F32, tile, vnni),
        Packing::F16 => run_as::<S, R, V>(simd, Packing::F16, tile, vnni),
        Packing::Bf16 => run_as::<S, R, V>(simd, Packing::Bf16, tile, vnni),
    }
}

#[inline(always)]
fn run_as<S: Integers, const R: usize, const V: usize>(
    simd: S,
    packing: Packing,
    Tile { matrix, rows, columns, groups, sums: stored, mut ahead }: Tile,
    vnni: Option<impl Vnni<S>>,
) {
    let words = Form::of(packing, vnni.is_some()).words();
    let last_panel = (matrix.outputs - 1) / PANEL;
    assert!(groups.end <= matrix.groups() && columns.len() == V * S::LANES);
    assert!(columns.start.is_multiple_of(V * S::LANES) && stored.len() == R * V * S::LANES);
    let mut group = Group::<S, R, V> {
        simd,
        rows: array::from_fn(|row| rows[row][groups.start * words..groups.end * words].as_ptr()),
        blocks: array::from_fn(|vector| {
            // Columns past the matrix repeat its last panel, and their sums are not used.
            let panel = (columns.start / PANEL + vector * S::LANES / PANEL).min(last_panel);
            let start = panel * matrix.panel_bytes() + groups.start * packing.block_bytes();
            matrix.bytes[start..].as_ptr()
        }),
        first_lane: if V * S::LANES < PANEL { columns.start % PANEL } else { 0 },
    };
    let mut sums = [[simd.splat(0.0); V]; R];
    if groups.start > 0 {
        for (at, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
            *sum = simd.load(&stored[at * S::LANES..]);
        }
    }
    for _ in groups {
        ahead.fetch();
        // SAFETY: the rows and the panels have this group, as checked above.
        unsafe {
            match packing {
                Packing::F32 => group.add_floats(Float::F32, &mut sums),
                Packing::F16 => group.add_floats(Float::F16, &mut sums),
                Packing::Bf16 => group.add_pairs(&mut sums),
                Packing::Int8 => group.add_scaled(group.int8_dots(vnni), words, &mut sums),
                Packing::Int4 => group.add_scaled(group.int4_dots(vnni), words, &mut sums),
            }
        }
        for row in &mut group.rows {
            *row = row.wrapping_add(words);
        }
        for block in &mut group.blocks {
            *block = block.wrapping_add(packing.block_bytes());
        }
    }
    for (at, sum) in sums.as_flattened().iter().enumerate() {
        simd.store(*sum, &mut stored[at * S::LANES..]);
    }
}
