//! Moves tensors to, from and within a GPU.

use std::sync::Arc;

use aotload_cuda::kernels::Float;
use aotload_cuda::{Axis, MemoryPool};

use crate::{Account, DType, Error, Number, Tensor, row_major};

impl DType {
    /// The GPU kernels' name for it, if they compute in it.
    #[doc(hidden)]
    pub fn gpu_float(self) -> Option<Float> {
        match self {
            Self::F32 => Some(Float::F32),
            Self::F16 => Some(Float::F16),
            Self::Bf16 => Some(Float::Bf16),
            _ => None,
        }
    }
}

impl Tensor {
    /// The first element, once the whole view is known to lie in its storage on a device.
    pub fn device_address(&self) -> Result<u64, Error> {
        self.device_pool()?;
        self.span()?;
        if self.storage.is_absent() {
            return Err(Error::Invalid(
                "this operator cannot take a weight from storage; give the model more memory"
                    .into(),
            ));
        }
        Ok(self.data().addr() as u64)
    }

    /// The same view on the host, of a weight that is absent from its GPU.
    pub fn absent_view(&self) -> Option<Self> {
        Some(Self { storage: self.storage.on_host()?.into(), ..self.clone() })
    }

    fn device_pool(&self) -> Result<&Arc<MemoryPool>, Error> {
        let on_host = || Error::Invalid("a GPU operator was given a tensor on the CPU".into());
        self.storage.pool().ok_or_else(on_host)
    }

    fn is_on_device_of(&self, pool: &MemoryPool) -> bool {
        let own = self.storage.pool().filter(|_| !self.storage.is_absent());
        own.is_some_and(|own| Arc::ptr_eq(own.stream.device(), pool.stream.device()))
    }

    /// The same values, for the stream of `pool` to work on: a view if they are on its device
    /// already, and otherwise a copy. The result must live until that stream has finished with it.
    pub fn to_device(&self, pool: &Arc<MemoryPool>, account: &Account) -> Result<Self, Error> {
        if !self.is_on_device_of(pool) {
            let (sizes, strides) = (self.sizes.clone(), self.strides.clone());
            let copy = Self::allocate_in(Some(pool), self.dtype, sizes, strides, account)?;
            // SAFETY: the copy is new.
            return unsafe { copy.upload(self, account) }.map(|()| copy);
        }
        let own = self.device_pool()?;
        if Arc::ptr_eq(own, pool) {
            return Ok(self.clone());
        }
        // What is to fill it may still be queued on the other model's stream.
        own.stream.synchronize()?;
        Ok(Self { storage: Arc::new(self.storage.share_with(pool)), ..self.clone() })
    }

    /// Queues a copy of `source`, which has the same shape and type, into this tensor on a device.
    ///
    /// # Safety
    /// As for [`Tensor::copy_from`].
    pub(super) unsafe fn copy_on_device(
        &self,
        source: &Self,
        account: &Account,
    ) -> Result<(), Error> {
        let pool = self.device_pool()?;
        if !source.is_on_device_of(pool) && self.has_strides(&self.dense_strides()?) {
            // SAFETY: the caller's promise, and there are no gaps.
            return unsafe { self.upload(source, account) };
        }
        let source = self.apart_from(source.to_device(pool, account)?, account)?;
        let (to, from, size) =
            (self.device_address()?, source.device_address()?, self.dtype.size());
        if self.numel() == 0 {
            return Ok(());
        }
        // SAFETY: both views lie in their storage.
        Ok(unsafe { pool.stream.copy(to, from, size, self.axes(Some(&source))) }?)
    }

    /// Like [`Tensor::copy_from`], from any type and any shape that broadcasts to this one.
    ///
    /// # Safety
    /// As for [`Tensor::copy_from`].
    pub unsafe fn assign(&self, source: &Self, account: &Account) -> Result<(), Error> {
        let floats = self.dtype.gpu_float().zip(source.dtype.gpu_float()).filter(|it| it.0 != it.1);
        let pool = self.storage.pool().filter(|pool| source.is_on_device_of(pool));
        let (Some(pool), Some((own, other))) = (pool, floats) else {
            let source = source.to_dtype(self.dtype, account)?.expand(&self.sizes)?;
            // SAFETY: the caller's promise.
            return unsafe { self.copy_from(&source, account) };
        };
        let source =
            self.apart_from(source.to_device(pool, account)?, account)?.expand(&self.sizes)?;
        let (to, from) = ((self.device_address()?, own), (source.device_address()?, other));
        // SAFETY: both views lie in their storage.
        Ok(unsafe { pool.stream.convert(to, from, self.axes(Some(&source))) }?)
    }

    /// Gives every element this value, on any device.
    ///
    /// # Safety
    /// As for [`Tensor::copy_from`].
    pub unsafe fn fill(&self, value: Number, account: &Account) -> Result<(), Error> {
        // Zero has no bit set in any type, even in those that we cannot convert to.
        if self.dtype.is_float8() && value.is_true() {
            return Err(Error::Unsupported(format!("filling {} with anything but 0", self.dtype)));
        }
        let element = Self::zeros(self.dtype, &[], Account::NONE)?.filled([value])?;
        // SAFETY: the view lies in its storage, and the caller vouches for the rest.
        unsafe {
            match self.storage.pool() {
                Some(pool) => Ok(pool.stream.fill(
                    self.device_address()?,
                    element.bytes()?,
                    self.axes(None),
                )?),
                None => self.copy_from(&element.expand(&self.sizes)?, account),
            }
        }
    }

    /// Of a copy from `source`, which has the same shape, or else of a fill.
    fn axes(&self, source: Option<&Self>) -> impl Iterator<Item = Axis> {
        let step = |tensor: &Self, at: usize| tensor.strides[at].wrapping_mul(tensor.dtype.size());
        (0..self.sizes.len()).map(move |at| Axis {
            count: self.sizes[at],
            target_step: step(self, at),
            source_step: source.map_or(0, |it| step(it, at)),
        })
    }

    /// One copy from the host, which also overwrites the gaps between elements.
    ///
    /// # Safety
    /// Nothing else may be using the elements or the gaps.
    unsafe fn upload(&self, source: &Self, account: &Account) -> Result<(), Error> {
        let source = source.on_host(account)?.with_strides(&self.strides, account)?;
        let (bytes, to) = (source.bytes()?, self.device_address()?);
        if !bytes.is_empty() {
            // SAFETY: the same sizes and strides give both the same length. Our own tensors are
            // pageable. Another library's may be pinned, and our caller keeps that until it has
            // waited for the stream.
            unsafe { self.device_pool()?.stream.upload(to, bytes) }?;
        }
        Ok(())
    }

    /// A row-major copy on the host. Only the view's own elements cross the bus.
    pub(super) fn download(&self, account: &Account) -> Result<Self, Error> {
        let (stream, strides) = (&self.device_pool()?.stream, row_major(&self.sizes)?);
        if let Some(view) = self.absent_view() {
            return view.copy_as(strides, account);
        }
        let packed = self.with_strides(&strides, account)?;
        let mut copy = Self::allocate(self.dtype, self.sizes.clone(), strides, account)?;
        let from = packed.device_address()?;
        if copy.numel() > 0 {
            // SAFETY: both have the same length, and the copy is pageable.
            unsafe { stream.download(copy.bytes_mut()?, from) }?;
        }
        stream.finish()?;
        Ok(copy)
    }
}
