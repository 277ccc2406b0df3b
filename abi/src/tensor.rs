//! The native backend's tensor. An `AtenTensorHandle` points to one.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use smallvec::{SmallVec, smallvec};

use crate::cuda::Pool;
use crate::storage::Storage;
use crate::{DType, Error};

/// Sizes or strides. The artifact reads them in place as `int64_t`, so none exceeds `i64::MAX`.
pub(crate) type Dims = SmallVec<[usize; 4]>;

/// A strided view of shared storage. A clone is another view of the same bytes.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    dtype: DType,
    sizes: Dims,
    strides: Dims,
    /// In elements, like the strides.
    offset: usize,
}

impl Tensor {
    /// A row-major tensor with a copy of `bytes`.
    pub fn from_bytes(dtype: DType, sizes: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        let strides = row_major(sizes)?;
        let needed = extent(dtype, sizes, &strides, 0)?;
        if needed != bytes.len() {
            let found = bytes.len();
            let problem = format!("{dtype} of shape {sizes:?} takes {needed} bytes, not {found}");
            return Err(Error::Invalid(problem));
        }
        let tensor = Self::allocate(dtype, sizes.into(), strides)?;
        // SAFETY: the storage is new, and as long as `bytes`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), tensor.data(), needed) };
        Ok(tensor)
    }

    pub(crate) fn allocate(dtype: DType, sizes: Dims, strides: Dims) -> Result<Self, Error> {
        Self::allocate_in(None, dtype, sizes, strides)
    }

    /// On the device of `pool`, or else on the host.
    pub(crate) fn allocate_in(
        pool: Option<&Arc<Pool>>,
        dtype: DType,
        sizes: Dims,
        strides: Dims,
    ) -> Result<Self, Error> {
        let storage = Storage::allocate(pool, extent(dtype, &sizes, &strides, 0)?)?;
        Ok(Self::over(storage, dtype, sizes, strides, 0))
    }

    /// A view is checked against its storage when we read it, as the artifact's are not at all.
    pub(crate) fn over(
        storage: Storage,
        dtype: DType,
        sizes: Dims,
        strides: Dims,
        offset: usize,
    ) -> Self {
        Self { storage: Arc::new(storage), dtype, sizes, strides, offset }
    }

    /// Another view, starting `skip` elements after this one.
    pub(crate) fn reinterpret(
        &self,
        sizes: Dims,
        strides: Dims,
        skip: isize,
    ) -> Result<Self, Error> {
        let offset = self.offset.checked_add_signed(skip);
        let offset =
            offset.ok_or_else(|| Error::Invalid("a view starts before its storage".into()))?;
        Ok(Self { storage: Arc::clone(&self.storage), dtype: self.dtype, sizes, strides, offset })
    }

