//! What a loaded model takes beyond its weights.

use aotload_abi::{Account, Container, Gpu, row_major};

use super::Model;
use crate::{DType, Error, ErrorKind, GpuReport, StorageReads, Tensor, WorkingMemory};

impl Model {
    /// What the model's calls hold now, and the most that they have held. It leaves out
    /// libtorch's tensors, and a runner that is in a call.
    pub fn working_memory(&self) -> WorkingMemory {
        WorkingMemory::total(self.instance.runners.map_idle(Container::working_memory))
    }

    /// What its calls have read from storage so far. `None` if all its weights are resident.
    pub fn storage_reads(&self) -> Option<StorageReads> {
        self.instance.storage_reads()
    }

    /// For the engine: takes so much of the budget, beyond [`LoadOptions::set_aside`](crate::LoadOptions::set_aside).
    /// The weights make room.
    #[doc(hidden)]
    pub fn set_aside(&mut self, bytes: u64) -> Result<(), Error> {
        let outcome = self.instance.set_aside(&self.description.constants, bytes);
        self.with_path(outcome)
    }

    /// For the engine: how much more it could take of a budget that the user has stated.
    #[doc(hidden)]
    pub fn spare_host_bytes(&self) -> Option<u64> {
        self.instance.spare_bytes(self.constants())
    }

    /// For the engine: the working memory of a model whose calls read weights from storage.
    #[doc(hidden)]
    pub fn streaming_reserve(&self) -> Option<u64> {
        self.instance.streaming_reserve()
    }

    /// For a model on the CPU: a call whose tensors need more is out of memory.
    #[doc(hidden)]
    pub fn limit_working_memory(&self, bytes: u64) {
        let each = bytes as usize / self.report.runners;
        self.instance.runners.map_idle(|container| container.limit_working_memory(each));
    }

    /// For the engine: what a model on a GPU may still allocate there, beyond its reserve.
    #[doc(hidden)]
    pub fn spare_device_bytes(&self) -> Result<Option<u64>, Error> {
        let room = self.instance.runners.with_one(|container| container.gpu().map(Gpu::room));
        let room = self.with_path(room.transpose().map_err(ErrorKind::from))?;
        let spare =
            |(room, gpu): (usize, &GpuReport)| (room as u64).saturating_sub(gpu.reserve_bytes);
        Ok(room.zip(self.report.gpu.as_ref()).map(spare))
    }

    /// For the engine: a tensor on the model's device, whose values are undefined. On a GPU it counts
    /// against the model's limit, and on the host it takes its memory as it is written.
    #[doc(hidden)]
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Error> {
        let Some(pool) = &self.instance.pool else { return Tensor::zeros(dtype, shape) };
        let allocate = |strides| {
            aotload_abi::Tensor::allocate_in(
                Some(pool),
                dtype,
                shape.into(),
                strides,
                Account::NONE,
            )
        };
        let tensor = row_major(shape).and_then(allocate).map_err(aotload_abi::Error::from);
        self.with_path(tensor.map(Tensor).map_err(ErrorKind::from))
    }
}
