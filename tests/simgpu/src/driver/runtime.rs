//! The part of CUDA's runtime that torch needs to allocate, copy and order its tensors. As
//! NVIDIA's does, it lies on the driver, and takes its device from the thread's current context.

use super::Out;
use super::contexts::*;
use super::copies::*;
use super::memory::*;
use super::streams::*;
use crate::state::*;

const HOST_TO_DEVICE: u32 = 1;
const DEVICE_TO_HOST: u32 = 2;
const DEVICE_TO_DEVICE: u32 = 3;

/// The codes that matter here are the same in both interfaces.
macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> Code {
            let has_context = CONTEXTS.try_with(|it| !it.borrow().is_empty()).unwrap_or(true);
            match if has_context { 0 } else { cudaSetDevice(0) } {
                // SAFETY: the driver asks of the arguments what the runtime does.
                0 => unsafe { $call },
                failure => failure,
            }
        }
    )*};
}

/// It retains the context for good, as the runtime does.
#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(device: i32) -> Code {
    let mut context = std::mem::MaybeUninit::new(0);
    // SAFETY: the only pointer is to a local.
    let code = unsafe {
        cuInit(0);
        cuDevicePrimaryCtxRetain(Out(Some(&mut context)), device)
    };
    if code != 0 {
        return code;
    }
    // A thread that is ending has no stack of contexts left to change.
    let Ok(_replaced) = CONTEXTS.try_with(|it| it.borrow_mut().pop()) else { return 0 };
    // SAFETY: the local was initialized, and no pointer is passed.
    unsafe { cuCtxPushCurrent_v2(context.assume_init()) }
}

forward! {
    cudaGetDeviceCount(count: Out<i32>) = cuDeviceGetCount(count);
    cudaGetDevice(device: Out<i32>) = cuCtxGetDevice(device);
    cudaDeviceSynchronize() = cuCtxSynchronize();

    cudaMalloc(start: Out<usize>, len: usize) = cuMemAlloc_v2(start, len);
    cudaMemcpyAsync(to: usize, from: usize, len: usize, kind: u32, stream: Handle) = match kind {
        HOST_TO_DEVICE => cuMemcpyHtoDAsync_v2(to, from, len, stream),
        DEVICE_TO_HOST => cuMemcpyDtoHAsync_v2(to, from, len, stream),
        DEVICE_TO_DEVICE => cuMemcpyDtoDAsync_v2(to, from, len, stream),
        _ => NOT_SUPPORTED,
    };

    cudaStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) =
        cuStreamCreate(stream, flags);
    cudaStreamSynchronize(stream: Handle) = cuStreamSynchronize(stream);
    cudaStreamWaitEvent(stream: Handle, event: Handle, flags: u32) =
        cuStreamWaitEvent(stream, event, flags);

    cudaEventCreateWithFlags(event: Out<Handle>, flags: u32) = cuEventCreate(event, flags);
    cudaEventRecord(event: Handle, stream: Handle) = cuEventRecord(event, stream);
    cudaEventRecordWithFlags(event: Handle, stream: Handle, _flags: u32) =
        cuEventRecord(event, stream);
    cudaEventDestroy(event: Handle) = cuEventDestroy_v2(event);
}
