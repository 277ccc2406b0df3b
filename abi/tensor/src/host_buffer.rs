//! Where a result is read, call after call.

use aotload_cuda::PinnedMemory;

use crate::{DType, Error, Tensor, row_major};

/// A larger result is rare, and does not keep so much memory pinned.
const MOST_PINNED_BYTES: usize = 64 << 20;

/// A GPU copies straight to pinned memory, where the driver would stage any other.
#[derive(Default)]
pub struct HostBuffer(Option<PinnedMemory>);

impl HostBuffer {
    /// The tensor's values in row-major order: in this buffer, or else in `plain`.
    pub fn read<'a>(
        &'a mut self,
        tensor: &Tensor,
        plain: &'a mut Vec<f32>,
    ) -> Result<&'a mut [f32], Error> {
        let len = tensor.numel() * size_of::<f32>();
        let is_dense =
            tensor.dtype() == DType::F32 && tensor.has_strides(&row_major(tensor.sizes())?);
        let Some(pool) =
            tensor.storage().pool().filter(|_| is_dense && (1..=MOST_PINNED_BYTES).contains(&len))
        else {
            *plain = tensor.to_f32()?;
            return Ok(plain);
        };
        self.0.take_if(|it| it.bytes_mut().len() < len);
        let pinned = match &mut self.0 {
            Some(pinned) => pinned,
            empty => empty.insert(PinnedMemory::for_staging(&pool.stream, len)?),
        };
        let bytes = &mut pinned.bytes_mut()[..len];
        // SAFETY: the tensor has that many bytes, and ours are not read before the stream is idle.
        unsafe { pool.stream.download(bytes, tensor.device_address()?) }?;
        pool.stream.finish()?;
        Ok(bytemuck::cast_slice_mut(bytes))
    }
}
