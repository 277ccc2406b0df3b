//! The microkernel: a few rows of words times a panel, with all the sums in registers.
//!
//! A row's words are broadcast one by one, so they may lie anywhere. A panel is `[step][column]`,
//! and a few vectors wide.

use std::arch::{asm, x86_64::*};
use std::iter;
use std::mem::transmute;
use std::ops::Range;

use super::Word;
use crate::matrix::{Grid, Matrix, MatrixMut};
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

/// Where a tile's sums start from.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// The values that are in their place.
    Continue,
    /// Dense rows of `f32`.
    From(Matrix<'a>),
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

    /// `sums = start + rows × panel`. The sums are dense rows of `f32`, as wide as the panel.
    #[inline(always)]
    pub fn multiply(
        self,
        rows: Matrix,
        panel: &[f32],
        start: Start,
        sums: MatrixMut,
        ahead: &mut [Ahead; 2],
    ) {
        let Grid { rows: count, cols: width, row_stride: pitch, .. } = sums.grid();
        let vectors = width >> self.isa.lanes().trailing_zeros();
        let holds_sums = |grid: Grid| {
            (grid.float, grid.rows, grid.cols, grid.col_stride) == (Float::F32, count, width, 4)
        };
        assert!((1..=self.height()).contains(&count) && holds_sums(sums.grid()));
        assert!(vectors > 0 && width == vectors * self.isa.lanes() && width <= self.width());
        assert!(rows.grid.float == Float::F32 && rows.grid.rows == count);
        let second_word = if self.word == Word::F64 { 4 } else { 0 };
        assert!(Matrix { bytes: &rows.bytes[second_word..], ..rows }.is_in_bounds());
        assert!(rows.grid.cols * width <= panel.len());
        let start = match start {
            Start::Zero => None,
            Start::Continue => Some((sums.address().cast_const(), pitch)),
            Start::From(values) => {
                assert!(holds_sums(values.grid) && values.is_in_bounds());
                Some((values.bytes.as_ptr(), values.grid.row_stride))
            }
        };
        let tile = &mut Tile {
            rows,
            panel: panel.as_ptr(),
            vectors,
            start,
            sums: (sums.address(), pitch),
            ahead,
        };
        let Isa { level, bf16, vnni, .. } = self.isa;
        // SAFETY: the tile's bounds were checked. The tokens and `Present` prove the features.
        unsafe {
            match (level, self.word) {
                (Level::Portable, Word::F32) => portable_fma(Portable, tile),
                (Level::Portable, Word::F64) => portable_double(Portable, tile),
                (Level::Avx2(simd), Word::F64) => avx2_double(simd, tile),
                (Level::Avx512(simd), Word::F64) => avx512_double(simd, tile),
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
    /// The first row, and the bytes from row to row.
    start: Option<(*const u8, usize)>,
    sums: (*mut u8, usize),
    ahead: &'a mut [Ahead; 2],
}

/// Compiles the tiles around an instruction that adds the products of `row` and `panel` to `sum`.
/// Every lane of `row` has the word at a pointer, unless `reading` fills it from an `f64` there.
macro_rules! tiles {
    ($($name:ident($simd:ident: $S:ty $(, $features:literal)?) = |$row:ident, $panel:ident, $sum:ident| $dot:expr $(, reading |$word:ident| $read:expr)?;)*) => {$(
        $(#[target_feature(enable = $features)])?
        #[inline(never)]
        unsafe fn $name($simd: $S, tile: &mut Tile) {
            // SAFETY: the caller has checked the tile. Vectors of one width hold any bits.
            unsafe {
                tile.of_any_size($simd, #[inline(always)] |word, $panel, $sum| {
                    let $row = tiles!(@read $simd, word $(, $word, $read)?);
                    $dot
                })
            }
        }
    )*};
    (@read $simd:ident, $pointer:ident) => { $simd.splat($pointer.cast::<f32>().read_unaligned()) };
    (@read $simd:ident, $pointer:ident, $word:ident, $read:expr) => {{
        let $word = $pointer.cast::<f64>().read_unaligned();
        $read
    }};
}

tiles! {
    portable_fma(simd: Portable) = |row, panel, sum| simd.mul_add(row, panel, sum);
    avx2_fma(simd: Avx2, "avx2,fma") = |row, panel, sum| simd.mul_add(row, panel, sum);
    avx512_fma(simd: Avx512, "avx512f") = |row, panel, sum| simd.mul_add(row, panel, sum);
    portable_double(simd: Portable) = |row, panel, sum| {
        let [panel, sum]: [[f64; 2]; 2] = bytemuck::cast([panel, sum]);
        bytemuck::cast([0, 1].map(|lane| row * panel[lane] + sum[lane]))
    }, reading |double| double;
    avx2_double(simd: Avx2, "avx2,fma") = |row, panel, sum| {
        _mm256_castpd_ps(_mm256_fmadd_pd(row, _mm256_castps_pd(panel), _mm256_castps_pd(sum)))
    }, reading |double| _mm256_set1_pd(double);
    avx512_double(simd: Avx512, "avx512f") = |row, panel, sum| {
        _mm512_castpd_ps(_mm512_fmadd_pd(row, _mm512_castps_pd(panel), _mm512_castps_pd(sum)))
    }, reading |double| _mm512_set1_pd(double);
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
                lanes[0].fill(row.cast::<f32>().read_unaligned());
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
        dot: impl Fn(*const u8, S::Vector, S::Vector) -> S::Vector,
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
    /// As above. The panel must have `VECTORS` vectors.
    #[inline(always)]
    unsafe fn of_size<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        dot: impl Fn(*const u8, S::Vector, S::Vector) -> S::Vector,
    ) {
        let Matrix { bytes, grid } = self.rows;
        // Past the last row, the tile repeats it.
        let mut rows = [bytes.as_ptr(); ROWS];
        for (at, row) in rows.iter_mut().enumerate() {
            *row = row.wrapping_add(at.min(grid.rows - 1) * grid.row_stride);
        }
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let (mut panel, mut offset, mut steps_left) = (self.panel, 0, grid.cols);
        // SAFETY: it takes one step for each word of a row, and all else is the caller's promise.
        unsafe {
            macro_rules! step {
                ($offset:expr) => {
                    let mut vectors = [simd.splat(0.0); VECTORS];
                    for (at, vector) in vectors.iter_mut().enumerate() {
                        *vector = simd.load_unchecked(Float::F32, panel.add(at * S::LANES).cast());
                    }
                    for line in
                        (0..if VECTORS > 1 { VECTORS * S::LANES } else { 0 }).step_by(MAX_LANES)
                    {
                        prefetch(panel.wrapping_add(PANEL_LEAD * VECTORS * S::LANES + line).cast());
                    }
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = dot(row.add($offset), vector, *sum);
                        }
                    }
                    panel = panel.add(VECTORS * S::LANES);
                };
                () => {
                    step!(offset);
                    offset = opaque(offset + grid.col_stride);
                };
            }
            if let Some((start, pitch)) = self.start {
                for (row, sums) in sums.iter_mut().enumerate() {
                    let source = start.add(row.min(grid.rows - 1) * pitch);
                    for (at, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.load_unchecked(Float::F32, source.add(4 * at * S::LANES));
                    }
                }
            }
            if VECTORS == 1 && S::LANES == MAX_LANES && grid.col_stride == 4 {
                // A multiply-add can load its own word for free, but only at a constant offset.
                let mut ahead = self.ahead[0];
                while steps_left >= 8 {
                    if ahead.lines_left > 0 {
                        (0..4).for_each(|_| ahead.fetch_line());
                        ahead.lines_left = ahead.lines_left.saturating_sub(4);
                    }
                    for word in 0..8 {
                        step!(4 * word);
                    }
                    rows = rows.map(|row| row.with_addr(opaque(row.addr() + 32)));
                    steps_left -= 8;
                }
                self.ahead[0] = ahead;
            }
            for stream in self.ahead.iter_mut().take(opaque(2)) {
                let (mut ahead, lines) = (*stream, stream.lines_left.min(steps_left / 2));
                for _ in 0..lines {
                    ahead.fetch_line();
                    step!();
                    step!();
                }
                (stream.next, stream.lines_left) = (ahead.next, ahead.lines_left - lines);
                steps_left -= 2 * lines;
            }
            for _ in 0..steps_left / 2 {
                step!();
                step!();
            }
            for _ in 0..steps_left % 2 {
                step!();
            }
            let (mut target, pitch) = self.sums;
            for (row, sums) in sums.into_iter().enumerate() {
                if row < grid.rows {
                    for (at, sum) in sums.into_iter().enumerate() {
                        target.cast::<S::Vector>().add(at).write_unaligned(sum);
                    }
                }
                target = target.wrapping_add(pitch);
            }
        }
    }
}

/// Hides a value's history, and keeps loads in their place. Otherwise LLVM keeps a pointer for each
/// row and step, loads the next step early, and runs out of registers.
#[inline(always)]
fn opaque(mut value: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nostack, preserves_flags)) };
    value
}
