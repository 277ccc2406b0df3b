//! Strided matrices over bytes: one to read, and one to write that threads can split.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use crate::Float;
use crate::float::specialize;
use crate::simd::Simd;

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
    fn dense_f32(len: usize, cols: usize) -> Self {
        let rows = len.checked_div(cols).unwrap_or(0);
        Self { float: Float::F32, rows, cols, row_stride: 4 * cols, col_stride: 4 }
    }

    #[inline(always)]
    fn transposed(self) -> Self {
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
    pub fn from_f32(values: &'a [f32], cols: usize) -> Self {
        // SAFETY: the bytes of an `f32` are initialized, and the borrow carries over.
        let bytes = unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
        Self { bytes, grid: Grid::dense_f32(values.len(), cols) }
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
        let vectorized = if self.grid.has_dense_rows() { cols - cols % S::LANES } else { 0 };
        let (body, tail) = target[..cols].split_at_mut(vectorized);
        specialize!(float = self.grid.float => {
            let vectors = source.chunks_exact(S::LANES * float.size());
            for (to, from) in body.chunks_exact_mut(S::LANES).zip(vectors) {
                simd.store(simd.widen(float, from), to);
            }
            for (to, col) in tail.iter_mut().zip(vectorized..) {
                *to = float.read(&source[col * col_stride..]);
            }
        });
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

    pub fn from_f32(values: &'a mut [f32], cols: usize) -> Self {
        // SAFETY: the grid covers at most the borrowed slice, once; any bytes are a valid `f32`.
        unsafe { Self::from_raw(values.as_mut_ptr().cast(), Grid::dense_f32(values.len(), cols)) }
    }

    #[inline(always)]
    pub fn grid(&self) -> Grid {
        self.grid
    }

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

    /// Blocks of a multiple of `least` columns, up to `most`. They shrink towards the end, so that
    /// all `threads` finish together.
    pub fn col_tasks(
        self,
        threads: usize,
        least: usize,
        most: usize,
    ) -> impl Iterator<Item = (Range<usize>, Self)> + Send {
        let size = move |left: usize| {
            (left / (2 * threads - 1)).next_multiple_of(least).clamp(least, most)
        };
        self.transposed().row_blocks_by(size).map(|(range, block)| (range, block.transposed()))
    }

    /// Rounds `values` into a row.
    #[inline(always)]
    pub fn write_row(&mut self, row: usize, values: &[f32]) {
        assert!(row < self.grid.rows && values.len() == self.grid.cols);
        let start = self.start.add(row * self.grid.row_stride);
        specialize!(float = self.grid.float => if self.grid.has_dense_rows() {
            // SAFETY: the row is in range and dense, so all of these bytes are our elements.
            let row = unsafe { slice::from_raw_parts_mut(start, values.len() * float.size()) };
            for (to, &value) in row.chunks_exact_mut(float.size()).zip(values) {
                float.write(value, to);
            }
        } else {
            for (col, &value) in values.iter().enumerate() {
                let element = start.wrapping_add(col * self.grid.col_stride);
                // SAFETY: the row and the column are in range, so the element is ours.
                float.write(value, unsafe { slice::from_raw_parts_mut(element, float.size()) });
            }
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
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}
