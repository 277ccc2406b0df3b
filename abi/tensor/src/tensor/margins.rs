//! Fenced tensors on a GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aotload_cuda::MemoryPool;

use crate::{Account, DType, Dims, Error, Fence, Number, Storage, Tensor, extent};

const LEAST_MARGIN: usize = 16 << 10;

impl Fence {
    /// Zeros, between margins that would each hold the tensor with no size below 1.
    pub(crate) fn on_gpu(
        &self,
        pool: &Arc<MemoryPool>,
        dtype: DType,
        (sizes, strides): (&[usize], &[usize]),
    ) -> Result<Tensor, Error> {
        let count = extent(dtype, sizes, strides, 0)? / dtype.size();
        let not_empty = Dims::from_iter(sizes.iter().map(|&size| size.max(1)));
        let margin = extent(dtype, &not_empty, strides, 0)?.max(LEAST_MARGIN);
        let margin = margin.next_multiple_of(256) / dtype.size();
        let (all, step) = ([2 * margin + count][..].into(), [1][..].into());
        let whole = Tensor::allocate_in(Some(pool), dtype, all, step, Account::NONE)?;
        // An integer may be an index, and -1 and 0 are valid ones.
        let filling = match (dtype.is_inexact(), self.is_at_end) {
            _ if dtype.is_float8() => Number::Int(0),
            (true, true) => Number::Float(f64::NAN),
            (true, false) => Number::Float(3e4),
            (false, is_at_end) => Number::Int(-i64::from(is_at_end)),
        };
        let inner = whole.narrow(0, margin, count)?;
        let parts = [whole.narrow(0, 0, margin)?, whole.narrow(0, margin + count, margin)?];
        let element = Tensor::zeros(dtype, &[], Account::NONE)?.filled([filling])?.to_bytes()?;
        let margins = Margins { parts, element, is_breached: Arc::clone(&self.is_breached) };
        // SAFETY: the memory is new, and the margins keep all of it for as long as the result.
        unsafe {
            whole.fill(filling, Account::NONE)?;
            inner.fill(Number::Int(0), Account::NONE)?;
            let bytes = (inner.data(), count * dtype.size());
            let storage = Storage::foreign(Some(Arc::clone(pool)), bytes, Box::new(margins));
            Ok(Tensor::over(storage, dtype, sizes.into(), strides.into(), 0))
        }
    }
}

struct Margins {
    parts: [Tensor; 2],
    element: Vec<u8>,
    is_breached: Arc<AtomicBool>,
}

impl Drop for Margins {
    fn drop(&mut self) {
        let is_filling = |it: &[u8]| it == self.element;
        let is_intact = |part: &Tensor| {
            part.to_bytes().is_ok_and(|bytes| bytes.chunks(self.element.len()).all(is_filling))
        };
        self.is_breached.fetch_or(!self.parts.iter().all(is_intact), Relaxed);
    }
}
