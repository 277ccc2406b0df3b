//! The entry points of one cuBLAS library. cudarc's own loader knows only one major version.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;

use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasGemmAlgo_t as Algorithm,
    cublasOperation_t as Operation, cublasStatus_t, cudaDataType as Kind, cudaStream_t,
    libraryPropertyType,
};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::Error;
use crate::system::function;

pub(super) type Handle = sys::cublasHandle_t;
type Status = c_uint;
type Input = *const c_void;

macro_rules! cublas_calls {
    ($($field:ident = $name:ident($($type:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub(super) struct Api {
            /// Major and minor.
            pub version: (c_int, c_int),
            describe: unsafe extern "C" fn(Status) -> *const c_char,
            $(pub $field: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        impl Api {
            fn find(library: &Library) -> Result<Self, Error> {
                $(const _: unsafe fn($($type),*) -> cublasStatus_t = sys::$name;)*
                // SAFETY: the lines above prove the types, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        version: (0, 0),
                        describe: function(library, "cublasGetStatusString")?,
                        $($field: function(library, stringify!($name))?,)*
                    })
                }
            }
        }
    };
}

cublas_calls! {
    property = cublasGetProperty(libraryPropertyType, *mut c_int);
    create = cublasCreate_v2(*mut Handle);
    destroy = cublasDestroy_v2(Handle);
    set_stream = cublasSetStream_v2(Handle, cudaStream_t);
    gemm = cublasGemmEx(
        Handle, Operation, Operation, c_int, c_int, c_int, Input, Input, Kind, c_int,
        Input, Kind, c_int, Input, *mut c_void, Kind, c_int, Compute, Algorithm
    );
    batched_gemm = cublasGemmStridedBatchedEx(
        Handle, Operation, Operation, c_int, c_int, c_int, Input, Input, Kind, c_int, i64,
        Input, Kind, c_int, i64, Input, *mut c_void, Kind, c_int, i64, c_int, Compute, Algorithm
    );
}

impl Api {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // It holds a copy of the CUDA runtime, whose exit handlers must stay loaded.
        let flags = RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the initializers of cuBLAS ask nothing of the caller.
        let mut api = Self::find(&unsafe { Library::open(Some(path), flags) }?)?;
        let property = |which| {
            let mut value = 0;
            // SAFETY: the call only writes the value.
            api.check("cublasGetProperty", unsafe { (api.property)(which, &mut value) })
                .map(|()| value)
        };
        api.version = (
            property(libraryPropertyType::MAJOR_VERSION)?,
            property(libraryPropertyType::MINOR_VERSION)?,
        );
        Ok(api)
    }

    pub fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::Cublas { call, text })
    }
}
