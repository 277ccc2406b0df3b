//! Measures what the plan has to work with.

use aotload_abi::{Gpu, available_host_memory};

use super::Budget;
use crate::manifest::{Convention, Paged};
use crate::open::Artifact;
use crate::ring::Ring;
use crate::{Constant, Device, ErrorKind, LoadMode, LoadOptions, Manifest};

/// The system's libraries, and our small allocations.
const RUNTIME_BYTES: u64 = 12 << 20;
/// A stack, and the kernels' scratch space.
const THREAD_BYTES: u64 = 2 << 20;

/// The memory that a load may use, in bytes.
pub(crate) struct Room {
    pub host: Budget,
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
    /// Whether we see each use of a weight, and so can fetch it just then.
    pub may_use_storage: bool,
    /// The most host memory that the ring pins during the load.
    pub ring: u64,
}

impl Budget {
    /// For `runners` that have `threads` each.
    pub fn measure(
        artifact: &Artifact,
        (constants, manifest): (&[Constant], &Manifest),
        (runners, threads): (usize, usize),
        options: &LoadOptions,
    ) -> Self {
        // The rest of the machine needs some too.
        let available = || available_host_memory().map_or(u64::MAX, |it| it - it / 64);
        // Each runner has a copy of it, beside the file's own.
        let code: usize = artifact.elf.code().iter().map(|part| part.len()).sum();
        // Nothing tells the size of a weight that freezing has packed.
        let unknown = match constants.iter().any(|it| it.record.is_opaque) {
            true => (artifact.weights.range.len() as u64)
                .saturating_sub(constants.iter().map(Constant::bytes).sum()),
            false => 0,
        };
        let own = (runners + 1) as u64 * code as u64 + (runners * threads) as u64 * THREAD_BYTES;
        let paged = manifest.generation().and_then(|it| match &it.convention {
            Convention::Paged(paged) => Some(paged),
            Convention::Single { .. } => None,
        });
        let slots = paged
            .filter(|_| !artifact.is_cuda())
            .map_or(0, |it| Paged::LEAST_SLOTS * it.slot_bytes());
        Self {
            bytes: options.memory.unwrap_or_else(available),
            is_stated: options.memory.is_some(),
            overhead: (RUNTIME_BYTES + options.code_bytes + own + unknown + slots)
                .saturating_add(options.set_aside),
            reserve: options.reserve.filter(|_| !artifact.is_cuda()),
            runners: runners as u64,
            token_bytes: manifest.generation().map(|it| it.bytes_per_token),
            is_paged: paged.is_some(),
            streams: options.memory.is_some() || options.load_mode != Some(LoadMode::Mmap),
        }
    }
}

impl Room {
    pub fn measure(
        gpu: Option<&Gpu>,
        host: Budget,
        options: &LoadOptions,
    ) -> Result<Self, ErrorKind> {
        let measure = |gpu: &Gpu| {
            let (free, total) = gpu.memory()?;
            GpuRoom::new(Device::Cuda(gpu.facts().index), free as u64, total as u64, options)
        };
        Ok(Self { host, gpu: gpu.map(measure).transpose()? })
    }

    /// Lets a GPU's weights stay in their file, if they cannot all be pinned.
    pub fn with_storage(mut self, is_possible: bool) -> Self {
        self.gpu.iter_mut().for_each(|gpu| gpu.may_use_storage = is_possible);
        self
    }

    /// For a model that has `resident` bytes of its budget on the GPU already.
    pub fn beyond(mut self, resident: u64) -> Self {
        if let Some(gpu) = &mut self.gpu {
            gpu.budget = gpu.budget.map(|budget| budget.saturating_sub(resident));
        }
        self
    }

    /// For a GPU that is not there, and is taken to be large enough.
    pub fn imagine(device: Device, host: Budget, options: &LoadOptions) -> Result<Self, ErrorKind> {
        let gpu = GpuRoom::new(device, u64::MAX, u64::MAX, options)?;
        Ok(Self { host, gpu: Some(gpu) })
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
        Ok(Self { device, free, total, budget, reserve, may_offload, may_use_storage: false, ring })
    }
}
