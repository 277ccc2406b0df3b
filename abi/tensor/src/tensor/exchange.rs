//! Shares the memory of tensors with other libraries, in both directions.

use std::ptr;
use std::sync::Arc;

use aotload_cuda::MemoryPool;

use crate::{DType, Error, GPU_KERNEL_ALIGNMENT, Storage, Tensor, extent};

impl Tensor {
    /// A view of another library's memory: on the device of `pool`, or else on the host.
    ///
    /// # Safety
    /// Every element must lie in memory that can be read and written until `keeper` is dropped.
    pub unsafe fn foreign(
        pool: Option<Arc<MemoryPool>>,
        first: *mut u8,
        dtype: DType,
        (sizes, strides): (&[usize], &[usize]),
        keeper: Box<dyn Send + Sync>,
    ) -> Result<Self, Error> {
        let is_too_large = sizes.iter().chain(strides).any(|&it| i64::try_from(it).is_err());
        if sizes.len() != strides.len() || is_too_large {
            return Err(Error::Invalid(format!("{sizes:?} cannot have the strides {strides:?}")));
        }
        let len = extent(dtype, sizes, strides, 0)?;
        // One with no elements may have no address.
        let first =
            if len == 0 { ptr::without_provenance_mut(GPU_KERNEL_ALIGNMENT) } else { first };
        // SAFETY: the caller's promise.
        let storage = unsafe { Storage::foreign(pool, (first, len), keeper) };
        Ok(Self::over(storage, dtype, sizes.into(), strides.into(), 0))
    }

    /// The first element, for another library to use on any stream.
    pub fn lend(&self) -> *mut u8 {
        self.storage.lend();
        self.data()
    }

    /// The index of the GPU that it lies on.
    pub fn gpu_index(&self) -> Option<usize> {
        self.storage.pool().map(|pool| pool.stream.device().index())
    }

    /// Whether the artifact's kernels can take its address. Those for the CPU take any.
    pub fn is_aligned(&self) -> bool {
        !self.is_on_gpu() || self.data().addr().is_multiple_of(GPU_KERNEL_ALIGNMENT)
    }
}
