//! The table of host functions. A line gives the C entry point and binds its name. The operators
//! have tables of their own.

pub(crate) mod cuda_operators;
mod entries;
mod frozen;
mod operators;
pub(crate) mod proxied;

use std::ffi::{c_char, c_int, c_uint, c_void};

use aotload_cuda::{Code, Driver};
use aotload_ops::views;
use aotload_tensor::{DEVICE_CPU, DEVICE_CUDA};
use cudarc::driver::sys::{
    CUdevice, CUevent, CUevent_flags, CUfunction, CUlaunchConfig, CUmodule, CUstream, CUtensorMap,
};
use half::{bf16, f16};
use num_complex::{Complex32, c32};

use super::arguments::{DimsPointer, List, NewTensor, Out, Text, non_negative};
use super::tensors::{self, Blob};
use super::{cuda, failure, interposed, offloaded, with_current};
use crate::backend::{Handle, LAYOUT_MKLDNN, LAYOUT_STRIDED, Opaque};
use crate::{DType, Tensor};

macro_rules! host_functions {
    (
        returning a status {
            $($name:ident $(| $alias:ident)* ($($arg:ident: $type:ty $([$len:expr])?),*) = $body:expr;)*
        }
        returning a CUDA code { $($cuda:ident($($cuda_arg:ident: $cuda_type:ty),*) = $cuda_body:expr;)* }
        passed to the driver { $($passed:ident($($passed_arg:ident: $passed_type:ty),*) = $call:ident;)* }
        returning a code { $($constant:ident = $code:expr;)* }
        written out { $($symbol:ident = $function:path;)* }
    ) => {
        /// The entry point for `symbol`.
        pub(crate) fn find(symbol: &str) -> Option<*const ()> {
            Some(match symbol {
                $(stringify!($name) $(| stringify!($alias))* => {
                    extern "C" fn entry($($arg: $type),*) -> i32 {
                        failure::status(stringify!($name), || {
                            // SAFETY: the line names the length that the artifact passes with the list.
                            $($(let $arg = unsafe { $arg.read($len) }?;)?)*
                            $body
                        })
                    }
                    entry as *const ()
                })*
                $(stringify!($cuda) => {
                    extern "C" fn entry($($cuda_arg: $cuda_type),*) -> Code {
                        cuda::code(stringify!($cuda), || $cuda_body)
                    }
                    entry as *const ()
                })*
                $(stringify!($passed) => {
                    unsafe extern "C" fn entry($($passed_arg: $passed_type),*) -> Code {
                        // SAFETY: the artifact's own call, to the driver's equivalent.
                        let call = |driver: &Driver| unsafe { driver.$call($($passed_arg),*) };
                        cuda::code(stringify!($passed), || cuda::with_driver(call))
                    }
                    entry as *const ()
                })*
                $(stringify!($constant) => code::<{ $code }> as *const (),)*
                $(stringify!($symbol) => $function as *const (),)*
                _ => return [operators::find, frozen::find, cuda_operators::find].iter().find_map(|find| find(symbol)),
            })
        }
    };
}

