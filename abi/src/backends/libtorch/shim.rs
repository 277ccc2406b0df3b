//! Our tensors as libtorch's, and back, through its C interface.

use std::{ptr, slice};

use aotload_tensor::{DEVICE_CUDA, Dims, Storage, extent};
use libloading::os::unix::Library;

use crate::backend::{Get, Handle, LAYOUT_STRIDED, Opaque};
use crate::system::function;
use crate::{Account, DType, Error, Gpu, Tensor};

type HasFlag = unsafe extern "C" fn(Handle) -> bool;

/// `is_conj`, `is_neg` and `_is_zerotensor`, which the C interface lacks. A handle is a `Tensor*`.
const LAZY_FLAGS: [&str; 3] = [
    "_ZN2at6native7is_conjERKNS_6TensorE",
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZN2at6native14_is_zerotensorERKNS_6TensorE",
];

macro_rules! shim {
    ($($name:ident: $type:ty,)*) => {
        pub(super) struct Shim {
            lazy_flags: Vec<HasFlag>,
            $(pub $name: $type,)*
        }

        impl Shim {
            pub fn find(library: &Library) -> Result<Self, Error> {
                // SAFETY: these are the types in torch's headers, and it is never unloaded.
                unsafe {
                    let lazy_flags = LAZY_FLAGS.iter().map(|name| function(library, name));
                    Ok(Self {
                        lazy_flags: lazy_flags.collect::<Result<_, _>>()?,
                        $($name: function(library, concat!("aoti_torch_", stringify!($name)))?,)*
                    })
                }
            }
        }
    };
}

shim! {
    create_tensor_from_blob_v2: unsafe extern "C" fn(
        *mut u8, usize, *const usize, *const usize, i64, i32, i32, i32, *mut Handle, i32,
        *const u8, usize
    ) -> i32,
    delete_tensor_object: unsafe extern "C" fn(Handle) -> i32,
    assign_tensors: unsafe extern "C" fn(Handle, Handle) -> i32,
    assign_tensors_out: Get<Handle>,
    clone: Get<Handle>,
    _reinterpret_tensor:
        unsafe extern "C" fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> i32,
    get_data_ptr: Get<*mut u8>,
    get_dtype: Get<i32>,
    get_device_type: Get<i32>,
    get_dim: Get<usize>,
    get_sizes: Get<*const usize>,
    get_strides: Get<*const usize>,
    get_storage_size: Get<usize>,
    get_storage_offset: Get<usize>,
}

/// libtorch prints the reason itself.
pub(super) fn check(status: i32, what: &str) -> Result<(), Error> {
    if status == 0 { Ok(()) } else { Err(Error::Artifact(format!("libtorch could not {what}"))) }
}

/// # Safety
/// The handle must be live.
pub(super) unsafe fn get<T: Default>(getter: Get<T>, handle: Handle) -> Result<T, Error> {
    let mut value = T::default();
    // SAFETY: the caller's promise.
    check(unsafe { getter(handle, &mut value) }, "read a tensor").map(|()| value)
}

impl Shim {
    /// A handle that borrows the tensor's bytes.
    pub fn view_of(
        &self,
        tensor: &Tensor,
        opaque: Option<Opaque>,
        gpu: Option<&Gpu>,
    ) -> Result<Handle, Error> {
        let Opaque { layout, metadata } =
            opaque.unwrap_or(Opaque { layout: LAYOUT_STRIDED, metadata: &[] });
        let data = if tensor.numel() == 0 { ptr::null_mut() } else { tensor.data() };
        let (sizes, strides, mut handle) = (tensor.sizes(), tensor.strides(), ptr::null_mut());
        let (device, index) =
            (tensor.storage().device_type(), gpu.map_or(0, |it| it.facts().index));
        // libtorch asks the runtime which device the address is on.
        let _current = gpu.map(|gpu| gpu.stream().enter()).transpose()?;
        // SAFETY: each array has its length, and the call reads no element.
        let status = unsafe {
            (self.create_tensor_from_blob_v2)(
                data,
                sizes.len(),
                sizes.as_ptr(),
                strides.as_ptr(),
                0,
                tensor.dtype().code(),
                device,
                index as i32,
                &mut handle,
                layout,
                metadata.as_ptr(),
                metadata.len(),
            )
        };
        check(status, "make a tensor").map(|()| handle)
    }

    /// A dense copy of its values. A lazy tensor's bytes are not its values until it is cloned.
    ///
    /// # Safety
    /// The handle must be live.
    pub unsafe fn copy_of(&self, handle: Handle, gpu: Option<&Gpu>) -> Result<Tensor, Error> {
        // SAFETY: the caller's promise. The clone is ours, and is deleted after its last use.
        unsafe {
            let copy = |handle| {
                let copy = self.borrow(handle, gpu)?.copy_dense(Account::NONE)?;
                gpu.map_or(Ok(()), Gpu::finish)?;
                Ok(copy)
            };
            if !self.lazy_flags.iter().any(|has_flag| has_flag(handle)) {
                return copy(handle);
            }
            // libtorch would clone it on a stream that ours does not wait for.
            if get(self.get_device_type, handle)? == DEVICE_CUDA {
                let what = "a GPU result that is a lazy conjugate or negation (return its clone)";
                return Err(Error::Unsupported(what.into()));
            }
            let clone = get(self.clone, handle)?;
            let copy = copy(clone);
            (self.delete_tensor_object)(clone);
            copy
        }
    }

    /// # Safety
    /// The handle must stay live for as long as the result.
    pub unsafe fn borrow(&self, handle: Handle, gpu: Option<&Gpu>) -> Result<Tensor, Error> {
        // SAFETY: the caller's promise. Each array has a value for each dimension.
        unsafe {
            let dims = |getter| match get(self.get_dim, handle)? {
                0 => Ok::<_, Error>(Dims::new()),
                rank => Ok(slice::from_raw_parts(get(getter, handle)?, rank).into()),
            };
            let (sizes, strides) = (dims(self.get_sizes)?, dims(self.get_strides)?);
            let dtype = DType::from_code(get(self.get_dtype, handle)?)?;
            let on_gpu = get(self.get_device_type, handle)? == DEVICE_CUDA;
            let pool = gpu.filter(|_| on_gpu).map(|gpu| gpu.pool.clone());
            if on_gpu && pool.is_none() {
                return Err(Error::Unsupported("a GPU result of a CPU artifact".into()));
            }
            let before = get(self.get_storage_offset, handle)?.saturating_mul(dtype.size());
            let len = extent(dtype, &sizes, &strides, 0)?
                .min(get(self.get_storage_size, handle)?.saturating_sub(before));
            let storage = Storage::borrow(pool, get(self.get_data_ptr, handle)?, len);
            Ok(Tensor::over(storage, dtype, sizes, strides, 0))
        }
    }
}
