//! Moves tensors to, from and within a device.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::{Context, Pool, copy};
use crate::tensor::row_major;
use crate::{Error, Tensor};

impl Tensor {
    /// The first element, once the whole view is known to lie in its storage on a device.
    pub(super) fn device_address(&self) -> Result<CUdeviceptr, Error> {
        self.device_pool()?;
        self.span()?;
        Ok(self.data().addr() as CUdeviceptr)
    }

    pub(super) fn device_pool(&self) -> Result<&Arc<Pool>, Error> {
        let on_host = || Error::Invalid("a GPU operator was given a tensor on the CPU".into());
        self.storage().pool().ok_or_else(on_host)
    }

    /// This tensor if it is in `pool`, and otherwise a copy there.
    pub(crate) fn to_device(&self, pool: &Arc<Pool>) -> Result<Self, Error> {
        if self.storage().pool().is_some_and(|own| Arc::ptr_eq(own, pool)) {
            return Ok(self.clone());
        }
        let (sizes, strides) = (self.sizes().into(), self.strides().into());
        let copy = Self::allocate_in(Some(pool), self.dtype(), sizes, strides)?;
        copy.upload(self).map(|()| copy)
    }

    /// Queues a copy of `source`, which has the same shape and type, into this tensor on a device.
    pub(crate) fn copy_to_device(&self, source: &Self) -> Result<(), Error> {
        let pool = self.device_pool()?;
        if source.storage().pool().is_some_and(|own| Arc::ptr_eq(own, pool)) {
            return copy::copy(&pool.context, self, source);
        }
        match self.has_strides(&self.dense_strides()?) {
            true => self.upload(source),
            false => copy::copy(&pool.context, self, &source.to_device(pool)?),
        }
    }

    /// Like [`Tensor::copy_to_device`], in one copy that also overwrites the gaps between elements.
    fn upload(&self, source: &Self) -> Result<(), Error> {
        let pool = self.device_pool()?;
        let source = source.on_host()?.with_strides(self.strides())?;
        let (bytes, to) = (source.bytes()?, self.device_address()?);
        let Context { driver, stream, .. } = &*pool.context;
        let _current = pool.context.enter()?;
        if !bytes.is_empty() {
            // SAFETY: the same sizes and strides give both the same length. Our own tensors are
            // pageable, so the driver has taken the bytes when the call returns. Another library's
            // may be pinned, and our caller keeps that until it has waited for the stream.
            unsafe {
                driver.cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), *stream)
            }?;
        }
        Ok(())
    }

    /// A row-major copy on the host of a tensor on a device. Only its own elements cross the bus.
    pub(crate) fn to_host(&self) -> Result<Self, Error> {
        let (context, strides) = (&self.device_pool()?.context, row_major(self.sizes())?);
        let packed = self.with_strides(&strides)?;
        let copy = Self::allocate(self.dtype(), self.sizes().into(), strides)?;
        let (from, len) = (packed.device_address()?, copy.storage().len());
        let Context { driver, stream, .. } = &**context;
        if len > 0 {
            let _current = context.enter()?;
            // SAFETY: both hold `len` bytes, and the copy is new. It is pageable, so the driver
            // has finished with it when the call returns.
            unsafe { driver.cuMemcpyDtoHAsync_v2(copy.data().cast(), from, len, *stream) }?;
        }
        context.finish().map(|()| copy)
    }
}
