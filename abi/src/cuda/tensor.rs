//! Moves tensors to, from and within a device.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::{Context, Pool, copy};
use crate::tensor::{Dims, row_major};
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
        match self.storage().pool() {
            Some(own) if Arc::ptr_eq(own, pool) => return Ok(self.clone()),
            Some(_) => return self.to_host()?.to_device(pool),
            None => {}
        }
        let bytes = self.bytes()?;
        let copy = Self::allocate_in(
            Some(pool),
            self.dtype(),
            self.sizes().into(),
            self.strides().into(),
        )?;
        let (Context { driver, stream, .. }, to) = (&*pool.context, copy.device_address()?);
        let _current = pool.context.enter()?;
        if !bytes.is_empty() {
            // SAFETY: the same sizes and strides give the copy the same length. Our host tensors
            // are pageable, so the driver has taken the bytes when the call returns.
            unsafe {
                driver.cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), *stream)
            }?;
        }
        Ok(copy)
    }

    /// A row-major copy on the host of a tensor on a device. Only its own elements cross the bus.
    pub(crate) fn to_host(&self) -> Result<Self, Error> {
        let (context, strides) = (&self.device_pool()?.context, row_major(self.sizes())?);
        let mut dimensions = self.sizes().iter().zip(self.strides().iter().zip(&strides));
        let packed = if dimensions.all(|(&size, (own, dense))| size == 1 || own == dense) {
            self.clone()
        } else {
            self.copy_on_device(strides.clone())?
        };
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

    /// A copy on the same device, with these strides.
    pub(crate) fn copy_on_device(&self, strides: Dims) -> Result<Self, Error> {
        let pool = self.device_pool()?;
        let copy = Self::allocate_in(Some(pool), self.dtype(), self.sizes().into(), strides)?;
        copy::copy(&pool.context, &copy, self).map(|()| copy)
    }
}
