//! Strided matrices over bytes: one to read, and one to write that threads can split.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use crate::float::specialize;
use crate::simd::{Simd, dispatch, prefetch};
use crate::{Float, Isa};

/// A matrix's type, size and strides. The strides are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub float: Float,
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl Grid {
    #[inline(always)]
    fn pitched([rows, cols]: [usize; 2], pitch: usize) -> Self {
        Self { float: Float::F32, rows, cols, row_stride: 4 * pitch, col_stride: 4 }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let Self { float, rows, cols, row_stride, col_stride } = self;
        Self { float, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    #[inline(always)]
    pub fn has_dense_rows(self) -> bool {
        self.col_stride == self.float.size() || self.cols <= 1
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    /// From the first element on.
    pub bytes: &'a [u8],
    pub grid: Grid,
}

impl<'a> Matrix<'a> {
    /// Rows that start `pitch` elements apart.
    #[inline(always)]
    pub fn pitched(values: &'a [f32], shape: [usize; 2], pitch: usize) -> Self {
        Self { bytes: bytemuck::cast_slice(values), grid: Grid::pitched(shape, pitch) }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { grid: self.grid.transposed(), ..self }
    }

    #[inline(always)]
    pub fn rows(self, range: Range<usize>) -> Self {
        let bytes = self.bytes.get(range.start * self.grid.row_stride..).unwrap_or_default();
        Self { bytes, grid: Grid { rows: range.len(), ..self.grid } }
    }

    #[inline(always)]
    pub fn cols(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }

    /// Whether all of its elements lie in its bytes.
    #[inline(always)]
    pub fn is_in_bounds(self) -> bool {
        let Grid { float, rows, cols, row_stride, col_stride } = self.grid;
        rows == 0
            || cols == 0
            || (rows - 1) * row_stride + (cols - 1) * col_stride + float.size() <= self.bytes.len()
    }

    /// The bytes of a row, if the rows are dense.
    #[inline(always)]
    pub fn dense_row(self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.grid.row_stride..][..self.grid.cols * self.grid.float.size()]
    }

    /// Converts a row into the start of `target`.
    #[inline(always)]
    pub fn widen_row<S: Simd>(self, simd: S, row: usize, target: &mut [f32]) {
        let Grid { cols, col_stride, .. } = self.grid;
        let source = self.rows(row..row + 1).bytes;
        let target = &mut target[..cols];
        specialize!(float = self.grid.float => if cols < S::LANES {
            for (col, to) in target.iter_mut().enumerate() {
                *to = float.read(&source[col * col_stride..]);
            }
        } else {
            // The last vector overlaps the one before, to end with the row.
            let (size, last) = (float.size(), cols - S::LANES);
            if col_stride == size {
                let vectors = source.chunks_exact(S::LANES * size);
                for (to, from) in target[..cols - 1].chunks_exact_mut(S::LANES).zip(vectors) {
                    simd.store(simd.widen(float, from), to);
                }
                simd.store(simd.widen(float, &source[last * size..]), &mut target[last..]);
            } else if col_stride == 0 {
                target.fill(float.read(source));
            } else {
                for (col, to) in target.iter_mut().enumerate() {
                    *to = float.read(&source[col * col_stride..]);
                }
            }
        });
    }

    /// Converts all rows into the start of `target`, one after the other. It may spoil the rest.
    #[inline(always)]
    pub fn widen_rows<S: Simd>(self, simd: S, target: &mut [f32]) {
        let Grid { rows, cols, row_stride, .. } = self.grid;
        let has_room = |row: usize| {
            row * row_stride + S::LANES * self.grid.float.size() <= self.bytes.len()
                && row * cols + S::LANES <= target.len()
        };
        if cols < S::LANES && self.grid.has_dense_rows() && rows > 0 && has_room(rows - 1) {
            return specialize!(float = self.grid.float => for row in 0..rows {
                simd.store(simd.widen(float, &self.bytes[row * row_stride..]), &mut target[row * cols..]);
            });
        }
        if cols < S::LANES || !self.grid.has_dense_rows() {
            return (0..rows).for_each(
                #[inline(always)]
                |row| self.widen_row(simd, row, &mut target[row * cols..]),
            );
        }
        assert!(self.is_in_bounds() && rows * cols <= target.len());
        let (mut from, mut to, last) = (self.bytes.as_ptr(), target.as_mut_ptr(), cols - S::LANES);
        specialize!(float = self.grid.float => for _ in 0..rows {
            let mut col = 0;
            loop {
                // The processor does not see short rows coming.
                prefetch(from.wrapping_add(8 * row_stride + col * float.size()));
                // SAFETY: both have this row, and `LANES` elements of it from `col` on.
                unsafe {
                    let vector = simd.load_unchecked(float, from.add(col * float.size()));
                    to.add(col).cast::<S::Vector>().write_unaligned(vector);
                }
                if col == last {
                    break;
                }
                col = last.min(col + S::LANES);
            }
            (from, to) = (from.wrapping_add(row_stride), to.wrapping_add(cols));
        });
    }

    /// [`Matrix::widen_rows`]
    pub fn widen(self, isa: Isa, target: &mut [f32]) {
        widen(isa, self, target);
    }
}

dispatch! {
    fn widen<S>(simd, matrix: Matrix, target: &mut [f32]) {
        matrix.widen_rows(simd, target);
    }
}

/// A pointer that was made from a `&mut [u8]`.
pub(crate) struct Unique(pub *mut u8);

// SAFETY: it stands for that borrow, which may move between threads.
unsafe impl Send for Unique {}

impl Unique {
    #[inline(always)]
    pub fn add(&self, bytes: usize) -> *mut u8 {
        self.0.wrapping_add(bytes)
    }
}

/// The only access to a matrix's elements. Others may own the bytes between them, which is why
/// this is a pointer and no slice.
pub(crate) struct MatrixMut<'a> {
    start: Unique,
    grid: Grid,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> MatrixMut<'a> {
    /// # Safety
    /// The elements of `grid` from `start` must be distinct, writable, and unused by anyone else
    /// for `'a`.
    pub unsafe fn from_raw(start: *mut u8, grid: Grid) -> Self {
        Self { start: Unique(start), grid, borrow: PhantomData }
    }

    /// Rows that start `pitch` elements apart.
    #[inline(always)]
    pub fn pitched(values: &'a mut [f32], shape @ [rows, cols]: [usize; 2], pitch: usize) -> Self {
        assert!(cols <= pitch && rows.checked_mul(pitch).is_some_and(|len| len <= values.len()));
        // SAFETY: the grid covers at most the borrowed slice, once; any bytes are a valid `f32`.
        unsafe { Self::from_raw(values.as_mut_ptr().cast(), Grid::pitched(shape, pitch)) }
    }

    /// `rows` dense rows of elements with four bytes, if that is all of `bytes`.
    pub fn of_words(bytes: &'a mut [u8], shape @ [rows, cols]: [usize; 2]) -> Option<Self> {
        let fits = rows.checked_mul(cols)?.checked_mul(4)? == bytes.len();
        // SAFETY: the grid covers the borrowed slice, once.
        fits.then(|| unsafe { Self::from_raw(bytes.as_mut_ptr(), Grid::pitched(shape, cols)) })
    }

    /// Of the first element.
    #[inline(always)]
    pub fn address(&self) -> *mut u8 {
        self.start.0
    }

    #[inline(always)]
    pub fn rows(&mut self, range: Range<usize>) -> MatrixMut<'_> {
        assert!(range.start <= range.end && range.end <= self.grid.rows);
        let start = self.start.add(range.start * self.grid.row_stride);
        // SAFETY: the rows are ours, and we are borrowed for as long as the result lives.
        unsafe { MatrixMut::from_raw(start, Grid { rows: range.len(), ..self.grid }) }
    }

    #[inline(always)]
    pub fn grid(&self) -> Grid {
        self.grid
    }

    #[inline(always)]
    pub fn cols(&mut self, range: Range<usize>) -> MatrixMut<'_> {
        assert!(range.start <= range.end && range.end <= self.grid.cols);
        let start = self.start.add(range.start * self.grid.col_stride);
        // SAFETY: as above.
        unsafe { MatrixMut::from_raw(start, Grid { cols: range.len(), ..self.grid }) }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { grid: self.grid.transposed(), ..self }
    }

    /// Blocks of at most `size` rows, each with the rows that it covers.
    pub fn row_blocks(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        self.row_blocks_by(move |_| size)
    }

    /// `size` is told how many rows are left, and gives at least 1.
    fn row_blocks_by(
        self,
        size: impl Fn(usize) -> usize + Send,
    ) -> RowBlocks<'a, impl Fn(usize) -> usize + Send> {
        RowBlocks { whole: self, done: 0, size }
    }

    /// Blocks of at most `size` columns, each with the columns that it covers.
    pub fn col_blocks(self, size: usize) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        self.col_tasks(1, size, size)
    }

    /// Blocks of a multiple of `least` rows, up to `most`. They shrink towards the end, so that
    /// all `threads` finish together.
    pub fn row_tasks(
        self,
        threads: usize,
        least: usize,
        most: usize,
    ) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        self.row_blocks_by(move |left| {
            (left / (2 * threads - 1)).next_multiple_of(least).clamp(least, most)
        })
    }

    /// The same for columns.
    pub fn col_tasks(
        self,
        threads: usize,
        least: usize,
        most: usize,
    ) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        let tasks = self.transposed().row_tasks(threads, least, most);
        tasks.map(|(range, block)| (range, block.transposed()))
    }

    /// Rounds `value` into an element.
    #[inline(always)]
    pub fn write(&mut self, row: usize, col: usize, value: f32) {
        let Grid { float, rows, cols, row_stride, col_stride } = self.grid;
        assert!(row < rows && col < cols);
        let element = self.start.add(row * row_stride + col * col_stride);
        // SAFETY: the row and the column are in range, so the element is ours.
        float.write(value, unsafe { slice::from_raw_parts_mut(element, float.size()) });
    }

    /// Rounds `values` into a row.
    #[inline(always)]
    pub fn write_row<S: Simd>(&mut self, simd: S, row: usize, values: &[f32]) {
        assert!(row < self.grid.rows && values.len() == self.grid.cols);
        if values.len() < S::LANES || !self.grid.has_dense_rows() {
            return values.iter().enumerate().for_each(|(col, &value)| self.write(row, col, value));
        }
        let (start, last) = (self.start.add(row * self.grid.row_stride), values.len() - S::LANES);
        specialize!(float = self.grid.float => {
            // SAFETY: the row is in range and dense, so all of these bytes are our elements.
            let row = unsafe { slice::from_raw_parts_mut(start, values.len() * float.size()) };
            let vectors = values[..values.len() - 1].chunks_exact(S::LANES);
            for (to, from) in row.chunks_exact_mut(S::LANES * float.size()).zip(vectors) {
                simd.narrow(float, simd.load(from), to);
            }
            simd.narrow(float, simd.load(&values[last..]), &mut row[last * float.size()..]);
        });
    }
}

struct RowBlocks<'a, Size> {
    whole: MatrixMut<'a>,
    done: usize,
    size: Size,
}

impl<'a, Size: Fn(usize) -> usize> Iterator for RowBlocks<'a, Size> {
    type Item = (Range<usize>, MatrixMut<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (MatrixMut { start, grid, .. }, first) = (&self.whole, self.done);
        let left = Some(grid.rows - first).filter(|&left| left > 0)?;
        let rows = left.min((self.size)(left));
        self.done += rows;
        // SAFETY: nothing else can reach the whole, and no two blocks share a row.
        let block = unsafe {
            MatrixMut::from_raw(start.add(first * grid.row_stride), Grid { rows, ..*grid })
        };
        Some((first..self.done, block))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.whole.grid.rows - self.done;
        (0, Some(left.saturating_sub((self.size)(left)) + 1))
    }
}

/// `0..len` in pieces of at most `size`.
#[inline(always)]
pub(crate) fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Send {
    // `step_by` would divide, which is slow beside a small tile.
    let mut start = 0;
    std::iter::from_fn(move || {
        let block = start..len.min(start + size);
        start = block.end;
        (!block.is_empty()).then_some(block)
    })
}
