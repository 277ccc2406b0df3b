//! The table of host functions. A line gives the C entry point and binds its name.

use std::ffi::{c_char, c_int, c_uint, c_void};

use aotload_cuda::{Code, Driver};
use aotload_ops::cpu::convolution::{Geometry, convolution};
use aotload_ops::cpu::embedding_bag::{self, Bags};
use aotload_ops::cpu::pooling::{self, Pooling};
use aotload_ops::cpu::{Context, attention, indexing, matmul, ordering, random, scans, scatter};
use aotload_tensor::Number::{self, Float, Int};
use aotload_tensor::{DEVICE_CPU, DEVICE_CUDA};
use cudarc::driver::sys::{
    CUdevice, CUevent, CUevent_flags, CUfunction, CUlaunchConfig, CUmodule, CUstream,
};

use super::arguments::{
    DimsPointer, List, NewTensor, OptionalTensor, Out, Text, non_negative, set_all,
};
use super::tensors::{self, Blob};
use super::{cuda, failure, interposed, on_callers_thread, with_context, with_current};
use crate::backend::{Handle, LAYOUT_STRIDED, Opaque};
use crate::{DType, Error, Tensor, TensorError};

macro_rules! host_functions {
    (
        computing with $cx:ident {
            $($op:ident $(| $op_alias:ident)* ($($op_arg:ident: $op_type:ty),*) = $op_body:expr;)*
        }
        computing in place {
            $($put:ident $(| $put_alias:ident)* ($($put_arg:ident: $put_type:ty),*) = $put_body:expr;)*
        }
        returning a status {
            $($name:ident $(| $alias:ident)* ($($arg:ident: $type:ty),*) = $body:expr;)*
        }
        returning a CUDA code { $($cuda:ident($($cuda_arg:ident: $cuda_type:ty),*) = $cuda_body:expr;)* }
        passed to the driver { $($passed:ident($($passed_arg:ident: $passed_type:ty),*) = $call:ident;)* }
        returning a code { $($constant:ident = $code:expr;)* }
        written out { $($symbol:ident = $function:path;)* }
    ) => {
        /// The entry point for `symbol`.
        pub(crate) fn find(symbol: &str) -> Option<*const ()> {
            Some(match symbol {
                $(stringify!($op) $(| stringify!($op_alias))* => {
                    extern "C" fn entry($($op_arg: $op_type),*) -> i32 {
                        failure::status(stringify!($op), || with_context(|$cx: Context| $op_body))
                    }
                    entry as *const ()
                })*
                $(stringify!($put) $(| stringify!($put_alias))* => {
                    #[allow(clippy::needless_question_mark, reason = "most bodies have another type of error")]
                    unsafe extern "C" fn entry($($put_arg: $put_type),*) -> i32 {
                        // SAFETY: the artifact waits for us and we hold no slice. If the output is
                        // an input of the run, `Container::run` keeps other threads away from it.
                        let write = |$cx: Context| -> Result<(), Error> { Ok(unsafe { $put_body }?) };
                        failure::status(stringify!($put), || with_context(write))
                    }
                    entry as *const ()
                })*
                $(stringify!($name) $(| stringify!($alias))* => {
                    extern "C" fn entry($($arg: $type),*) -> i32 {
                        failure::status(stringify!($name), || $body)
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
                _ => return None,
            })
        }
    };
}

// Sizes, strides and counts are `int64_t` in C. A line may leave out trailing arguments that it
// does not read.
host_functions! {
    computing with cx {
        aoti_torch_cpu__weight_int8pack_mm(
            left: &Tensor, weights: &Tensor, scales: &Tensor, out: NewTensor
        ) = out.set(matmul::int8_matmul(cx, left, weights, scales)?);
        aoti_torch_cpu__weight_int4pack_mm_cpu_tensor(
            left: &Tensor, weights: &Tensor, _group_len: &Tensor, scales: &Tensor, out: NewTensor
        ) = {
            let packing = on_callers_thread("a matmul", |host| Ok(host.settings.int4_packing))?;
            out.set(matmul::int4_matmul(cx, left, weights, scales, packing)?)
        };
        aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
            q: &Tensor, k: &Tensor, v: &Tensor, dropout: f64, causal: i32, mask: OptionalTensor,
            scale: Option<&f64>, out: NewTensor, log_sums: NewTensor
        ) = set_all([out, log_sums], attention::flash_attention(
            cx, [q, k, v], mask.copied().flatten(), dropout, causal != 0, scale.copied()
        )?);

        aoti_torch_cpu_convolution(
            image: &Tensor, weights: &Tensor, bias: OptionalTensor,
            stride: DimsPointer, stride_len: i64, padding: DimsPointer, padding_len: i64,
            dilation: DimsPointer, dilation_len: i64, transposed: i32,
            output_padding: DimsPointer, output_padding_len: i64, groups: i64, out: NewTensor
        ) = out.set(convolution(cx, image, weights, bias.copied().flatten(), &Geometry {
            stride: stride.read(stride_len)?,
            padding: padding.read(padding_len)?,
            dilation: dilation.read(dilation_len)?,
            transposed: transposed != 0,
            output_padding: output_padding.read(output_padding_len)?,
            groups: non_negative(groups)?,
        })?);
        aoti_torch_cpu__adaptive_avg_pool2d(
            image: &Tensor, sizes: DimsPointer, len: i64, out: NewTensor
        ) = out.set(pooling::adaptive_average(cx, image, &sizes.read(len)?)?);
        aoti_torch_cpu_avg_pool2d(
            image: &Tensor, size: DimsPointer, size_len: i64, stride: DimsPointer, stride_len: i64,
            padding: DimsPointer, padding_len: i64, rounds_up: i32, counts_padding: i32,
            divisor: Option<&i64>, out: NewTensor
        ) = out.set(pooling::window_average(cx, image, &Pooling {
            size: size.read(size_len)?,
            stride: stride.read(stride_len)?,
            padding: padding.read(padding_len)?,
            rounds_up: rounds_up != 0,
            counts_padding: counts_padding != 0,
            divisor: divisor.copied(),
        })?);

        aoti_torch_cpu_cumsum(x: &Tensor, dimension: i64, dtype: Option<&i32>, out: NewTensor) =
            out.set(scans::scan(cx, x, dimension, optional_dtype(dtype)?, Number::plus)?);
        aoti_torch_cpu_cumprod(x: &Tensor, dimension: i64, dtype: Option<&i32>, out: NewTensor) =
            out.set(scans::scan(cx, x, dimension, optional_dtype(dtype)?, Number::times)?);
        aoti_torch_cpu_histc(x: &Tensor, bins: i64, low: f64, high: f64, out: NewTensor) =
            out.set(scans::histogram(cx, x, non_negative(bins)?, low, high)?);
        aoti_torch_cpu_topk(
            x: &Tensor, count: i64, dimension: i64, largest: i32, _sorted: i32,
            values: NewTensor, indices: NewTensor
        ) = set_all(
            [values, indices], ordering::top(cx, x, non_negative(count)?, dimension, largest != 0)?
        );
        aoti_torch_cpu_sort_stable(
            x: &Tensor, _stable: Option<&i32>, dimension: i64, descending: i32,
            values: NewTensor, indices: NewTensor
        ) = set_all([values, indices], ordering::sort(cx, x, dimension, descending != 0)?);
        aoti_torch_cpu_searchsorted_Tensor(
            sorted: &Tensor, x: &Tensor, int32: i32, right: i32, side: Option<&Text>,
            sorter: OptionalTensor, out: NewTensor
        ) = {
            let right = right != 0 || side.is_some_and(|side| side.as_c_str() == c"right");
            out.set(ordering::search(cx, sorted, x, int32 != 0, right, sorter.copied().flatten())?)
        };
        aoti_torch_cpu_bucketize_Tensor(
            x: &Tensor, sorted: &Tensor, int32: i32, right: i32, out: NewTensor
        ) = out.set(ordering::search(cx, sorted, x, int32 != 0, right != 0, None)?);

        aoti_torch_cpu_index_Tensor(
            x: &Tensor, indices: List<OptionalTensor>, len: i64, out: NewTensor
        ) = {
            let indices = Vec::from_iter(indices.read(len)?.iter().map(|it| it.copied().flatten()));
            out.set(indexing::index(cx, x, &indices)?)
        };
        aoti_torch_cpu_nonzero(x: &Tensor, out: NewTensor) = out.set(indexing::nonzero(cx, x)?);
        aoti_torch_cpu_masked_select(x: &Tensor, mask: &Tensor, out: NewTensor) =
            out.set(indexing::masked_select(cx, x, mask)?);
        aoti_torch_cpu_masked_scatter(x: &Tensor, mask: &Tensor, source: &Tensor, out: NewTensor) =
            out.set(indexing::masked_scatter(cx, x, mask, source)?);
        aoti_torch_cpu_repeat_interleave_Tensor(
            repeats: &Tensor, len: Option<&i64>, out: NewTensor
        ) = out.set(indexing::repeat_indices(cx, repeats, len)?);
        aoti_torch_cpu__embedding_bag | aoti_torch_cpu__embedding_bag_forward_only(
            table: &Tensor, indices: &Tensor, starts: &Tensor, _scales_gradient: i32, mode: i64,
            _sparse: i32, factors: OptionalTensor, has_end: i32, padding: i64,
            out: NewTensor, bag_of: NewTensor, bag_sizes: NewTensor, largest: NewTensor
        ) = {
            let (factors, has_end) = (factors.copied().flatten(), has_end != 0);
            let bags = Bags { indices, starts, has_end, factors, padding };
            set_all([out, bag_of, bag_sizes, largest], embedding_bag::reduce(cx, table, &bags, mode)?)
        };

        aoti_torch_empty_strided(
            rank: i64, sizes: DimsPointer, strides: DimsPointer, dtype: i32, device: i32,
            _index: i32, out: NewTensor
        ) = tensors::empty_strided(cx.account, rank, sizes, strides, dtype, device, out);
        aoti_torch_scalar_to_tensor_bool(value: bool, out: NewTensor) =
            out.set(tensors::scalar(cx.account, DType::Bool, Int(value.into()))?);
        aoti_torch_scalar_to_tensor_int64(value: i64, out: NewTensor) =
            out.set(tensors::scalar(cx.account, DType::I64, Int(value))?);
        aoti_torch_scalar_to_tensor_float64(value: f64, out: NewTensor) =
            out.set(tensors::scalar(cx.account, DType::F64, Float(value))?);
        aoti_torch_clone(tensor: &Tensor, out: NewTensor) = out.set(tensor.copy_dense(cx.account)?);
        aoti_torch_clone_preserve_strides(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.copy_with_strides(cx.account)?);
    }

    computing in place {
        aoti_torch_cpu_mm_out | aoti_torch_cpu_bmm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            matmul::matmul(cx, out, left, right, 1.0, None);
        aoti_torch_cpu_addmm_out | aoti_torch_cpu_baddbmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) = matmul::matmul(cx, out, left, right, alpha, Some((beta, addend)));
        aoti_torch_cuda_mm_out | aoti_torch_cuda_bmm_out(
            out: &Tensor, left: &Tensor, right: &Tensor
        ) = cuda::matmul(cx.account, out, [left, right], 1.0, None);
        aoti_torch_cuda_addmm_out | aoti_torch_cuda_baddbmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) = cuda::matmul(cx.account, out, [left, right], alpha, Some((beta, addend)));
        aoti_torch_index_put_out(
            out: &Tensor, x: &Tensor, indices: List<Option<&Tensor>>, len: u32, values: &Tensor,
            accumulate: bool
        ) = indexing::index_put(cx, out, x, indices.read(len.into())?, values, accumulate);
        aoti_torch_cpu_scatter_reduce_two_out(
            out: &Tensor, x: &Tensor, dimension: i64, index: &Tensor, source: &Tensor, how: Text,
            with_old: i32
        ) = scatter::scatter_reduce(
            cx, out, x, dimension, (index, source), &how.lossy(), with_old != 0
        );
        aoti_torch_cpu_randint_low_out(out: &Tensor, low: i64, high: i64) =
            random::integers(cx, out, low, high);
        aoti_torch_copy_(target: &Tensor, source: &Tensor) = {
            let source = source.to_dtype(target.dtype(), cx.account)?.expand(target.sizes())?;
            target.copy_from(&source, cx.account)
        };
    }

    returning a status {
        aoti_torch_create_cuda_guard(_index: i32, out: Out<*mut c_void>) = cuda::guard(None, out);
        aoti_torch_create_cuda_stream_guard(stream: CUstream, _index: i32, out: Out<*mut c_void>) =
            cuda::guard(Some(stream), out);
        aoti_torch_get_current_cuda_stream(_index: i32, out: Out<CUstream>) =
            out.set(cuda::current_stream()?);
        aoti_torch_empty_strided_pinned() = cuda::unsupported("pinning memory");

        aoti_torch_create_tensor_from_blob(
            data: *mut u8, rank: i64, sizes: DimsPointer, strides: DimsPointer, offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor
        ) = tensors::from_blob(
            Blob { data, rank, sizes, strides, offset, dtype, device }, None, out
        );
        aoti_torch_create_tensor_from_blob_v2(
            data: *mut u8, rank: i64, sizes: DimsPointer, strides: DimsPointer, offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor, layout: i32,
            metadata: List<u8>, metadata_len: i64
        ) = {
            let opaque = Opaque { layout, metadata: metadata.read(metadata_len)? };
            let opaque = (layout != LAYOUT_STRIDED).then_some(opaque);
            tensors::from_blob(Blob { data, rank, sizes, strides, offset, dtype, device }, opaque, out)
        };
        aoti_torch__alloc_from_pool(
            pool: &Tensor, skip: i64, dtype: i32, rank: i64, sizes: DimsPointer,
            strides: DimsPointer, out: NewTensor
        ) = out.set(tensors::from_pool(pool, (skip, dtype), rank, sizes, strides)?);
        aoti_torch_as_strided(
            tensor: &Tensor, sizes: DimsPointer, strides: DimsPointer, out: NewTensor
        ) = tensors::reinterpret(tensor, tensor.sizes().len() as i64, sizes, strides, 0, out);
        aoti_torch_cpu_view_dtype | aoti_torch_cuda_view_dtype(
            tensor: &Tensor, dtype: i32, out: NewTensor
        ) = out.set(tensor.view_as(DType::from_code(dtype)?)?);
        aoti_torch_item_bool(tensor: &Tensor, out: Out<bool>) =
            out.set(tensor.item()?.float() != 0.0);
        aoti_torch_item_int32(tensor: &Tensor, out: Out<i32>) =
            out.set(tensor.item()?.int() as i32);
        aoti_torch_item_int64(tensor: &Tensor, out: Out<i64>) =
            out.set(tensor.item()?.int());
        aoti_torch_item_float32(tensor: &Tensor, out: Out<f32>) =
            out.set(tensor.item()?.float() as f32);
        aoti_torch_item_float64(tensor: &Tensor, out: Out<f64>) =
            out.set(tensor.item()?.float());
        aoti_torch__reinterpret_tensor(
            tensor: &Tensor, rank: i64, sizes: DimsPointer, strides: DimsPointer, skip: isize,
            out: NewTensor
        ) = tensors::reinterpret(tensor, rank, sizes, strides, skip, out);
        aoti_torch_new_tensor_handle | aoti_torch_assign_tensors_out(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.clone());

        aoti_torch_is_defined(_tensor: &Tensor, out: Out<bool>) = out.set(true);
        aoti_torch_get_data_ptr(tensor: &Tensor, out: Out<*mut u8>) = out.set(tensor.data());
        aoti_torch_get_dtype(tensor: &Tensor, out: Out<i32>) = out.set(tensor.dtype().code());
        aoti_torch_get_device_type(tensor: &Tensor, out: Out<i32>) =
            out.set(tensor.storage().device_type());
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
        cuGetErrorString(code: Code, out: Out<*const c_char>) = out.set(cuda::error_text(code));
        cuModuleLoad(out: Out<CUmodule>, path: Text) = cuda::module_at_path(out, path);
        cuModuleLoadData(out: Out<CUmodule>, image: *const c_void) =
            // SAFETY: the artifact's own call.
            unsafe { cuda::module_of_image(out, image) };
    }

    passed to the driver {
        cudaEventCreateWithFlags(event: *mut CUevent, flags: c_uint) = cuEventCreate;
        cudaEventRecord(event: CUevent, stream: CUstream) = cuEventRecord;
        cudaEventQuery(event: CUevent) = cuEventQuery;
        cudaEventSynchronize(event: CUevent) = cuEventSynchronize;
        cudaStreamSynchronize(stream: CUstream) = cuStreamSynchronize;
        cuCtxGetDevice(device: *mut CUdevice) = cuCtxGetDevice;
        cuDeviceGetAttribute(value: *mut c_int, which: c_uint, device: CUdevice) =
            cuDeviceGetAttribute;
        cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) =
            cuModuleGetFunction;
        cuFuncGetAttribute(value: *mut c_int, which: c_uint, of: CUfunction) = cuFuncGetAttribute;
        cuFuncSetAttribute(of: CUfunction, which: c_uint, value: c_int) = cuFuncSetAttribute;
        cuFuncSetCacheConfig(of: CUfunction, choice: c_uint) = cuFuncSetCacheConfig;
        cuLaunchKernel(
            function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
        ) = cuLaunchKernel;
        cuLaunchKernelEx(
            config: *const CUlaunchConfig, function: CUfunction,
            arguments: *mut *mut c_void, extra: *mut *mut c_void
        ) = cuLaunchKernelEx;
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

fn optional_dtype(code: Option<&i32>) -> Result<Option<DType>, TensorError> {
    code.copied().map(DType::from_code).transpose()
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
