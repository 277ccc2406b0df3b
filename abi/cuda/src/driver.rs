//! The calls into the CUDA driver.
//!
//! cudarc vouches for each signature. We call through pointers of our own, since its wrappers
//! panic on a missing symbol, and return an enum that a newer driver's codes would not fit.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUDA_MEMCPY3D, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent,
    CUfunc_cache, CUfunction, CUfunction_attribute, CUgraph, CUgraphExec, CUlaunchConfig, CUmodule,
    CUresult, CUstream, CUstreamCaptureMode, CUtensorMap, CUtensorMapDataType,
    CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, GpuProblem};

/// A `CUresult`. The runtime API's `cudaError_t` has the same numbers for what we pass on.
pub type Code = c_uint;

const OLDEST_VERSION: c_int = 12_000;

/// `cuFuncGetParamInfo`, which came with CUDA 12.4.
type ParameterInfo = unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> Code;

macro_rules! driver_calls {
    ($($name:ident($($arg:ident: $type:ty $(as $enum:ty)?),*);)*) => {
        /// The driver's entry points, each as a method that turns its code into an error.
        #[expect(non_snake_case, reason = "the names are NVIDIA's")]
        pub struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> Code,)*
            parameter_info: Option<ParameterInfo>,
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the calls are NVIDIA's")]
        impl Driver {
            fn find(library: &Library) -> Result<Self, Error> {
                $(const _: unsafe fn($(driver_calls!(@last $type $(, $enum)?)),*) -> CUresult =
                    sys::$name;)*
                // SAFETY: the lines above prove the types, and the library is never unloaded.
                unsafe { Ok(Self { $($name: symbol(library, stringify!($name))?,)* parameter_info: None }) }
            }

            $(
                /// # Safety
                /// As `cuda.h` documents the call.
                pub unsafe fn $name(&self, $($arg: $type),*) -> Result<(), Error> {
                    // SAFETY: the caller's promise.
                    self.check(stringify!($name), unsafe { (self.$name)($($arg),*) })
                }
            )*
        }
    };
    (@last $type:ty) => { $type };
    (@last $type:ty, $enum:ty) => { $enum };
}

driver_calls! {
    cuGetErrorString(code: Code as CUresult, text: *mut *const c_char);
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, index: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, which: c_uint as CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxSynchronize();

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(start: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(start: CUdeviceptr);
    cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint);
    cuMemHostGetDevicePointer_v2(start: *mut CUdeviceptr, host: *mut c_void, flags: c_uint);
    cuMemHostUnregister(start: *mut c_void);
    cuMemHostAlloc(start: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpy3DAsync_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint as CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(ready: CUgraphExec, stream: CUstream);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(ready: CUgraphExec);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, which: c_uint as CUfunction_attribute, of: CUfunction);
    cuFuncSetAttribute(of: CUfunction, which: c_uint as CUfunction_attribute, value: c_int);
    cuFuncSetCacheConfig(of: CUfunction, choice: c_uint as CUfunc_cache);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction,
        arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuDriverGetVersion(version: *mut c_int);
    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, kind: c_uint as CUtensorMapDataType, rank: u32, start: *mut c_void,
        sizes: *const u64, strides: *const u64, box_sizes: *const u32, steps: *const u32,
        interleave: c_uint as CUtensorMapInterleave, swizzle: c_uint as CUtensorMapSwizzle,
        promotion: c_uint as CUtensorMapL2promotion, fill: c_uint as CUtensorMapFloatOOBfill
    );
}

static DRIVER: OnceLock<(Driver, c_int)> = OnceLock::new();

impl Driver {
    /// The initialized driver, and the CUDA version that it supports, such as 12040.
    pub(crate) fn get() -> Result<(&'static Self, c_int), Error> {
        let (driver, version) = match DRIVER.get() {
            Some(found) => found,
            None => {
                let opened = Self::open()?;
                DRIVER.get_or_init(|| opened)
            }
        };
        // SAFETY: it may be called any number of times, with no flags.
        match unsafe { driver.cuInit(0) } {
            Err(error) if !error.is(CUresult::CUDA_ERROR_NO_DEVICE) => {
                Err(GpuProblem::NoDriver(error.to_string()).into())
            }
            // With no device, counting them fails in turn.
            _ => Ok((driver, *version)),
        }
    }

