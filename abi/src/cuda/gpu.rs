//! What one model holds on a GPU, apart from its weights.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUresult};

use super::cublas::Cublas;
use super::driver::version_text;
use super::modules::Modules;
use super::{Context, DeviceMemory, Driver, PinnedMemory, Pool};
use crate::{Error, GpuProblem};

/// A device, as its driver describes it.
#[derive(Clone, Debug)]
pub struct GpuFacts {
    /// Its number among the devices that this process sees.
    pub index: usize,
    /// Such as "NVIDIA GeForce RTX 4090".
    pub name: String,
    /// The compute capability as one number: 89 for 8.9.
    pub architecture: u32,
    /// The newest CUDA that the driver supports, such as "12.4".
    pub cuda_version: String,
}

/// One model's stream, working memory, GPU code and cuBLAS handle.
pub struct Gpu {
    facts: GpuFacts,
    driver_version: c_int,
    free_at_first: usize,
    pub(crate) cublas: Option<Cublas>,
    pub(crate) modules: Modules,
    pub(crate) pool: Arc<Pool>,
}

impl Gpu {
    /// Opens the driver, and the context of device `index`.
    pub fn open(index: usize) -> Result<Self, Error> {
        let (driver, driver_version) = Driver::get()?;
        let device = find_device(driver, index)?;
        let facts = GpuFacts {
            index,
            name: name(driver, device)?,
            architecture: architecture(driver, device)?,
            cuda_version: version_text(driver_version),
        };
        let context = Arc::new(Context::retain(driver, index, device)?);
        Ok(Self {
            facts,
            driver_version,
            free_at_first: context.memory()?.0,
            cublas: None,
            modules: Modules::new(Arc::clone(&context)),
            pool: Pool::new(context),
        })
    }

    /// Which device this is.
    pub fn facts(&self) -> &GpuFacts {
        &self.facts
    }

    /// Finds a cuBLAS that suits the driver and the device, and creates this model's handle.
    pub fn start_cublas(&mut self) -> Result<(), Error> {
        let context = Arc::clone(&self.pool.context);
        self.cublas = Some(Cublas::start(context, self.driver_version, self.facts.architecture)?);
        Ok(())
    }

    /// The version of cuBLAS, if it has been started.
    pub fn cublas_version(&self) -> Option<String> {
        self.cublas.as_ref().map(Cublas::version)
    }

    /// Has the driver load a kernel's code. One with a file name is kept for when the artifact
    /// asks for that file. One without is embedded in the artifact, and is only tried.
    ///
    /// # Safety
    /// `image` must be a whole cubin or fatbin: the driver is not told its length.
    pub unsafe fn load_cubin(&mut self, name: Option<&[u8]>, image: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.modules.preload(name, image) }
    }

    /// The free and the total bytes of the device.
    pub fn memory(&self) -> Result<(usize, usize), Error> {
        self.context().memory()
    }

    /// How far the device's free memory has fallen since the context was ready.
    pub fn free_memory_change(&self) -> Result<usize, Error> {
        Ok(self.free_at_first.saturating_sub(self.memory()?.0))
    }

    /// Memory straight from the driver, aligned to [`DEVICE_ALIGNMENT`](super::DEVICE_ALIGNMENT).
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory, Error> {
        DeviceMemory::allocate(&self.pool.context, len)
    }

    /// Pinned host memory that kernels can use as they use the device's own.
    pub fn map_host_memory(&self, len: usize) -> Result<PinnedMemory, Error> {
        PinnedMemory::mapped(&self.pool.context, len)
    }

    /// The driver's calls that have pinned the model's host memory so far.
    pub fn pinned_by(&self) -> Vec<&'static str> {
        let calls = self.context().pinned_by.lock().unwrap_or_else(PoisonError::into_inner);
        calls.iter().copied().collect()
    }

    /// Gives idle working memory back to the driver.
    pub fn trim(&self) -> Result<(), Error> {
        let outcome = self.pool.reclaim();
        self.pool.trim();
        outcome.map(drop)
    }

    /// The most that the model's calls may take from the driver.
    pub fn limit_working_memory(&self, bytes: usize) {
        self.pool.limit.store(bytes, Ordering::Relaxed);
    }

    /// Waits for all that is queued, and reports any failure that has not been reported yet.
    pub fn finish(&self) -> Result<(), Error> {
        self.context().finish()
    }

    /// The `CUstream` on which the model does all its work.
    pub fn stream(&self) -> *mut c_void {
        self.context().stream.cast()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.pool.context
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Outputs that are still alive keep the pool, and must keep only their own segments.
        self.context().defer(self.trim());
    }
}

fn find_device(driver: &Driver, index: usize) -> Result<CUdevice, Error> {
    let (mut count, mut device) = (0, 0);
    let none = [CUresult::CUDA_ERROR_NO_DEVICE, CUresult::CUDA_ERROR_NOT_INITIALIZED];
    // SAFETY: the call only writes the count.
    match unsafe { driver.cuDeviceGetCount(&mut count) } {
        Err(error) if !none.into_iter().any(|code| error.is(code)) => return Err(error),
        _ if index >= count as usize => {
            return Err(GpuProblem::NoSuchDevice { index, count: count as usize }.into());
        }
        _ => {}
    }
    // SAFETY: the call only writes the device.
    unsafe { driver.cuDeviceGet(&mut device, index as c_int) }?;
    Ok(device)
}

fn name(driver: &Driver, device: CUdevice) -> Result<String, Error> {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the driver is told.
    unsafe { driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
}

fn architecture(driver: &Driver, device: CUdevice) -> Result<u32, Error> {
    let attribute = |which: CUdevice_attribute| {
        let mut value = 0;
        // SAFETY: the call only writes the value.
        unsafe { driver.cuDeviceGetAttribute(&mut value, which as _, device) }
            .map(|()| value.unsigned_abs())
    };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}
