//! The tensor and its views. For the native backend, an `AtenTensorHandle` points to one.

mod copy;
mod elements;
mod exchange;
mod margins;
mod transfer;

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use aotload_cuda::MemoryPool;
pub use elements::{Elements, ElementsMut};
use smallvec::smallvec;

use crate::{
    Account, DEVICE_CPU, DType, Dims, Error, Storage, extent, offsets, row_major, strides_in_order,
};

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
        let mut tensor = Self::allocate(dtype, sizes.into(), strides, Account::NONE)?;
        tensor.bytes_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Zeros, on the host.
    pub fn allocate(
        dtype: DType,
        sizes: Dims,
        strides: Dims,
        account: &Account,
    ) -> Result<Self, Error> {
        let storage = Storage::on_heap(extent(dtype, &sizes, &strides, 0)?, true, account)?;
        Ok(Self::over(storage, dtype, sizes, strides, 0))
    }

    /// Stands for an output that is `None` in Python. It has no elements.
    pub fn none() -> Self {
        Self::over(Storage::phantom(DEVICE_CPU), DType::U8, smallvec![0], smallvec![1], 0)
    }

    /// Whether it stands for an output that is `None` in Python.
    pub fn is_none(&self) -> bool {
        self.storage.is_phantom()
    }

    /// Row-major, on the host.
    pub fn zeros(dtype: DType, sizes: &[usize], account: &Account) -> Result<Self, Error> {
        Self::allocate(dtype, sizes.into(), row_major(sizes)?, account)
    }

    /// On the device of `pool`, or else on the host. Its elements are whatever was there.
    pub fn allocate_in(
        pool: Option<&Arc<MemoryPool>>,
        dtype: DType,
        sizes: Dims,
        strides: Dims,
        account: &Account,
    ) -> Result<Self, Error> {
        if let Some((pool, fence)) = pool.and_then(|pool| Some((pool, account.fence()?))) {
            return fence.on_gpu(pool, dtype, (&sizes, &strides));
        }
        let storage = Storage::allocate(pool, extent(dtype, &sizes, &strides, 0)?, account)?;
        Ok(Self::over(storage, dtype, sizes, strides, 0))
    }

    /// A view is checked against its storage when we read it, as the artifact's are not at all.
    pub fn over(storage: Storage, dtype: DType, sizes: Dims, strides: Dims, offset: usize) -> Self {
        Self { storage: Arc::new(storage), dtype, sizes, strides, offset }
    }

    /// Another view, starting `skip` elements after this one.
    pub fn reinterpret(&self, sizes: Dims, strides: Dims, skip: isize) -> Result<Self, Error> {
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

    /// The view of `len` positions from `start` of `dimension`.
    pub fn narrow(&self, dimension: usize, start: usize, len: usize) -> Result<Self, Error> {
        if self.sizes.get(dimension).is_none_or(|&size| start.saturating_add(len) > size) {
            let sizes = self.sizes();
            return Err(Error::Invalid(format!(
                "{sizes:?} has no {len} positions from {start} in dimension {dimension}"
            )));
        }
        let mut view = self.clone();
        view.sizes[dimension] = len;
        view.offset = self.strides[dimension].saturating_mul(start).saturating_add(self.offset);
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

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Of the first element in the storage, in elements.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The bytes that it views.
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Whether the host cannot dereference its elements.
    pub fn is_on_gpu(&self) -> bool {
        self.storage.pool().is_some()
    }

    /// The number of its elements.
    pub fn numel(&self) -> usize {
        self.sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// Where each element lies after the first, in row-major order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        offsets(&self.sizes, &self.strides)
    }

    /// The first element.
    pub fn data(&self) -> *mut u8 {
        self.storage.start().wrapping_add(self.offset.wrapping_mul(self.dtype.size()))
    }

    /// From the first element to the end of the last, checked to lie in the storage.
    pub fn span(&self) -> Result<Range<*mut u8>, Error> {
        let end = extent(self.dtype, &self.sizes, &self.strides, self.offset)?;
        if end > self.storage.size() {
            let held = self.storage.size();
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
    fn host_span(&self) -> Result<*mut [u8], Error> {
        if self.is_on_gpu() {
            return Err(Error::Invalid("a CPU operator was given a tensor on the GPU".into()));
        } else if self.storage.as_packed().is_some() {
            return Err(Error::Unsupported("this use of a weight that freezing has packed".into()));
        }
        let Range { start, end } = self.span()?;
        Ok(ptr::slice_from_raw_parts_mut(start, end.addr() - start.addr()))
    }

    /// Whether writing one could change the other.
    pub fn overlaps(&self, other: &Self) -> Result<bool, Error> {
        let (own, other) = (self.span()?, other.span()?);
        Ok(own.start < other.end && other.start < own.end)
    }

    /// The bytes from the first element to the end of the last, on the host.
    pub fn bytes(&self) -> Result<&[u8], Error> {
        // SAFETY: the span lies in our storage. A safe write needs `&mut` of its only view, and an
        // unsafe one promises that no such slice is alive.
        Ok(unsafe { &*self.host_span()? })
    }

    /// The same bytes, of a tensor that we allocated and that has no other view.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        if !Arc::get_mut(&mut self.storage).is_some_and(|storage| storage.is_on_heap()) {
            return Err(Error::Invalid("a shared tensor cannot be written".into()));
        }
        // SAFETY: the bytes can be reached only through `self`.
        unsafe { self.bytes_in_place() }
    }

    /// The same bytes, of any tensor on the host.
    ///
    /// # Safety
    /// Nothing else may use them while the result is held.
    #[expect(clippy::mut_from_ref, reason = "that is what the contract is for")]
    pub unsafe fn bytes_in_place(&self) -> Result<&mut [u8], Error> {
        // SAFETY: the span lies in our storage, and the caller vouches that it is ours.
        Ok(unsafe { &mut *self.host_span()? })
    }

    /// The view whose dimensions are these of its own.
    pub fn permute(&self, order: impl IntoIterator<Item = usize>) -> Self {
        let (sizes, strides) =
            order.into_iter().map(|at| (self.sizes[at], self.strides[at])).unzip();
        Self { sizes, strides, ..self.clone() }
    }

    /// The view that repeats it to fill `sizes`, by torch's rules.
    pub fn expand(&self, sizes: &[usize]) -> Result<Self, Error> {
        let refusal =
            || Error::Invalid(format!("{:?} does not broadcast to {sizes:?}", self.sizes()));
        let mut strides: Dims = smallvec![0; sizes.len()];
        let added = sizes.len().checked_sub(self.sizes.len()).ok_or_else(refusal)?;
        for (at, (&own, &stride)) in (added..).zip(self.sizes.iter().zip(&self.strides)) {
            match own {
                _ if own == sizes[at] => strides[at] = stride,
                1 => {}
                _ => return Err(refusal()),
            }
        }
        self.reinterpret(sizes.into(), strides, 0)
    }

    /// The same bytes as another type, starting `skip` bytes after this view.
    pub fn retype(
        &self,
        dtype: DType,
        sizes: Dims,
        strides: Dims,
        skip: usize,
    ) -> Result<Self, Error> {
        let start = self.offset.saturating_mul(self.dtype.size()).saturating_add(skip);
        if !start.is_multiple_of(dtype.size()) {
            return Err(Error::Invalid(format!("{dtype} cannot start at byte {start}")));
        }
        Ok(Self { dtype, sizes, strides, offset: start / dtype.size(), ..self.clone() })
    }

    /// The same bytes as another type. The last dimension makes up for a change of size.
    pub fn view_as(&self, dtype: DType) -> Result<Self, Error> {
        let old = self.dtype.size();
        let (mut sizes, mut strides) = (self.sizes.clone(), self.strides.clone());
        if let (Some(len), [outer @ .., _], true) =
            (sizes.last_mut(), &mut strides[..], old != dtype.size())
        {
            outer.iter_mut().chain([len]).for_each(|count| *count = *count * old / dtype.size());
        }
        self.retype(dtype, sizes, strides, 0)
    }

    /// Whether its elements lie as these strides would put them.
    pub fn has_strides(&self, strides: &[usize]) -> bool {
        let mut dimensions = self.sizes.iter().zip(self.strides.iter().zip(strides));
        self.numel() == 0 || dimensions.all(|(&size, (own, other))| size == 1 || own == other)
    }

    /// The strides that `torch.empty_like` would choose.
    pub fn dense_strides(&self) -> Result<Dims, Error> {
        strides_in_order(&self.sizes, self.memory_order().into_iter())
    }

    /// The dimensions, outermost first. One that repeats by a stride of 0 keeps its place.
    pub fn memory_order(&self) -> Dims {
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
