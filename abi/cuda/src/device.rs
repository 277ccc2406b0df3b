//! A GPU and its primary context, which all the models on it share.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute, CUresult};

use crate::driver::version_text;
use crate::ptx::CompiledKernels;
use crate::{Driver, Error, GpuProblem};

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
    pub(crate) driver_version: c_int,
    id: CUdevice,
}

impl GpuFacts {
    /// It takes no context, and so no memory on the device.
    pub fn of(index: usize) -> Result<Self, Error> {
        let (driver, driver_version) = Driver::get()?;
        let (id, cuda_version) = (find_device(driver, index)?, version_text(driver_version));
        let (name, architecture) = (name(driver, id)?, architecture(driver, id)?);
        Ok(Self { index, name, architecture, cuda_version, driver_version, id })
    }
}

/// The primary context is the one that cuBLAS, and PyTorch in the same process, also use.
pub struct Device {
    pub(crate) driver: &'static Driver,
    pub(crate) facts: GpuFacts,
    pub(crate) context: CUcontext,
    pub(crate) kernels: Mutex<CompiledKernels>,
    capture: Mutex<()>,
}

// SAFETY: the driver lets any thread use a context, also at the same time.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// The device with this index. It is opened unless something is using it already.
    pub(crate) fn get(index: usize) -> Result<Arc<Self>, Error> {
        static IN_USE: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|device| device.strong_count() > 0);
        match in_use.iter().filter_map(Weak::upgrade).find(|it| it.facts.index == index) {
            Some(device) => Ok(device),
            None => Self::open(index).map(Arc::new).inspect(|it| in_use.push(Arc::downgrade(it))),
        }
    }

    fn open(index: usize) -> Result<Self, Error> {
        let (driver, facts, mut context) =
            (Driver::get()?.0, GpuFacts::of(index)?, ptr::null_mut());
        // SAFETY: the driver checks the device.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, facts.id) }?;
        let (kernels, capture) = Default::default();
        Ok(Self { driver, facts, context, kernels, capture })
    }

    /// CUDA forbids waiting for a whole device while one of its streams is being captured.
    pub(crate) fn exclude_captures(&self) -> MutexGuard<'_, ()> {
        self.capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its number among the devices that this process sees.
    pub fn index(&self) -> usize {
        self.facts.index
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let (driver, modules) = (self.driver, CompiledKernels::modules(&mut self.kernels));
        // SAFETY: every stream has been waited for, and the last call pairs with the one in `open`.
        unsafe {
            if !modules.is_empty() && driver.cuCtxPushCurrent_v2(self.context).is_ok() {
                modules.into_iter().for_each(|module| _ = driver.cuModuleUnload(module));
                let _ = driver.cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
            let _ = driver.cuDevicePrimaryCtxRelease_v2(self.facts.id);
        }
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
