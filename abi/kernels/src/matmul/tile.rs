//! The microkernel: a few rows of words times a panel, with all the sums in registers.
//!
//! A row's words are broadcast one by one, so they may lie anywhere. A panel is `[step][column]`,
//! and a few vectors wide.

use std::arch::x86_64::*;
use std::iter;
use std::mem::transmute;
use std::ops::Range;

use super::Word;
use crate::matrix::{Grid, Matrix};
use crate::simd::{Avx2, Avx512, CACHE_LINE, Level, MAX_LANES, Portable, Simd, Support};
use crate::simd::{prefetch, prefetch_far};
use crate::{Float, Isa};

/// A multiple of every kernel's height, width and lanes.
pub(crate) const GRAIN: usize = 48;
/// The height of the tile for the last few rows.
const SHORT: usize = 4;
/// A panel comes from the second-level cache, and is asked for this many steps early.
const PANEL_LEAD: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub isa: Isa,
    pub word: Word,
}

/// Where a tile's sums go. There must be room for the kernel's height in rows.
pub(crate) struct Sums<'a> {
    pub values: &'a mut [f32],
    pub pitch: usize,
    /// Whether they start from the values that are there, and not from zero.
    pub continues: bool,
}

impl Kernel {
    /// The most rows of a tile. Its sums fill three quarters of the registers.
    #[inline(always)]
    pub fn height(self) -> usize {
        if matches!(self.isa.level, Level::Avx512(_)) { 8 } else { 6 }
    }

    /// The most columns of a panel.
    #[inline(always)]
    pub fn width(self) -> usize {
        self.isa.lanes() * if matches!(self.isa.level, Level::Avx512(_)) { 3 } else { 2 }
    }

    /// The panels that cover `cols` columns, and the rest of the last vector.
    #[inline(always)]
    pub fn panels(self, cols: usize) -> impl Iterator<Item = Range<usize>> + Send {
        let (lanes, width, mut start) = (self.isa.lanes(), self.width(), 0);
        let padded = (cols + lanes - 1) & !(lanes - 1);
        iter::from_fn(move || {
            // Two and two vectors are faster than three and one.
            let left = Some(padded - start).filter(|&left| left > 0)?;
            let len = if left == 4 * lanes { 2 * lanes } else { left.min(width) };
            start += len;
            Some(start - len..start)
        })
    }

    /// `rows × panel`. The panel is `width` wide, and has a step for each word of a row.
    #[inline(always)]
    pub fn multiply(
        self,
        rows: Matrix,
        (panel, width): (&[f32], usize),
        sums: Sums,
        ahead: &mut [Ahead; 2],
    ) {
        let Grid { float, rows: count, cols: steps, row_stride, col_stride } = rows.grid;
        let vectors = width >> self.isa.lanes().trailing_zeros();
        assert!(float == Float::F32 && (1..=self.height()).contains(&count));
        assert!(
            steps == 0
                || (count - 1) * row_stride + (steps - 1) * col_stride + 4 <= rows.bytes.len()
        );
        assert!(vectors > 0 && width == vectors * self.isa.lanes() && width <= self.width());
        assert!(steps * width <= panel.len());
        assert!((self.height() - 1) * sums.pitch + width <= sums.values.len());
        let tile = &mut Tile { rows, panel: panel.as_ptr(), vectors, sums, ahead };
        let Isa { level, bf16, vnni } = self.isa;
        // SAFETY: the tile's bounds were checked. The tokens and `Present` prove the features.
        unsafe {
            match (level, self.word) {
                (Level::Portable, Word::F32) => portable_fma(Portable, tile),
                (Level::Avx2(simd), Word::F32) => avx2_fma(simd, tile),
                (Level::Avx2(simd), Word::I16Pair) => avx2_madd(simd, tile),
                (Level::Avx2(simd), Word::I8Quad) if vnni == Support::Present => {
                    avx2_vnni(simd, tile)
                }
                (Level::Avx512(simd), Word::F32) => avx512_fma(simd, tile),
                (Level::Avx512(simd), Word::I16Pair) => avx512_madd(simd, tile),
                (Level::Avx512(simd), Word::I8Quad) if vnni == Support::Present => {
                    avx512_vnni(simd, tile)
                }
                (Level::Avx512(simd), Word::Bf16Pair) if bf16 == Support::Present => {
                    avx512_bf16(simd, tile)
                }
                _ => modelled(self.isa, self.word, tile),
            }
        }
    }
}

