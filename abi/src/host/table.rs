//! The table of host functions. A line gives the C entry point and binds its name.

use std::ffi::c_void;

use super::arguments::{DimsPointer, NewTensor, OptionalTensor, Out};
use super::tensors::{self, Blob, DEVICE_CPU, DEVICE_CUDA, LAYOUT_STRIDED};
use super::{failure, interposed, operators};
use crate::{DType, Tensor};

macro_rules! host_functions {
    (
        returning a status { $($name:ident($($arg:ident: $type:ty),*) = $body:expr;)* }
        returning a code { $($constant:ident = $code:expr;)* }
        written out { $($symbol:ident = $function:path;)* }
    ) => {
        /// The entry point for `symbol`.
        pub(super) fn find(symbol: &str) -> Option<*const ()> {
            Some(match symbol {
                $(stringify!($name) => {
                    extern "C" fn entry($($arg: $type),*) -> i32 {
                        failure::status(stringify!($name), || $body)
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

// Sizes, strides and counts are `int64_t` in C.
host_functions! {
    returning a status {
        aoti_torch_cpu_mm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            operators::product(out, left, right, 1.0, None);
        aoti_torch_cpu_bmm_out(out: &Tensor, left: &Tensor, right: &Tensor) =
            operators::product(out, left, right, 1.0, None);
        aoti_torch_cpu_addmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) = operators::product(out, left, right, alpha, Some((beta, addend)));
        aoti_torch_cpu_baddbmm_out(
            out: &Tensor, addend: &Tensor, left: &Tensor, right: &Tensor, beta: f64, alpha: f64
        ) = operators::product(out, left, right, alpha, Some((beta, addend)));
        aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu(
            q: &Tensor, k: &Tensor, v: &Tensor, dropout: f64, causal: i32, mask: OptionalTensor,
            scale: Option<&f64>, out: NewTensor, log_sums: NewTensor
        ) = operators::flash_attention(q, k, v, dropout, causal, mask, scale, out, log_sums);

        aoti_torch_empty_strided(
            rank: i64, sizes: DimsPointer, strides: DimsPointer, dtype: i32, device: i32,
            _index: i32, out: NewTensor
        ) = tensors::empty_strided(rank, sizes, strides, dtype, device, out);
        aoti_torch_create_tensor_from_blob(
            data: *mut u8, rank: i64, sizes: DimsPointer, strides: DimsPointer, offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor
        ) = tensors::from_blob(
            Blob { data, rank, sizes, strides, offset, dtype, device }, LAYOUT_STRIDED, out
        );
        aoti_torch_create_tensor_from_blob_v2(
            data: *mut u8, rank: i64, sizes: DimsPointer, strides: DimsPointer, offset: i64,
            dtype: i32, device: i32, _index: i32, out: NewTensor, layout: i32,
            _metadata: *const c_void, _metadata_len: i64
        ) = tensors::from_blob(
            Blob { data, rank, sizes, strides, offset, dtype, device }, layout, out
        );
        aoti_torch__reinterpret_tensor(
            tensor: &Tensor, rank: i64, sizes: DimsPointer, strides: DimsPointer, skip: isize,
            out: NewTensor
        ) = tensors::reinterpret(tensor, rank, sizes, strides, skip, out);
        aoti_torch_new_tensor_handle(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.clone().into());
        aoti_torch_clone(tensor: &Tensor, out: NewTensor) = out.set(tensor.copy_dense()?.into());
        aoti_torch_clone_preserve_strides(tensor: &Tensor, out: NewTensor) =
            out.set(tensor.copy_with_strides()?.into());

        aoti_torch_is_defined(_tensor: &Tensor, out: Out<bool>) = out.set(true);
        aoti_torch_get_data_ptr(tensor: &Tensor, out: Out<*mut u8>) = out.set(tensor.data());
        aoti_torch_get_dtype(tensor: &Tensor, out: Out<i32>) = out.set(tensor.dtype().code());
        aoti_torch_get_device_type(_tensor: &Tensor, out: Out<i32>) = out.set(DEVICE_CPU);
        aoti_torch_get_dim(tensor: &Tensor, out: Out<usize>) = out.set(tensor.sizes().len());
        aoti_torch_get_numel(tensor: &Tensor, out: Out<usize>) = out.set(tensor.numel());
        aoti_torch_get_sizes(tensor: &Tensor, out: Out<*const usize>) =
            out.set(tensor.sizes().as_ptr());
        aoti_torch_get_strides(tensor: &Tensor, out: Out<*const usize>) =
            out.set(tensor.strides().as_ptr());
        aoti_torch_get_size(tensor: &Tensor, dimension: isize, out: Out<usize>) =
            tensors::of_dimension(tensor.sizes(), dimension, out);
        aoti_torch_get_stride(tensor: &Tensor, dimension: isize, out: Out<usize>) =
            tensors::of_dimension(tensor.strides(), dimension, out);
        aoti_torch_get_storage_offset(tensor: &Tensor, out: Out<usize>) = out.set(tensor.offset());
        aoti_torch_get_storage_size(tensor: &Tensor, out: Out<usize>) =
            out.set(tensor.storage().len());
    }

    returning a code {
        aoti_torch_device_type_cpu = DEVICE_CPU;
        aoti_torch_device_type_cuda = DEVICE_CUDA;
        aoti_torch_layout_strided = LAYOUT_STRIDED;
        aoti_torch_dtype_bool = DType::Bool.code();
        aoti_torch_dtype_uint8 = DType::U8.code();
        aoti_torch_dtype_int8 = DType::I8.code();
        aoti_torch_dtype_int16 = DType::I16.code();
        aoti_torch_dtype_int32 = DType::I32.code();
        aoti_torch_dtype_int64 = DType::I64.code();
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

extern "C" fn code<const CODE: i32>() -> i32 {
    CODE
}

/// It must always succeed, since its callers are destructors that throw otherwise.
extern "C" fn delete_tensor(_handle: Option<Box<Tensor>>) -> i32 {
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
