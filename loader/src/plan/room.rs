//! Measures what the plan has to work with.

use aotload_abi::{Gpu, available_host_memory};

use crate::ring::Ring;
use crate::{Device, ErrorKind, LoadOptions};

/// The memory that a load may use, in bytes.
pub(crate) struct Room {
    /// `None` if Linux does not say.
    pub host: Option<u64>,
    pub gpu: Option<GpuRoom>,
}

pub(crate) struct GpuRoom {
    pub device: Device,
    pub free: u64,
    pub total: u64,
    pub budget: Option<u64>,
    /// `None` leaves the choice to the plan.
    pub reserve: Option<u64>,
    pub may_offload: bool,
    /// The most host memory that the ring pins during the load.
    pub ring: u64,
}

impl Room {
    pub fn measure(gpu: Option<&Gpu>, options: &LoadOptions) -> Result<Self, ErrorKind> {
        let measure = |gpu: &Gpu| {
            let (free, total) = gpu.memory()?;
            GpuRoom::new(Device::Cuda(gpu.facts().index), free as u64, total as u64, options)
        };
        Ok(Self { host: available_host_memory(), gpu: gpu.map(measure).transpose()? })
    }

    /// For a model that has `resident` bytes of its budget on the GPU already.
    pub fn beyond(mut self, resident: u64) -> Self {
        if let Some(gpu) = &mut self.gpu {
            gpu.budget = gpu.budget.map(|budget| budget.saturating_sub(resident));
        }
        self
    }

    /// For a GPU that is not there, and is taken to be large enough.
    pub fn imagine(device: Device, options: &LoadOptions) -> Result<Self, ErrorKind> {
        let gpu = GpuRoom::new(device, u64::MAX, u64::MAX, options)?;
        Ok(Self { host: available_host_memory(), gpu: Some(gpu) })
    }
}

impl GpuRoom {
    fn new(
        device: Device,
        free: u64,
        total: u64,
        options: &LoadOptions,
    ) -> Result<Self, ErrorKind> {
        let &LoadOptions { device_memory: budget, reserve, offload: may_offload, .. } = options;
        let ring = Ring::of(options)?.pinned_bytes();
        Ok(Self { device, free, total, budget, reserve, may_offload, ring })
    }
}