/// Cache lines that are needed soon. Tiles ask for them one by one, between their steps.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    next: *const u8,
    /// After a line of each row, it goes back by `rewind` to the next line of the first.
    row_stride: usize,
    end: *const u8,
    rewind: usize,
    lines_left: usize,
}

impl Ahead {
    pub const NONE: Self = Self {
        next: std::ptr::null(),
        row_stride: 0,
        end: std::ptr::null(),
        rewind: 0,
        lines_left: 0,
    };

    /// The elements of `grid` from `start`, if its rows are dense.
    #[inline(always)]
    pub fn of(start: *const u8, grid: Grid) -> Self {
        let Grid { rows, row_stride, .. } = grid;
        let reach = start.addr() % CACHE_LINE + grid.cols * grid.float.size();
        let span = rows.wrapping_mul(row_stride);
        Self {
            next: start,
            row_stride,
            end: start.wrapping_add(span),
            rewind: span.wrapping_sub(CACHE_LINE),
            lines_left: if grid.has_dense_rows() { rows * reach.div_ceil(CACHE_LINE) } else { 0 },
        }
    }

    #[inline(always)]
    fn fetch_line(&mut self) {
        prefetch_far(self.next);
        let next = self.next.wrapping_add(self.row_stride);
        self.next = if next >= self.end { next.wrapping_sub(self.rewind) } else { next };
    }
}

/// The arguments of [`Kernel::multiply`], once it has checked them.
struct Tile<'a> {
    rows: Matrix<'a>,
    panel: *const f32,
    vectors: usize,
    sums: Sums<'a>,
    ahead: &'a mut [Ahead; 2],
}

/// Compiles the tiles around an instruction that adds the products of `row` and `panel` to `sum`.
macro_rules! tiles {
    ($($name:ident($simd:ident: $S:ty $(, $features:literal)?) = |$row:ident, $panel:ident, $sum:ident| $dot:expr;)*) => {$(
        $(#[target_feature(enable = $features)])?
        #[inline(never)]
        unsafe fn $name($simd: $S, tile: &mut Tile) {
            // SAFETY: the caller has checked the tile. Vectors of one width hold any bits.
            unsafe { tile.of_any_size($simd, #[inline(always)] |$row, $panel, $sum| $dot) }
        }
    )*};
}

tiles! {
    portable_fma(simd: Portable) = |row, panel, sum| simd.mul_add(row, panel, sum);
    avx2_fma(simd: Avx2, "avx2,fma") = |row, panel, sum| simd.mul_add(row, panel, sum);
    avx512_fma(simd: Avx512, "avx512f") = |row, panel, sum| simd.mul_add(row, panel, sum);
    avx2_madd(simd: Avx2, "avx2") = |row, panel, sum| {
        let products = _mm256_madd_epi16(_mm256_castps_si256(row), _mm256_castps_si256(panel));
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), products))
    };
    avx512_madd(simd: Avx512, "avx512f,avx512bw") = |row, panel, sum| {
        let products = _mm512_madd_epi16(_mm512_castps_si512(row), _mm512_castps_si512(panel));
        _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum), products))
    };
    avx2_vnni(simd: Avx2, "avx2,avxvnni") = |row, panel, sum| {
        let [row, panel, sum] = transmute::<[__m256; 3], [__m256i; 3]>([row, panel, sum]);
        _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(sum, panel, row))
    };
    avx512_vnni(simd: Avx512, "avx512f,avx512vnni") = |row, panel, sum| {
        let [row, panel, sum] = transmute::<[__m512; 3], [__m512i; 3]>([row, panel, sum]);
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, panel, row))
    };
    avx512_bf16(simd: Avx512, "avx512f,avx512bf16") = |row, panel, sum| {
        let [row, panel] = transmute::<[__m512; 2], [__m512bh; 2]>([row, panel]);
        _mm512_dpbf16_ps(sum, row, panel)
    };
}

