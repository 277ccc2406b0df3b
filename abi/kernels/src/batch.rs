//! Operands as callers give them: a two-dimensional batch of matrices, checked once.

use crate::matrix::{Grid, Matrix, MatrixMut, Unique};
use crate::{Error, Float};

/// Where the elements of a `[batch, head, row, column]` operand lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The type of the elements.
    pub float: Float,
    /// The size of each dimension.
    pub shape: [usize; 4],
    /// The step of each dimension, in elements. An input may repeat itself with 0.
    pub strides: [usize; 4],
}

impl Layout {
    fn is_empty(self) -> bool {
        self.shape.contains(&0)
    }

    /// Bytes from the first element to the end of the last, unless that overflows.
    pub fn extent(self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let mut dimensions = self.shape.into_iter().zip(self.strides);
        let elements = dimensions.try_fold(1usize, |reach, (size, stride)| {
            reach.checked_add((size - 1).checked_mul(stride)?)
        })?;
        elements.checked_mul(self.float.size())
    }

    /// The same layout with no stride that is never taken, so that offsets cannot overflow.
    fn checked(mut self, bytes: usize) -> Result<Self, Error> {
        if self.extent().is_none_or(|extent| extent > bytes) {
            return Err(Error::OutOfBounds { layout: self, bytes });
        }
        for dimension in 0..4 {
            if self.is_empty() || self.shape[dimension] == 1 {
                self.strides[dimension] = 0;
            }
        }
        Ok(self)
    }

    fn may_overlap(self) -> bool {
        let mut order = [0, 1, 2, 3];
        order.sort_by_key(|&dimension| self.strides[dimension]);
        let mut reach = 1;
        !self.is_empty()
            && order.into_iter().filter(|&dimension| self.shape[dimension] > 1).any(|dimension| {
                let overlaps = self.strides[dimension] < reach;
                reach += (self.shape[dimension] - 1) * self.strides[dimension];
                overlaps
            })
    }

    fn matrix(self, [batch, head]: [usize; 2]) -> (usize, Grid) {
        let [batch_stride, head_stride, row_stride, col_stride] =
            self.strides.map(|stride| stride * self.float.size());
        let [_, _, rows, cols] = self.shape;
        let grid = Grid { float: self.float, rows, cols, row_stride, col_stride };
        (batch * batch_stride + head * head_stride, grid)
    }
}

/// An input.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl<'a> Batch<'a> {
    /// The elements that `layout` finds from the start of `bytes`.
    pub fn new(bytes: &'a [u8], layout: Layout) -> Result<Self, Error> {
        Ok(Self { bytes, layout: layout.checked(bytes.len())? })
    }

    /// The size of each dimension.
    pub fn shape(self) -> [usize; 4] {
        self.layout.shape
    }

    pub(crate) fn float(self) -> Float {
        self.layout.float
    }

    /// The shape, with 1 for each dimension along which it only repeats itself.
    pub(crate) fn distinct(self) -> [usize; 4] {
        let Layout { shape, strides, .. } = self.layout;
        std::array::from_fn(|at| if strides[at] == 0 { 1 } else { shape[at] })
    }

    /// Repeats the dimensions of size 1 to fill `shape`.
    pub(crate) fn broadcast(mut self, shape: [usize; 4]) -> Result<Self, Error> {
        if self.shape().into_iter().zip(shape).any(|(own, wanted)| own != wanted && own != 1) {
            return Err(Error::Shapes(vec![self.shape(), shape]));
        }
        self.layout.shape = shape;
        Ok(self)
    }

    pub(crate) fn matrix(self, index: [usize; 2]) -> Matrix<'a> {
        let (offset, grid) = self.layout.matrix(index);
        Matrix { bytes: &self.bytes[offset..], grid }
    }
}

/// An output.
pub struct BatchMut<'a> {
    bytes: &'a mut [u8],
    layout: Layout,
}

impl<'a> BatchMut<'a> {
    /// The elements that `layout` finds from the start of `bytes`. They must not overlap.
    pub fn new(bytes: &'a mut [u8], layout: Layout) -> Result<Self, Error> {
        let layout = layout.checked(bytes.len())?;
        if layout.may_overlap() {
            return Err(Error::OverlappingOutput(layout));
        }
        Ok(Self { bytes, layout })
    }

    pub(crate) fn shape(&self) -> [usize; 4] {
        self.layout.shape
    }

    /// Each matrix, with its batch and head.
    pub(crate) fn matrices(self) -> impl Iterator<Item = ([usize; 2], MatrixMut<'a>)> + Send {
        let Self { bytes, layout } = self;
        let [batches, heads, ..] = layout.shape;
        let count = if layout.is_empty() { 0 } else { batches * heads };
        let start = Unique(bytes.as_mut_ptr());
        (0..count).map(move |flat| {
            let index = [flat / heads, flat % heads];
            let (offset, grid) = layout.matrix(index);
            // SAFETY: `new` checked that all elements are distinct and inside the slice, which is
            // borrowed for `'a`, and each matrix is handed out once.
            (index, unsafe { MatrixMut::from_raw(start.add(offset), grid) })
        })
    }
}
