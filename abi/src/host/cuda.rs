//! The CUDA runtime and driver calls that an artifact imports, and torch's guards.
//!
//! An artifact sees one device, the model's, whose context is current around every call into it.
//! So choosing a device changes nothing, and all its work is on the model's stream.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr;

use aotload_cuda::{Code, Driver, Shortage, is_capturing, note_host_work};
use cudarc::driver::sys::{CUevent, CUfunction, CUmodule, CUresult, CUstream};

use super::arguments::{Out, Text};
use super::{failure, interposed, while_loading, with_current, with_gpu};
use crate::{Error, GpuError};

thread_local! {
    static LAST_ERROR: Cell<Code> = const { Cell::new(0) };
}

/// Runs a call and gives the code that the artifact expects.
pub(super) fn code(name: &str, body: impl FnOnce() -> Result<(), Error>) -> Code {
    const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;
    let mut code = CUresult::CUDA_ERROR_NOT_SUPPORTED as Code;
    let status = failure::status(name, || {
        let outcome = body();
        match outcome {
            Ok(()) => code = 0,
            Err(Error::Gpu(GpuError::Driver { code: own, .. })) => code = own,
            Err(Error::OutOfMemory(_)) => code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code,
            Err(_) => {}
        }
        // That is an answer, and no failure.
        if code == NOT_READY { Ok(()) } else { outcome }
    });
    if status != 0 {
        LAST_ERROR.set(code);
    }
    code
}

/// For a call that does nothing if it fails. The driver loads a kernel at its first use, which
/// takes memory that the pool may be keeping idle.
pub(super) fn with_driver(call: impl Fn(&Driver) -> Result<(), GpuError>) -> Result<(), Error> {
    with_gpu(|gpu| {
        Ok(gpu.pool.making_room(|| call(gpu.stream().driver()), GpuError::is_out_of_memory)?)
    })
}

pub(super) extern "C" fn take_last_error() -> Code {
    LAST_ERROR.take()
}

/// The artifact calls this after every call, also one that succeeded.
pub(super) extern "C" fn error_text(code: Code) -> *const c_char {
    let known = Driver::opened().filter(|_| code != 0).map(|driver| driver.describe(code));
    known.unwrap_or(c"no error").as_ptr()
}

pub(super) fn device_index(result: Out<i32>) -> Result<(), Error> {
    result.set(with_gpu(|gpu| Ok(gpu.facts().index as i32)).unwrap_or(0))
}

/// For what only the container's own weight updates and pinned ring call.
pub(super) fn unsupported(what: &str) -> Result<(), Error> {
    Err(Error::Unsupported(format!("{what} by the artifact itself")))
}

/// The container's one allocation is for its copy of the weights, which is never made.
pub(super) fn allocate(result: Out<*mut c_void>, len: usize) -> Result<(), Error> {
    match while_loading(|host, _| interposed::reserve(host, len)) {
        Some(start) => result.set(start.ok_or(Error::OutOfMemory(Shortage::on_host(len)))?),
        None => unsupported("allocating GPU memory"),
    }
}

pub(super) fn copy(target: *mut u8, source: *const u8) -> Result<(), Error> {
    match while_loading(|_, loading| loading.skips_copy(target, source)) {
        Some(true) => Ok(()),
        _ => unsupported("copying GPU memory"),
    }
}

/// It must always succeed, since its caller is a destructor that throws otherwise.
pub(super) extern "C" fn free(start: *mut c_void) -> Code {
    with_current(|host| interposed::release(host, start));
    0
}

/// # Safety
/// The event must be one that the artifact created.
pub(super) unsafe fn destroy_event(event: CUevent) -> Result<(), Error> {
    with_gpu(|gpu| {
        // SAFETY: the caller's promise.
        gpu.stream().defer(unsafe { gpu.stream().driver().cuEventDestroy_v2(event) });
        Ok(())
    })
}

pub(super) fn module_at_path(result: Out<CUmodule>, path: Text) -> Result<(), Error> {
    let absent = || {
        Error::Invalid(format!("{} was not beside the artifact when it was loaded", path.lossy()))
    };
    result.set(with_gpu(|gpu| gpu.modules.at_path(path.as_c_str().to_bytes()).ok_or_else(absent))?)
}

/// # Safety
/// `image` must be a whole cubin or fatbin.
pub(super) unsafe fn module_of_image(
    result: Out<CUmodule>,
    image: *const c_void,
) -> Result<(), Error> {
    with_gpu(|gpu| {
        // SAFETY: the caller's promise.
        let load = || unsafe { gpu.modules.load(image) };
        result.set(gpu.pool.making_room(load, GpuError::is_out_of_memory)?)
    })
}

/// There is nothing to switch or restore, so a guard is only a check.
pub(super) fn guard(stream: Option<CUstream>, result: Out<*mut c_void>) -> Result<(), Error> {
    match stream {
        Some(stream) if stream != current_stream()? => unsupported("using a second stream"),
        _ => result.set(ptr::dangling_mut()),
    }
}

pub(super) fn current_stream() -> Result<CUstream, Error> {
    with_gpu(|gpu| Ok(gpu.stream().handle()))
}

/// For the container's one event, with which it tells that a run has ended. CUDA allows no wait for
/// it during a capture, and none is needed, since we wait for every run.
pub(super) fn unless_capturing(
    call: impl Fn(&Driver) -> Result<(), GpuError>,
) -> Result<(), Error> {
    if is_capturing() { Ok(()) } else { with_driver(call) }
}

/// # Safety
/// The stream must be one that the artifact was given.
pub(super) unsafe fn wait_for(stream: CUstream) -> Result<(), Error> {
    note_host_work("it waits for the GPU in the middle of a call")?;
    // SAFETY: the caller's promise.
    with_driver(|driver| unsafe { driver.cuStreamSynchronize(stream) })
}

/// # Safety
/// The module must be one that the artifact was given.
pub(super) unsafe fn function_in(
    result: Out<CUfunction>,
    module: CUmodule,
    name: Text,
) -> Result<(), Error> {
    let found = Cell::new(ptr::null_mut());
    // SAFETY: the caller's promise.
    with_driver(|driver| unsafe {
        driver.cuModuleGetFunction(found.as_ptr(), module, name.as_c_str().as_ptr())
    })?;
    with_current(|host| {
        host.recorder
            .as_ref()?
            .borrow_mut()
            .gpu_kernels
            .insert(found.get().addr(), name.lossy().into())
    });
    result.set(found.get())
}