    /// The view at `index` of `dimension`, which it no longer has.
    pub fn select(&self, dimension: usize, index: usize) -> Result<Self, Error> {
        if self.sizes.get(dimension).is_none_or(|&size| index >= size) {
            let sizes = self.sizes();
            let problem =
                format!("the shape {sizes:?} has no index {index} in dimension {dimension}");
            return Err(Error::Invalid(problem));
        }
        let mut view = self.clone();
        view.sizes.remove(dimension);
        view.offset =
            view.strides.remove(dimension).saturating_mul(index).saturating_add(self.offset);
        Ok(view)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    pub(crate) fn strides(&self) -> &[usize] {
        &self.strides
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.storage.pool().is_some()
    }

    pub(crate) fn numel(&self) -> usize {
        self.sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The first element.
    pub(crate) fn data(&self) -> *mut u8 {
        self.storage.start().wrapping_add(self.offset.wrapping_mul(self.dtype.size()))
    }

    /// From the first element to the end of the last, checked to lie in the storage.
    pub(crate) fn span(&self) -> Result<Range<*mut u8>, Error> {
        let end = extent(self.dtype, &self.sizes, &self.strides, self.offset)?;
        if end > self.storage.len() {
            let held = self.storage.len();
            return Err(Error::Invalid(format!("a view reaches byte {end} of {held}")));
        }
        let nowhere = ptr::dangling_mut();
        Ok(if end == 0 {
            nowhere..nowhere
        } else {
            self.data()..self.storage.start().wrapping_add(end)
        })
    }

    /// [`Tensor::span`], checked to lie in host memory.
    pub(crate) fn host_span(&self) -> Result<Range<*mut u8>, Error> {
        if self.is_on_gpu() {
            return Err(Error::Invalid("a CPU operator was given a tensor on the GPU".into()));
        }
        self.span()
    }

    /// Whether writing one could change the other.
    pub(crate) fn overlaps(&self, other: &Self) -> Result<bool, Error> {
        let (own, other) = (self.span()?, other.span()?);
        Ok(own.start < other.end && other.start < own.end)
    }

    /// The bytes of [`Tensor::host_span`]. Nothing may write them while they are held.
    pub(crate) fn bytes(&self) -> Result<&[u8], Error> {
        let span = self.host_span()?;
        // SAFETY: the span lies in our storage. Whoever writes storage, in an `unsafe` block of
        // its own, must see to it that no such slice is alive.
        Ok(unsafe { slice::from_raw_parts(span.start, span.end.addr() - span.start.addr()) })
    }

    /// A copy of the elements in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        if self.is_on_gpu() {
            return self.to_host()?.to_bytes();
        }
        let source = self.bytes()?;
        let len = self.numel().saturating_mul(self.dtype.size());
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| Error::out_of_memory(len))?;
        if len > 0 {
            append_elements(&mut bytes, source, self.dtype.size(), &self.sizes, &self.strides);
        }
        Ok(bytes)
    }

    /// The elements in row-major order, if they are `float32`, `bfloat16` or `float16`.
    pub fn to_f32(&self) -> Result<Vec<f32>, Error> {
        let not_float = || Error::Invalid(format!("{} does not widen to float32", self.dtype));
        let float = self.dtype.float().ok_or_else(not_float)?;
        Ok(self.to_bytes()?.chunks_exact(float.size()).map(|bytes| float.read(bytes)).collect())
    }

    /// A copy in storage of its own, with the same strides.
    pub(crate) fn copy_with_strides(&self) -> Result<Self, Error> {
        if self.is_on_gpu() {
            return self.copy_on_device(self.strides.clone());
        }
        let source = self.bytes()?;
        let copy = Self::allocate(self.dtype, self.sizes.clone(), self.strides.clone())?;
        // SAFETY: the storage is new, and the same sizes and strides give it the same length.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), copy.data(), source.len()) };
        Ok(copy)
    }

    /// A copy with no gaps and the same order of dimensions in memory, like `torch.clone`.
    pub(crate) fn copy_dense(&self) -> Result<Self, Error> {
        if self.is_on_gpu() {
            return self.copy_on_device(self.dense_strides()?);
        }
        let order = self.memory_order();
        let pick = |dims: &Dims| order.iter().map(|&dimension| dims[dimension]).collect::<Dims>();
        let ordered = self.reinterpret(pick(&self.sizes), pick(&self.strides), 0)?;
        let packed = Self::from_bytes(self.dtype, ordered.sizes(), &ordered.to_bytes()?)?;
        packed.reinterpret(self.sizes.clone(), self.dense_strides()?, 0)
    }

    /// The strides that `torch.empty_like` would choose.
    pub(crate) fn dense_strides(&self) -> Result<Dims, Error> {
        strides_in_order(&self.sizes, self.memory_order().into_iter())
    }

    /// The dimensions, outermost first. One that repeats by a stride of 0 keeps its place.
    fn memory_order(&self) -> Dims {
        let moves = |dimension: &usize| self.strides[*dimension] != 0;
        let mut sorted: Dims = (0..self.sizes.len()).filter(moves).collect();
        sorted.sort_by_key(|&dimension| {
            std::cmp::Reverse((self.strides[dimension], self.sizes[dimension]))
        });
        let mut order: Dims = (0..self.sizes.len()).collect();
        for (slot, dimension) in order.iter_mut().filter(|slot| moves(slot)).zip(sorted) {
            *slot = dimension;
        }
        order
    }
}

