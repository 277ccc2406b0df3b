//! The entry points of one cuBLAS library. cudarc's own loader knows only one major version.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;
use std::path::{Path, PathBuf};

use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasGemmAlgo_t as Algorithm,
    cublasOperation_t as Operation, cublasStatus_t, cudaDataType as Kind, cudaStream_t,
    libraryPropertyType,
};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::Error;

pub(super) type Handle = sys::cublasHandle_t;
pub(super) type Status = c_uint;
type Input = *const c_void;
type GetProperty = unsafe extern "C" fn(libraryPropertyType, *mut c_int) -> Status;

/// Why a library was not taken.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    /// The dynamic linker's own words are the source.
    #[error("{}", std::error::Error::source(.0).unwrap_or(.0))]
    Unlinkable(#[from] libloading::Error),
    #[error("{0}")]
    Unsuitable(String),
    #[error(transparent)]
    Failed(#[from] Error),
}

macro_rules! cublas_calls {
    ($($field:ident = $name:ident($($type:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct Api {
            /// Major, minor and patch.
            pub version: [c_int; 3],
            describe: unsafe extern "C" fn(Status) -> *const c_char,
            $(pub $field: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        impl Api {
            fn find(library: &Library) -> Result<Self, libloading::Error> {
                $(const _: unsafe fn($($type),*) -> cublasStatus_t = sys::$name;)*
                // SAFETY: the lines above prove the types, and `open` keeps the library loaded.
                unsafe {
                    Ok(Self {
                        version: [0; 3],
                        describe: *library.get("cublasGetStatusString")?,
                        $($field: *library.get(stringify!($name))?,)*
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
    set_workspace = cublasSetWorkspace_v2(Handle, *mut c_void, usize);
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
    /// A library that does not suit is closed again, so that the next one is not linked to its
    /// cuBLASLt.
    pub fn open(path: &Path, suits: impl Fn((c_int, c_int)) -> bool) -> Result<Self, Rejection> {
        // SAFETY: the initializers of cuBLAS ask nothing of the caller.
        let open = |path: &Path| unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL) };
        // Left to the dynamic linker, one in `LD_LIBRARY_PATH` could come before it.
        let sibling = lt_beside(path).map(|it| open(&it)).transpose()?;
        let library = open(path)?;
        let mut api = Self::find(&library)?;
        api.version = api.version_by(api.property)?;
        let refuse = |problem: &str| {
            let (path, [major, minor, patch]) = (path.display(), api.version);
            let reason = format!("{path} is version {major}.{minor}.{patch}, {problem}");
            Err(Rejection::Unsuitable(reason))
        };
        if !suits((api.version[0], api.version[1])) {
            return refuse("which does not suit this driver and GPU");
        }
        // SAFETY: that is its type in `cublasLt.h`.
        if let Ok(property) = unsafe { library.get::<GetProperty>("cublasLtGetProperty") }
            && let lt @ [major, minor, patch] = api.version_by(*property)?
            && lt != api.version
        {
            return refuse(&format!("and is linked to cuBLASLt {major}.{minor}.{patch}"));
        }
        // They hold a copy of the CUDA runtime, whose exit handlers must stay loaded.
        mem::forget((sibling, library));
        Ok(api)
    }

    fn version_by(&self, property: GetProperty) -> Result<[c_int; 3], Error> {
        use libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
        let mut version = [0; 3];
        for (number, which) in version.iter_mut().zip([MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL]) {
            // SAFETY: the call only writes the number.
            self.check("cublasGetProperty", unsafe { property(which, number) })?;
        }
        Ok(version)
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

/// The cuBLASLt that was installed with the cuBLAS at `path`. A bare name has no folder to look in.
fn lt_beside(path: &Path) -> Option<PathBuf> {
    path.parent().filter(|folder| !folder.as_os_str().is_empty())?;
    let sibling = |path: PathBuf| {
        let version = path.file_name()?.to_str()?.strip_prefix("libcublas.")?;
        Some(path.with_file_name(format!("libcublasLt.{version}"))).filter(|it| it.is_file())
    };
    path.canonicalize().into_iter().chain([path.into()]).find_map(sibling)
}
