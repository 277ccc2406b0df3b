//! An artifact's GPU code. We own the modules, since before torch 2.16 it never unloads them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUmodule;

use crate::Error;
use crate::Stream;

/// Loaded cubins, which are unloaded when this is dropped.
pub struct Modules {
    stream: Arc<Stream>,
    loaded: RefCell<Vec<CUmodule>>,
    by_file_name: HashMap<Vec<u8>, CUmodule>,
}

impl Modules {
    pub(crate) fn new(stream: Arc<Stream>) -> Self {
        Self { stream, loaded: RefCell::default(), by_file_name: HashMap::new() }
    }

    /// Has the driver load a kernel's code.
    ///
    /// # Safety
    /// `image` must be a whole cubin or fatbin: the driver is not told its length.
    pub unsafe fn load(&self, image: *const c_void) -> Result<CUmodule, Error> {
        let _current = self.stream.enter()?;
        let mut module = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe { self.stream.driver().cuModuleLoadData(&mut module, image) }?;
        self.loaded.borrow_mut().push(module);
        Ok(module)
    }

    /// # Safety
    /// As for [`Modules::load`].
    pub(crate) unsafe fn preload(
        &mut self,
        name: Option<&[u8]>,
        image: &[u8],
    ) -> Result<(), Error> {
        // In a package it can lie at any address, and the driver reads its headers in place.
        let mut aligned = vec![0u64; image.len() / 8 + 1];
        // SAFETY: the new buffer is longer than the image, for which the caller vouches.
        let module = unsafe {
            ptr::copy_nonoverlapping(image.as_ptr(), aligned.as_mut_ptr().cast(), image.len());
            self.load(aligned.as_ptr().cast())
        }?;
        if let Some(name) = name {
            self.by_file_name.insert(name.into(), module);
        } else {
            let last = self.loaded.get_mut().len() - 1;
            self.unload_from(last);
        }
        Ok(())
    }

    /// The module for a path of the exporting machine.
    pub fn at_path(&self, path: &[u8]) -> Option<CUmodule> {
        self.by_file_name.get(path.rsplit(|&byte| byte == b'/').next()?).copied()
    }

    fn unload_from(&self, first: usize) {
        let modules = self.loaded.borrow_mut().split_off(first);
        self.stream.release(|driver| {
            // SAFETY: each is ours, and `release` waits until none of its kernels is queued.
            let outcomes =
                modules.into_iter().map(|module| unsafe { driver.cuModuleUnload(module) });
            outcomes.reduce(Result::and).unwrap_or(Ok(()))
        });
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.unload_from(0);
    }
}