fn too_large(sizes: &[usize]) -> Error {
    Error::Invalid(format!("a tensor of shape {sizes:?} is too large"))
}

/// Bytes from the start of the storage to the end of the last element, or 0 if there is none.
pub(crate) fn extent(
    dtype: DType,
    sizes: &[usize],
    strides: &[usize],
    offset: usize,
) -> Result<usize, Error> {
    if sizes.contains(&0) {
        return Ok(0);
    }
    let last = sizes.iter().zip(strides).try_fold(offset, |last, (size, &stride)| {
        last.checked_add((size - 1).checked_mul(stride)?)
    });
    last.and_then(|last| last.checked_add(1)?.checked_mul(dtype.size()))
        .ok_or_else(|| too_large(sizes))
}

pub(crate) fn row_major(sizes: &[usize]) -> Result<Dims, Error> {
    strides_in_order(sizes, 0..sizes.len())
}

/// Strides with no gaps, for dimensions that lie in `order`, outermost first.
pub(crate) fn strides_in_order(
    sizes: &[usize],
    order: impl DoubleEndedIterator<Item = usize>,
) -> Result<Dims, Error> {
    let mut strides = smallvec![0; sizes.len()];
    let mut stride = 1usize;
    for dimension in order.rev() {
        strides[dimension] = stride;
        stride = stride.saturating_mul(sizes[dimension].max(1));
    }
    if i64::try_from(stride).is_ok() { Ok(strides) } else { Err(too_large(sizes)) }
}

fn append_elements(
    bytes: &mut Vec<u8>,
    source: &[u8],
    size: usize,
    sizes: &[usize],
    strides: &[usize],
) {
    match (sizes, strides) {
        ([count], [1]) => bytes.extend_from_slice(&source[..count * size]),
        ([count, sizes @ ..], [stride, strides @ ..]) => {
            for index in 0..*count {
                append_elements(bytes, &source[index * stride * size..], size, sizes, strides);
            }
        }
        _ => bytes.extend_from_slice(&source[..size]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(sizes: &[usize], strides: &[usize], skip: isize) -> Tensor {
        let counting = Tensor::from_bytes(DType::U8, &[24], &Vec::from_iter(0..24)).unwrap();
        counting.reinterpret(sizes.into(), strides.into(), skip).unwrap()
    }

    #[test]
    fn a_dense_copy_has_the_strides_that_torch_clone_gives() {
        for (sizes, strides, cloned) in [
            (&[2, 3][..], &[1, 8][..], &[1, 2][..]),
            (&[2, 2, 3], &[3, 12, 1], &[3, 6, 1]),
            (&[2, 3], &[0, 2], &[3, 1]),
            (&[2, 3, 2], &[1, 0, 4], &[1, 2, 6]),
        ] {
            let original = view(sizes, strides, 1);
            let copy = original.copy_dense().unwrap();
            assert_eq!(copy.strides(), cloned);
            assert_eq!(copy.to_bytes().unwrap(), original.to_bytes().unwrap());
        }
    }

    #[test]
    fn a_strided_copy_keeps_its_gaps() {
        let copy = view(&[2, 2], &[1, 8], 3).copy_with_strides().unwrap();
        assert_eq!((copy.strides(), copy.offset()), (&[1, 8][..], 0));
        assert_eq!(copy.to_bytes().unwrap(), [3, 11, 4, 12]);
    }

    #[test]
    fn a_view_past_its_storage_cannot_be_read() {
        assert!(view(&[4], &[8], 0).to_bytes().is_err());
        assert!(view(&[3], &[usize::MAX / 2 + 1], 0).to_bytes().is_err());
        assert_eq!(view(&[0, 4], &[9, 9], 30).to_bytes().unwrap(), b"");
    }
}