// Sizes, strides and counts are `int64_t` in C. A line may leave out trailing arguments that it
// does not read. A list is followed by its length in brackets, and the body gets its items.
host_functions! {
    returning a status {
        aoti_torch_create_cuda_guard(_index: i32, out: Out<*mut c_void>) = cuda::guard(None, out);
        aoti_torch_create_cuda_stream_guard(stream: CUstream, _index: i32, out: Out<*mut c_void>) =
            cuda::guard(Some(stream), out);
        aoti_torch_get_current_cuda_stream(_index: i32, out: Out<CUstream>) =
            out.set(cuda::current_stream()?);
        aoti_torch_empty_strided_pinned() = cuda::unsupported("pinning memory");

        aoti_torch_create_tensor_from_blob(
            data: *mut u8, rank: i64, sizes: DimsPointer [rank], strides: DimsPointer [rank], offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor
        ) = tensors::from_blob(
            Blob { data, sizes, strides, offset, dtype, device }, None, out
        );
        aoti_torch_create_tensor_from_blob_v2(
            data: *mut u8, rank: i64, sizes: DimsPointer [rank], strides: DimsPointer [rank], offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor, layout: i32,
            metadata: List<u8> [metadata_len], metadata_len: i64
        ) = {
            let opaque = Opaque { layout, metadata };
            let opaque = (layout != LAYOUT_STRIDED).then_some(opaque);
            tensors::from_blob(Blob { data, sizes, strides, offset, dtype, device }, opaque, out)
        };
        aoti_torch__alloc_from_pool(
            pool: &Tensor, skip: i64, dtype: i32, rank: i64, sizes: DimsPointer [rank],
            strides: DimsPointer [rank], out: NewTensor
        ) = out.set(pool.retype(DType::from_code(dtype)?, sizes, strides, non_negative(skip)?)?);
        aoti_torch_as_strided(
            tensor: &Tensor, sizes: DimsPointer [tensor.sizes().len() as i64],
            strides: DimsPointer [sizes.len() as i64], out: NewTensor
        ) = out.set(tensor.reinterpret(sizes, strides, 0)?);
        aoti_torch_cpu_view_dtype | aoti_torch_cuda_view_dtype(
            tensor: &Tensor, dtype: i32, out: NewTensor
        ) = out.set(tensor.view_as(DType::from_code(dtype)?)?);
        aoti_torch_cpu_view_as_real | aoti_torch_cuda_view_as_real(x: &Tensor, out: NewTensor) =
            out.set(views::as_real(x)?);
        aoti_torch_cpu_view_as_complex | aoti_torch_cuda_view_as_complex(x: &Tensor, out: NewTensor) =
            out.set(views::as_complex(x)?);
        aoti_torch_cpu_permute(x: &Tensor, order: List<i64> [len], len: i64, out: NewTensor) =
            out.set(views::permute(x, order)?);
        aoti_torch_cpu_squeeze_dim(x: &Tensor, dimension: i64, out: NewTensor) =
            out.set(views::squeeze(x, dimension)?);
        aoti_torch_cpu_slice_Tensor(
            x: &Tensor, dimension: i64, start: Option<&i64>, end: Option<&i64>, step: usize,
            out: NewTensor
        ) = out.set(views::slice(x, dimension, [start.copied(), end.copied()], step)?);
        aoti_torch_item_bool(x: &Tensor, out: Out<bool>) = out.set(x.item()?.is_true());
        aoti_torch_item_int8(x: &Tensor, out: Out<i8>) = out.set(x.item()?.int() as _);
        aoti_torch_item_int16(x: &Tensor, out: Out<i16>) = out.set(x.item()?.int() as _);
        aoti_torch_item_int32(x: &Tensor, out: Out<i32>) = out.set(x.item()?.int() as _);
        aoti_torch_item_int64(x: &Tensor, out: Out<i64>) = out.set(x.item()?.int());
        aoti_torch_item_uint8(x: &Tensor, out: Out<u8>) = out.set(x.item()?.int() as _);
        aoti_torch_item_uint16(x: &Tensor, out: Out<u16>) = out.set(x.item()?.int() as _);
        aoti_torch_item_uint32(x: &Tensor, out: Out<u32>) = out.set(x.item()?.int() as _);
        aoti_torch_item_uint64(x: &Tensor, out: Out<u64>) = out.set(x.item()?.int() as _);
        aoti_torch_item_float16(x: &Tensor, out: Out<f16>) = out.set(f16::from_f64(x.item()?.float()));
        aoti_torch_item_bfloat16(x: &Tensor, out: Out<bf16>) =
            out.set(bf16::from_f64(x.item()?.float()));
        aoti_torch_item_float32(x: &Tensor, out: Out<f32>) = out.set(x.item()?.float() as f32);
        aoti_torch_item_float64(x: &Tensor, out: Out<f64>) = out.set(x.item()?.float());
        aoti_torch_item_complex64(x: &Tensor, out: Out<Complex32>) =
            out.set(x.item().map(|it| c32(it.float() as f32, it.complex().im as f32))?);
        aoti_torch__reinterpret_tensor(
            tensor: &Tensor, rank: i64, sizes: DimsPointer [rank], strides: DimsPointer [rank], skip: isize,
            out: NewTensor
        ) = out.set(tensor.reinterpret(sizes, strides, skip)?);
        aoti_torch_new_tensor_handle | aoti_torch_assign_tensors_out(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.clone());

        aoti_torch_new_uninitialized_tensor(out: NewTensor) = out.set(Tensor::none());

        aoti_torch_is_defined(_tensor: &Tensor, out: Out<bool>) = out.set(true);
        aoti_torch_get_data_ptr(tensor: &Tensor, out: Out<*mut u8>) = out.set(tensor.data());
        aoti_torch_get_dtype(tensor: &Tensor, out: Out<i32>) = out.set(tensor.dtype().code());
        aoti_torch_get_device_type(tensor: &Tensor, out: Out<i32>) =
            out.set(tensor.storage().device_type());
        aoti_torch_get_device_index(tensor: &Tensor, out: Out<i32>) =
            out.set(tensor.gpu_index().map_or(-1, |index| index as i32));
        aoti_torch_get_dim(tensor: &Tensor, out: Out<usize>) = out.set(tensor.sizes().len());
        aoti_torch_get_numel(tensor: &Tensor, out: Out<usize>) = out.set(tensor.numel());
        aoti_torch_get_sizes(tensor: &Tensor, out: Out<*const usize>) =
            out.set(tensor.sizes().as_ptr());
        aoti_torch_get_strides(tensor: &Tensor, out: Out<*const usize>) =
            out.set(tensor.strides().as_ptr());
        aoti_torch_get_size(tensor: &Tensor, dimension: i64, out: Out<usize>) =
            tensors::of_dimension(tensor.sizes(), dimension, out);
        aoti_torch_get_stride(tensor: &Tensor, dimension: i64, out: Out<usize>) =
            tensors::of_dimension(tensor.strides(), dimension, out);
        aoti_torch_get_storage_offset(tensor: &Tensor, out: Out<usize>) = out.set(tensor.offset());
        aoti_torch_get_storage_size(tensor: &Tensor, out: Out<usize>) =
            out.set(tensor.storage().size());
    }

    returning a CUDA code {
        cudaGetDevice(out: Out<i32>) = cuda::device_index(out);
        cudaMalloc(out: Out<*mut c_void>, len: usize) = cuda::allocate(out, len);
        cudaMemcpy(target: *mut u8, source: *const u8) = cuda::copy(target, source);
        cudaMemcpyAsync() = cuda::unsupported("copying GPU memory");
        cudaPointerGetAttributes() = cuda::unsupported("updating weights");
        cudaStreamCreateWithFlags() = cuda::unsupported("using a second stream");
        cudaStreamWaitEvent() = cuda::unsupported("using a second stream");
        // SAFETY: the artifact's own call. It only waits on the event, so it needs no timing.
        cudaEventCreate(event: *mut CUevent) = cuda::with_driver(|driver| unsafe {
            driver.cuEventCreate(event, CUevent_flags::CU_EVENT_DISABLE_TIMING as _)
        });
        // SAFETY: the artifact's own call.
        cudaEventDestroy(event: CUevent) = unsafe { cuda::destroy_event(event) };
        cudaEventRecord(event: CUevent, stream: CUstream) =
            // SAFETY: the artifact's own call.
            cuda::unless_capturing(|driver| unsafe { driver.cuEventRecord(event, stream) });
        cudaEventQuery(event: CUevent) =
            // SAFETY: the artifact's own call.
            cuda::unless_capturing(|driver| unsafe { driver.cuEventQuery(event) });
        cudaEventSynchronize(event: CUevent) =
            // SAFETY: the artifact's own call.
            cuda::unless_capturing(|driver| unsafe { driver.cuEventSynchronize(event) });
        // SAFETY: the artifact's own call.
        cudaStreamSynchronize(stream: CUstream) = unsafe { cuda::wait_for(stream) };
        cuGetErrorString(code: Code, out: Out<*const c_char>) = out.set(cuda::error_text(code));
        cuModuleLoad(out: Out<CUmodule>, path: Text) = cuda::module_at_path(out, path);
        cuModuleLoadData(out: Out<CUmodule>, image: *const c_void) =
            // SAFETY: the artifact's own call.
            unsafe { cuda::module_of_image(out, image) };
        cuModuleGetFunction(out: Out<CUfunction>, module: CUmodule, name: Text) =
            // SAFETY: the artifact's own call.
            unsafe { cuda::function_in(out, module, name) };
        cuLaunchKernel(
            function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
        ) =
            // SAFETY: the artifact's own call.
            unsafe { offloaded::launch(function, arguments, |driver, arguments| driver.cuLaunchKernel(
                function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
                arguments, extra
            )) };
        cuLaunchKernelEx(
            config: *const CUlaunchConfig, function: CUfunction,
            arguments: *mut *mut c_void, extra: *mut *mut c_void
        ) =
            // SAFETY: the artifact's own call.
            unsafe { offloaded::launch(function, arguments, |driver, arguments| {
                driver.cuLaunchKernelEx(config, function, arguments, extra)
            }) };
        cuTensorMapEncodeTiled(
            map: *mut CUtensorMap, kind: c_uint, rank: u32, start: *mut c_void, sizes: *const u64,
            strides: *const u64, box_sizes: *const u32, steps: *const u32, interleave: c_uint,
            swizzle: c_uint, promotion: c_uint, fill: c_uint
        ) = {
            offloaded::check_not_absent(start)?;
            // SAFETY: the artifact's own call.
            cuda::with_driver(|driver| unsafe { driver.cuTensorMapEncodeTiled(
                map, kind, rank, start, sizes, strides, box_sizes, steps, interleave, swizzle,
                promotion, fill
            ) })
        };
    }

    passed to the driver {
        cudaEventCreateWithFlags(event: *mut CUevent, flags: c_uint) = cuEventCreate;
        cuCtxGetDevice(device: *mut CUdevice) = cuCtxGetDevice;
        cuDriverGetVersion(version: *mut c_int) = cuDriverGetVersion;
        cuDeviceGetAttribute(value: *mut c_int, which: c_uint, device: CUdevice) =
            cuDeviceGetAttribute;
        cuFuncGetAttribute(value: *mut c_int, which: c_uint, of: CUfunction) = cuFuncGetAttribute;
        cuFuncSetAttribute(of: CUfunction, which: c_uint, value: c_int) = cuFuncSetAttribute;
        cuFuncSetCacheConfig(of: CUfunction, choice: c_uint) = cuFuncSetCacheConfig;
    }

    returning a code {
        // These succeed with nothing to do: the device is fixed, and the modules are ours.
        cudaSetDevice = 0;
        cuModuleUnload = 0;
        aoti_torch_cuda_guard_set_index = 0;
        aoti_torch_delete_cuda_guard = 0;
        aoti_torch_delete_cuda_stream_guard = 0;

        aoti_torch_device_type_cpu = DEVICE_CPU;
        aoti_torch_device_type_cuda = DEVICE_CUDA;
        aoti_torch_layout_strided = LAYOUT_STRIDED;
        aoti_torch_layout__mkldnn = LAYOUT_MKLDNN;
        aoti_torch_dtype_bool = DType::Bool.code();
        aoti_torch_dtype_uint8 = DType::U8.code();
        aoti_torch_dtype_uint16 = DType::U16.code();
        aoti_torch_dtype_uint32 = DType::U32.code();
        aoti_torch_dtype_uint64 = DType::U64.code();
        aoti_torch_dtype_int8 = DType::I8.code();
        aoti_torch_dtype_int16 = DType::I16.code();
        aoti_torch_dtype_int32 = DType::I32.code();
        aoti_torch_dtype_int64 = DType::I64.code();
        aoti_torch_dtype_float8_e5m2 = DType::F8E5M2.code();
        aoti_torch_dtype_float8_e4m3fn = DType::F8E4M3.code();
        aoti_torch_dtype_bfloat16 = DType::Bf16.code();
        aoti_torch_dtype_float16 = DType::F16.code();
        aoti_torch_dtype_float32 = DType::F32.code();
        aoti_torch_dtype_float64 = DType::F64.code();
        aoti_torch_dtype_complex64 = DType::Complex64.code();
        aoti_torch_dtype_complex128 = DType::Complex128.code();
    }

    written out {
        aoti_torch_delete_tensor_object = delete_tensor;
        aoti_torch_dtype_element_size = element_size;
        aoti_torch_grad_mode_is_enabled = grad_mode_is_enabled;
        aoti_torch_grad_mode_set_enabled = set_grad_mode;
        aoti_torch_check = failure::check;
        aoti_torch_warn = failure::warn;
        cudaFree = cuda::free;
        cudaGetErrorString = cuda::error_text;
        cudaGetLastError = cuda::take_last_error;
        memcpy = interposed::memcpy;
        malloc = interposed::malloc;
        free = interposed::free;
        mmap = interposed::mmap;
        mmap64 = interposed::mmap;
        munmap = interposed::munmap;
        getenv = interposed::getenv;
        __cxa_thread_atexit = interposed::thread_atexit;
    }
}

pub(crate) extern "C" fn code<const CODE: i32>() -> i32 {
    CODE
}

/// It must always succeed, since its callers are destructors that throw otherwise.
unsafe extern "C" fn delete_tensor(handle: Handle) -> i32 {
    // SAFETY: the artifact gives up a handle of its own.
    with_current(|host| unsafe { host.backend().discard(handle) });
    0
}

extern "C" fn element_size(dtype: i32) -> usize {
    DType::from_code(dtype).map_or(0, DType::size)
}

/// There is no autograd here, so it is always off.
extern "C" fn grad_mode_is_enabled() -> bool {
    false
}

extern "C" fn set_grad_mode(_enabled: bool) {}