crate::simd::dispatch! {
    fn modelled<S>(simd, word: Word, tile: &mut Tile) {
        #[inline(never)]
        fn lanewise(word: Word, [rows, panels, sums]: &mut [[f32; MAX_LANES]; 3], lanes: usize) {
            (0..lanes).for_each(|lane| sums[lane] = word.model(rows[lane], panels[lane], sums[lane]));
        }
        // SAFETY: only `Kernel::multiply` makes a tile, and it has checked it.
        unsafe {
            tile.of_any_size(simd, #[inline(always)] |row, panel, sum| {
                let mut lanes = [[0.0; MAX_LANES]; 3];
                simd.store(row, &mut lanes[0]);
                simd.store(panel, &mut lanes[1]);
                simd.store(sum, &mut lanes[2]);
                lanewise(word, &mut lanes, S::LANES);
                simd.load(&lanes[2])
            });
        }
    }
}

impl Tile<'_> {
    /// # Safety
    /// It must have passed the checks of [`Kernel::multiply`], for the instruction set `S`.
    #[inline(always)]
    unsafe fn of_any_size<S: Simd>(
        &mut self,
        simd: S,
        dot: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    ) {
        let is_wide = S::LANES == MAX_LANES;
        // SAFETY: the caller's promise, and no size is more than the kernel's.
        unsafe {
            match (self.rows.grid.rows <= SHORT, self.vectors) {
                (true, 1) => self.of_size::<S, SHORT, 1>(simd, dot),
                (true, 3) if is_wide => self.of_size::<S, SHORT, 3>(simd, dot),
                (true, _) => self.of_size::<S, SHORT, 2>(simd, dot),
                (_, 1) if is_wide => self.of_size::<S, 8, 1>(simd, dot),
                (_, 2) if is_wide => self.of_size::<S, 8, 2>(simd, dot),
                (_, _) if is_wide => self.of_size::<S, 8, 3>(simd, dot),
                (_, 1) => self.of_size::<S, 6, 1>(simd, dot),
                (_, _) => self.of_size::<S, 6, 2>(simd, dot),
            }
        }
    }

    /// # Safety
    /// As above. The panel must have `VECTORS` vectors, and the sums room for `ROWS` rows.
    #[inline(always)]
    unsafe fn of_size<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        dot: impl Fn(S::Vector, S::Vector, S::Vector) -> S::Vector,
    ) {
        let Matrix { bytes, grid } = self.rows;
        // Past the last row, the tile repeats it.
        let mut rows = [bytes.as_ptr(); ROWS];
        for (at, row) in rows.iter_mut().enumerate() {
            *row = row.wrapping_add(at.min(grid.rows - 1) * grid.row_stride);
        }
        let (target, pitch) = (self.sums.values.as_mut_ptr(), self.sums.pitch);
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let (mut panel, mut offset, mut steps_left) = (self.panel, 0, grid.cols);
        // SAFETY: it takes one step for each word of a row, and all else is the caller's promise.
        unsafe {
            macro_rules! step {
                () => {
                    let mut vectors = [simd.splat(0.0); VECTORS];
                    for (at, vector) in vectors.iter_mut().enumerate() {
                        *vector = simd.load_unchecked(Float::F32, panel.add(at * S::LANES).cast());
                    }
                    for line in (0..VECTORS * S::LANES).step_by(MAX_LANES) {
                        prefetch(panel.wrapping_add(PANEL_LEAD * VECTORS * S::LANES + line).cast());
                    }
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        let word = simd.splat(row.add(offset).cast::<f32>().read_unaligned());
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = dot(word, vector, *sum);
                        }
                    }
                    (panel, offset) = (panel.add(VECTORS * S::LANES), offset + grid.col_stride);
                };
            }
            if self.sums.continues {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (at, sum) in sums.iter_mut().enumerate() {
                        let source = target.add(row * pitch + at * S::LANES);
                        *sum = simd.load_unchecked(Float::F32, source.cast());
                    }
                }
            }
            for stream in self.ahead.iter_mut() {
                let (mut ahead, lines) = (*stream, stream.lines_left.min(steps_left / 2));
                for _ in 0..lines {
                    ahead.fetch_line();
                    step!();
                    step!();
                }
                (stream.next, stream.lines_left) = (ahead.next, ahead.lines_left - lines);
                steps_left -= 2 * lines;
            }
            for _ in 0..steps_left {
                step!();
            }
            for (row, sums) in sums.into_iter().enumerate() {
                for (at, sum) in sums.into_iter().enumerate() {
                    let place = target.add(row * pitch + at * S::LANES);
                    simd.store(sum, std::slice::from_raw_parts_mut(place, S::LANES));
                }
            }
        }
    }
}
