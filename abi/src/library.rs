//! An artifact's code, opened, and the entry points that it exports.

use std::ffi::{c_char, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;

use aotload_team::ForkDelay;
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::backend::Handle;
use crate::host::Loading;
use crate::system::{Name, function};
use crate::{Error, Gpu, Host};

pub(crate) type GetCount = unsafe extern "C" fn(Handle, *mut usize) -> i32;
pub(crate) type GetItem<T> = unsafe extern "C" fn(Handle, usize, *mut T) -> i32;

macro_rules! container_api {
    (
        $($field:ident = $suffix:literal: $type:ty;)*
        ; from later versions { $($later:ident = $later_suffix:literal: $later_type:ty;)* }
    ) => {
        /// The calls that an artifact exports.
        pub(crate) struct Api {
            $(pub $field: $type,)*
            $(pub $later: Option<$later_type>,)*
        }

        impl Api {
            fn find(library: &unix::Library) -> Result<Self, Error> {
                // SAFETY: these are the types in torch's `aoti_runtime/interface.h`, and a
                // `Library` keeps the functions loaded.
                unsafe {
                    Ok(Self {
                        $($field: function(library, concat!("AOTInductorModel", $suffix))?,)*
                        $($later: function(library, concat!("AOTInductorModel", $later_suffix)).ok(),)*
                    })
                }
            }
        }
    };
}

container_api! {
    create = "ContainerCreateWithDevice":
        unsafe extern "C" fn(*mut Handle, usize, *const c_char, *const c_char) -> i32;
    delete = "ContainerDelete": unsafe extern "C" fn(Handle) -> i32;
    run = "ContainerRun":
        unsafe extern "C" fn(Handle, *mut Handle, usize, *mut Handle, usize, Handle, Handle) -> i32;
    fold_constants = "ContainerRunConstantFolding":
        unsafe extern "C" fn(Handle, bool, Handle, Handle) -> i32;
    update_constants = "ContainerUpdateConstantBuffer":
        unsafe extern "C" fn(Handle, *const c_void, bool, bool) -> i32;
    call_spec = "ContainerGetCallSpec": unsafe extern "C" fn(Handle, *mut Name, *mut Name) -> i32;
    input_count = "ContainerGetNumInputs": GetCount;
    input_name = "ContainerGetInputName": GetItem<Name>;
    output_count = "ContainerGetNumOutputs": GetCount;
    output_name = "ContainerGetOutputName": GetItem<Name>;
    constant_count = "ContainerGetNumConstants": GetCount;
    constant_key = "ContainerGetConstantName": GetItem<Name>;
    constant_name = "ContainerGetConstantOriginalFQN": GetItem<Name>;
    constant_is_folded = "ContainerGetConstantFromFolded": GetItem<bool>;
    create_bare = "Create": unsafe extern "C" fn(*mut Handle, *const c_void) -> i32;
    run_bare = "Run": unsafe extern "C" fn(Handle, *mut Handle, *mut Handle) -> i32;
    delete_bare = "Delete": unsafe extern "C" fn(Handle) -> i32;

    ; from later versions {
        constant_kind = "ContainerGetConstantType": GetItem<i32>;
        constant_len = "ContainerGetConstantDataSize": GetItem<usize>;
        load_blob = "UpdateConstantsFromBlob": unsafe extern "C" fn(Handle, *const u8) -> i32;
    }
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
        let code = host.enter(|| {
            let _delay = ForkDelay::begin();
            // SAFETY: the caller vouches for the code.
            unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        })?;
        let image = Image { code: ManuallyDrop::new(code), host };
        let api = Api::find(&image.code)?;
        if let Some(recorder) = &image.host.recorder {
            let mut info = MaybeUninit::zeroed();
            // SAFETY: the function is the image's, and zeros are a valid result too.
            let start = unsafe {
                libc::dladdr(api.run as *const c_void, info.as_mut_ptr());
                info.assume_init().dli_fbase
            };
            recorder.borrow_mut().image = start.expose_provenance();
        }
        Ok(Self { api, image })
    }

    /// The device of a CUDA artifact.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.host().gpu()
    }

    pub(crate) fn host(&self) -> &Host {
        &self.image.host
    }

    /// A new container, which has loaded whatever constants the artifact holds.
    pub(crate) fn create(&self, addresses: Vec<*mut u8>) -> Result<(Handle, Loading), Error> {
        let (host, mut handle) = (self.host(), ptr::null_mut());
        let device = if host.settings.is_cuda { c"cuda" } else { c"cpu" };
        let mut loading = Loading::new(host.settings.weights, addresses);
        // SAFETY: one model instance, a C string, and no folder of GPU kernels.
        let create = || unsafe { (self.api.create)(&mut handle, 1, device.as_ptr(), ptr::null()) };
        host.call_loading(&mut loading, create)?;
        if let Some(load) = self.api.load_blob.filter(|_| host.settings.weights_are_blob) {
            // SAFETY: the handle is live, and the blob is as long as the artifact says.
            let load = || unsafe { load(handle, host.settings.weights.cast()) };
            host.call_loading(&mut loading, load).inspect_err(|_| self.delete(handle))?;
        }
        Ok((handle, loading))
    }

    pub(crate) fn delete(&self, handle: Handle) {
        // SAFETY: our callers pass a handle from `create`, and do not use it again.
        let delete = || self.host().call(|| unsafe { (self.api.delete)(handle) });
        match self.gpu() {
            Some(gpu) => gpu.stream().release(|_| match delete() {
                Err(Error::Gpu(error)) => Err(error),
                _ => Ok(()),
            }),
            None => drop(delete()),
        }
    }

    /// One value for each input, output or constant of a live container.
    pub(crate) fn list<T: Default>(
        &self,
        handle: Handle,
        count: GetCount,
        item: GetItem<T>,
    ) -> Result<Vec<T>, Error> {
        let mut values = Vec::new();
        self.host().call(|| {
            let mut len = 0;
            // SAFETY: our callers pass a live handle.
            let status = unsafe { count(handle, &mut len) };
            values.resize_with(len, T::default);
            // SAFETY: as above, and the index is in range.
            let get = |(index, value): (usize, &mut T)| unsafe { item(handle, index, value) };
            values.iter_mut().enumerate().map(get).fold(status, |all, one| all | one)
        })?;
        Ok(values)
    }

    /// [`Library::list`] for the constants that are stored, as opposed to folded from others.
    pub(crate) fn stored<T: Default>(
        &self,
        handle: Handle,
        item: GetItem<T>,
    ) -> Result<Vec<T>, Error> {
        let values = self.list(handle, self.api.constant_count, item)?.into_iter();
        Ok(values.zip(self.folded(handle)?).filter(|(_, folded)| !folded).map(|it| it.0).collect())
    }

    pub(crate) fn folded(&self, handle: Handle) -> Result<Vec<bool>, Error> {
        self.list(handle, self.api.constant_count, self.api.constant_is_folded)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _delay = ForkDelay::begin();
        // Its destructors call host functions too.
        // SAFETY: the field is not used again.
        self.host.enter(|| unsafe { ManuallyDrop::drop(&mut self.code) });
    }
}
