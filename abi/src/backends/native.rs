//! The native backend: our own tensors, operators and threads.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::backend::{Backend, Handle, Opaque};
use crate::host::table::cuda_operators::kernels_of;
use crate::host::{openmp, sleef, table};
use crate::{Error, Gpu, KernelFile, Tensor};

/// The handles that the artifact leaks are freed with it.
#[derive(Default)]
pub struct Native {
    needs_libgomp: bool,
    handles: RefCell<HashSet<*mut Tensor>>,
}

impl Native {
    /// For an artifact with these imports.
    pub fn new<'a>(imports: impl Iterator<Item = &'a str>) -> Self {
        Self { needs_libgomp: openmp::needs_libgomp(imports), handles: RefCell::default() }
    }

    /// Whether it has the function called `symbol`.
    pub fn supplies(symbol: &str) -> bool {
        Self::find(symbol).is_some()
    }

    /// The kernels that an artifact with these imports needs. `None` if it calls no operator on a
    /// GPU, and so needs no cuBLAS either.
    pub fn gpu_kernels<'a>(imports: impl Iterator<Item = &'a str>) -> Option<Vec<KernelFile>> {
        let needs = Vec::from_iter(imports.filter_map(kernels_of));
        let is_new = |&(at, file): &(usize, &Option<KernelFile>)| !needs[..at].contains(file);
        let files = needs.iter().enumerate().filter(is_new).filter_map(|(_, file)| *file);
        Some(files.collect()).filter(|_| !needs.is_empty())
    }

    pub(super) fn find(symbol: &str) -> Option<*const ()> {
        table::find(symbol).or_else(|| sleef::find(symbol))
    }

    fn remove(&self, handle: *mut Tensor) -> Option<Tensor> {
        let was_given = self.handles.borrow_mut().remove(&handle);
        // SAFETY: `give` made it from a box, and it has just left the set for good.
        was_given.then(|| *unsafe { Box::from_raw(handle) })
    }
}

impl Backend for Native {
    fn bind(&self, symbol: &str, _is_torchs: bool) -> Option<*const ()> {
        Self::find(symbol).or(openmp::find(symbol).filter(|_| !self.needs_libgomp))
    }

    fn give(&self, tensor: Tensor, _: Option<Opaque>, _: Option<&Gpu>) -> Result<Handle, Error> {
        let handle = Box::into_raw(Box::new(tensor));
        self.handles.borrow_mut().insert(handle);
        Ok(handle.cast())
    }

    unsafe fn take(&self, handle: Handle, _: Option<&Gpu>) -> Result<Option<Tensor>, Error> {
        Ok(self.remove(handle.cast()))
    }

    unsafe fn discard(&self, handle: Handle) {
        self.remove(handle.cast());
    }

    fn can_be_captured(&self) -> bool {
        true
    }

    fn uses_libgomp(&self) -> bool {
        self.needs_libgomp
    }

    fn live_handles(&self) -> usize {
        self.handles.borrow().len()
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        let leaked = Vec::from_iter(self.handles.get_mut().iter().copied());
        leaked.into_iter().for_each(|handle| drop(self.remove(handle)));
    }
}
