//! Shares tensors with other libraries, with no copy.

use std::ffi::c_void;

use crate::{DType, Device, Error, ErrorKind, Model, Tensor};

/// Where a tensor's elements lie, in the terms of DLPack.
#[derive(Clone, Debug)]
pub struct RawParts {
    /// The first element. On a GPU, it is an address in the device's primary context.
    pub data: *mut u8,
    /// Whose memory that is.
    pub device: Device,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The step of each dimension, in elements.
    pub strides: Vec<usize>,
}

impl Tensor {
    /// Where the elements lie, for another library to use while this tensor or a clone is alive.
    ///
    /// On a GPU they are ready for any stream. Work on them may still be queued when the tensor is
    /// dropped: aotload then waits for the whole device before it reuses that memory.
    pub fn raw_parts(&self) -> RawParts {
        RawParts {
            data: self.0.lend(),
            device: self.device(),
            dtype: self.dtype(),
            shape: self.shape().into(),
            strides: self.0.strides().into(),
        }
    }
}

impl Model {
    /// A tensor over memory that is not aotload's, on the host or on this model's GPU. `owner` is
    /// dropped with the last tensor that views it, which may be an output.
    ///
    /// ```
    /// use aotload::{DType, Device, LoadOptions, RawParts};
    ///
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// # let model = unsafe { LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
    /// let mut values = vec![1i32, 2, 3, 4, 5, 6];
    /// let data = values.as_mut_ptr().cast();
    /// let (shape, strides) = (vec![3], vec![2]);
    /// let parts = RawParts { data, device: Device::Cpu, dtype: DType::I32, shape, strides };
    /// // SAFETY: the elements lie in the vector, which only the tensor can reach from now on.
    /// let odd = unsafe { model.borrow_tensor(&parts, values) }?;
    /// assert_eq!(odd.to_vec::<i32>()?, [1, 3, 5]);
    /// assert_eq!(odd.raw_parts().data, data);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    ///
    /// - Every element must lie in memory that can be read and written until `owner` is dropped.
    /// - Nothing else may write it while aotload uses it. On a GPU, [`Model::cuda_stream`] must
    ///   wait for any write that is still queued.
    pub unsafe fn borrow_tensor(
        &self,
        parts: &RawParts,
        owner: impl Send + Sync + 'static,
    ) -> Result<Tensor, Error> {
        let RawParts { data, device, dtype, ref shape, ref strides } = *parts;
        let own = self.report().device;
        if ![Device::Cpu, own].contains(&device) {
            let problem = format!("runs on {own}, and cannot take a tensor on {device}");
            return self.with_path(Err(ErrorKind::InvalidInput(problem)));
        }
        let pool = self.instance.pool.clone().filter(|_| device != Device::Cpu);
        // SAFETY: the caller's promise.
        unsafe {
            aotload_abi::Tensor::foreign(pool, data, dtype, (shape, strides), Box::new(owner))
        }
        .map(Tensor)
        .map_err(Error::of_tensor)
    }

    /// The `CUstream` on which a model on a GPU does all its work, and which any further runners wait
    /// for. It lives as long as the model.
    pub fn cuda_stream(&self) -> Option<*mut c_void> {
        self.instance.pool.as_ref().map(|pool| pool.stream.handle().cast())
    }
}