    /// The driver, if a model has needed it.
    pub fn opened() -> Option<&'static Self> {
        DRIVER.get().map(|(driver, _)| driver)
    }

    fn open() -> Result<(Self, c_int), Error> {
        let for_good = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the driver's initializers ask nothing of the caller.
        let open = |name: &str| unsafe { Library::open(Some(name), for_good) };
        // The name with no version is for linking, and in a CUDA toolkit it is a stub.
        let library = open("libcuda.so.1").or_else(|_| open("libcuda.so"));
        let library =
            &library.map_err(|_| GpuProblem::NoDriver("libcuda.so.1 cannot be opened".into()))?;
        let mut version = 0;
        // SAFETY: that is its type in every driver, and it needs no `cuInit`.
        let code = unsafe {
            let get: unsafe extern "C" fn(*mut c_int) -> Code =
                symbol(library, "cuDriverGetVersion")?;
            get(&mut version)
        };
        if code != 0 {
            let reason = match code == CUresult::CUDA_ERROR_STUB_LIBRARY as Code {
                true => "the libcuda that was found is a CUDA toolkit's stub; take its stubs folder out of LD_LIBRARY_PATH".into(),
                false => format!("cuDriverGetVersion failed with code {code}"),
            };
            return Err(GpuProblem::NoDriver(reason).into());
        }
        if version < OLDEST_VERSION {
            return Err(GpuProblem::DriverTooOld(version_text(version)).into());
        }
        // SAFETY: that is its type in `cuda.h`.
        let parameter_info = unsafe { symbol(library, "cuFuncGetParamInfo") }.ok();
        let parameter_info = parameter_info.filter(|_| version >= 12_040);
        Ok((Self { parameter_info, ..Self::find(library)? }, version))
    }

    /// Whether [`Driver::parameter_sizes`] works.
    pub fn lists_parameters(&self) -> bool {
        self.parameter_info.is_some()
    }

    /// The bytes of each of a kernel's parameters.
    ///
    /// # Safety
    /// The function must be live, and its context current.
    pub unsafe fn parameter_sizes(&self, function: CUfunction) -> Result<Vec<usize>, Error> {
        let info = self.parameter_info.ok_or(Error::Invalid("the driver lists no parameters"))?;
        let mut sizes = Vec::new();
        loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the caller's promise. An index past the last is an invalid value.
            match unsafe { info(function, sizes.len(), &mut offset, &mut size) } {
                code if code == CUresult::CUDA_ERROR_INVALID_VALUE as Code => return Ok(sizes),
                code => self.check("cuFuncGetParamInfo", code).map(|()| sizes.push(size))?,
            }
        }
    }

    /// The driver's own words for a code.
    pub fn describe(&self, code: Code) -> &'static CStr {
        let mut text = ptr::null();
        // SAFETY: it takes any code, and gives a static string or null.
        unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        }
    }

    fn check(&self, call: &'static str, code: Code) -> Result<(), Error> {
        match code {
            0 => Ok(()),
            // Any call can run out: the driver loads a kernel when it is first used.
            _ if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code => {
                Err(Error::out_of_device_memory(0, self.free_bytes().unwrap_or(0)))
            }
            _ => Err(Error::Driver { call, code, text: self.describe(code).to_string_lossy() }),
        }
    }

    /// Of the device whose context is current, if there is one that works.
    pub(crate) fn free_bytes(&self) -> Option<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only writes the two counts.
        (unsafe { (self.cuMemGetInfo_v2)(&mut free, &mut total) } == 0).then_some(free)
    }
}

/// 12040 is "12.4".
pub(crate) fn version_text(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// # Safety
/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F, Error> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) };
    Ok(*found.map_err(|_| GpuProblem::NoDriver(format!("libcuda.so.1 has no {name}")))?)
}
