//! The native backend: our own tensors, operators and threads.

use std::cell::RefCell;

use aotload_tensor::{Blocking, Storage};
use rustc_hash::FxHashSet;

use crate::backend::{Backend, Handle, Opaque};
use crate::host::table::cuda_operators::kernels_of;
use crate::host::table::proxied;
use crate::host::{aten, failure, openmp, sleef, table};
use crate::nodes::{ProxyNodes, mismatch};
use crate::{Error, Gpu, KernelFile, Tensor};

/// The handles that the artifact leaks are freed with it.
#[derive(Default)]
pub struct Native {
    needs_libgomp: bool,
    nodes: Option<ProxyNodes>,
    handles: RefCell<FxHashSet<*mut Tensor>>,
}

impl Native {
    /// For an artifact with these imports.
    pub fn new<'a>(imports: impl Iterator<Item = &'a str>, nodes: Option<ProxyNodes>) -> Self {
        Self { needs_libgomp: openmp::needs_libgomp(imports), nodes, handles: RefCell::default() }
    }

    /// The operators among these that it lacks on the CPU, or lacks with their arguments.
    pub fn lacking_operators(nodes: &ProxyNodes) -> impl Iterator<Item = &str> {
        // The strides that torch gives such a solution depend on a mark that our conjugates lack.
        let conjugates = nodes.operators().any(|it| it == "aten::_conj");
        let is_unsure = move |name: &str| conjugates && name == "aten::linalg_solve_triangular";
        nodes
            .iter()
            .filter(move |it| !proxied::takes(it) || is_unsure(&it.target))
            .map(|it| &*it.target)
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
        let proxy = (symbol == failure::PROXY).then_some(failure::proxy as *const ());
        proxy
            .or_else(|| table::find(symbol))
            .or_else(|| sleef::find(symbol))
            .or_else(|| aten::find(symbol))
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

    fn give(
        &self,
        mut tensor: Tensor,
        opaque: Option<Opaque>,
        _: Option<&Gpu>,
    ) -> Result<Handle, Error> {
        if let Some(opaque) = opaque {
            let (dtype, sizes) = (tensor.dtype(), tensor.sizes());
            let blocking = Blocking::read(opaque.metadata, dtype, sizes);
            let blocking =
                blocking.ok_or_else(|| Error::Unsupported("this packed layout".into()))?;
            // SAFETY: it is a constant, and the survey has found that many bytes at its place.
            let storage = unsafe { Storage::packed(tensor.data(), blocking) };
            tensor = Tensor::over(storage, dtype, sizes.into(), tensor.strides().into(), 0);
        }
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

    unsafe fn call_node(&self, node: i32, ints: &[i64], tensors: &[Handle]) -> Result<(), Error> {
        let node = self.nodes.as_ref().ok_or_else(mismatch)?.get(node)?;
        // SAFETY: the handles are live, and so boxes of ours. These end before any is written.
        let given = Vec::from_iter(tensors.iter().map(|it| unsafe { &*it.cast::<Tensor>() }));
        let (results, left) = proxied::call(node, ints, &given)?;
        if results.len() != left {
            return Err(mismatch());
        }
        for (&handle, result) in tensors[tensors.len() - left..].iter().zip(results) {
            // SAFETY: as above, and the artifact has made these handles for the results.
            drop(unsafe { handle.cast::<Tensor>().replace(result) });
        }
        Ok(())
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        let leaked = Vec::from_iter(self.handles.get_mut().iter().copied());
        leaked.into_iter().for_each(|handle| drop(self.remove(handle)));
    }
}
