//! An artifact's code, opened, and the entry points that it exports.

use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::system::function;
use crate::{Error, Gpu, Host, Tensor};

pub(crate) type Handle = *mut c_void;
pub(crate) type TensorHandle = *mut Tensor;
pub(crate) type GetCount = unsafe extern "C" fn(Handle, *mut usize) -> i32;
pub(crate) type GetItem<T> = unsafe extern "C" fn(Handle, usize, *mut T) -> i32;

macro_rules! container_api {
    ($($field:ident = $suffix:literal: $type:ty;)*) => {
        /// The container calls that every supported torch version has.
        pub(crate) struct Api {
            $(pub $field: $type,)*
        }

        impl Api {
            fn find(library: &unix::Library) -> Result<Self, Error> {
                // SAFETY: these are the types in torch's `aoti_runtime/interface.h`, and a
                // `Library` keeps the functions loaded.
                unsafe {
                    Ok(Self {
                        $($field: function(library, concat!("AOTInductorModelContainer", $suffix))?,)*
                    })
                }
            }
        }
    };
}

container_api! {
    create = "CreateWithDevice":
        unsafe extern "C" fn(*mut Handle, usize, *const c_char, *const c_char) -> i32;
    delete = "Delete": unsafe extern "C" fn(Handle) -> i32;
    run = "Run": unsafe extern "C" fn(
        Handle, *mut TensorHandle, usize, *mut TensorHandle, usize, Handle, Handle
    ) -> i32;
    fold_constants = "RunConstantFolding": unsafe extern "C" fn(Handle, bool, Handle, Handle) -> i32;
    input_count = "GetNumInputs": GetCount;
    input_name = "GetInputName": GetItem<*const c_char>;
    output_count = "GetNumOutputs": GetCount;
    output_name = "GetOutputName": GetItem<*const c_char>;
    constant_count = "GetNumConstants": GetCount;
    constant_name = "GetConstantOriginalFQN": GetItem<*const c_char>;
    constant_kind = "GetConstantType": GetItem<i32>;
    constant_is_folded = "GetConstantFromFolded": GetItem<bool>;
}

/// An artifact's code in this process, with the host that its imports are bound to.
pub struct Library {
    pub(crate) api: Api,
    image: Image,
}

struct Image {
    code: ManuallyDrop<unix::Library>,
    host: Host,
}

impl Library {
    /// Opens the shared object at `path`, which runs its constructors.
    ///
    /// # Safety
    /// It must be a sound AOTInductor artifact, with its imports bound by [`Host::binding`] of
    /// this host. The weights in the host's settings must stay mapped and writable until the
    /// library is dropped.
    pub unsafe fn open(path: &str, host: Host) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the code.
        let code =
            host.enter(|| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) })?;
        let image = Image { code: ManuallyDrop::new(code), host };
        Ok(Self { api: Api::find(&image.code)?, image })
    }

    /// The device of a CUDA artifact.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.host().gpu()
    }

    pub(crate) fn host(&self) -> &Host {
        &self.image.host
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // Its destructors call host functions too.
        // SAFETY: the field is not used again.
        self.host.enter(|| unsafe { ManuallyDrop::drop(&mut self.code) });
    }
}
