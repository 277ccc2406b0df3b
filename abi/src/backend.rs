//! What differs with whoever supplies an artifact's tensors and operators.

use std::ffi::c_void;

use crate::system::OpenMp;
use crate::{Account, Error, Gpu, Tensor};

/// An `AtenTensorHandle`, or a handle of a container or a model.
pub type Handle = *mut c_void;

/// A function of torch's C interface that gives one fact about a tensor.
pub(crate) type Get<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

pub(crate) const LAYOUT_STRIDED: i32 = 0;
pub(crate) const LAYOUT_MKLDNN: i32 = 3;

/// A layout of oneDNN's.
#[derive(Clone, Copy)]
pub struct Opaque<'a> {
    pub layout: i32,
    pub metadata: &'a [u8],
}

/// Stands behind the functions that one artifact imports.
pub trait Backend {
    /// What the artifact gets for `symbol`, or `None` to leave it to the dynamic linker.
    /// `is_torchs` says that the system's libraries will not have it.
    fn bind(&self, symbol: &str, is_torchs: bool) -> Option<*const ()>;

    /// Whether the artifact must keep its dependency on this library of torch's.
    fn keeps_dependency(&self, _library: &str) -> bool {
        false
    }

    /// A handle for the artifact to own. The caller must keep `tensor` for as long.
    fn give(
        &self,
        tensor: Tensor,
        opaque: Option<Opaque>,
        gpu: Option<&Gpu>,
    ) -> Result<Handle, Error>;

    /// The values of a handle that the artifact gives up, or `None` if it is null.
    ///
    /// # Safety
    /// It must be null or live, and is not used again.
    unsafe fn take(&self, handle: Handle, gpu: Option<&Gpu>) -> Result<Option<Tensor>, Error>;

    /// Frees a handle that the artifact gives up.
    ///
    /// # Safety
    /// As for [`Backend::take`].
    unsafe fn discard(&self, handle: Handle);

    /// How many handles the artifact holds, if we keep count of them.
    fn live_handles(&self) -> usize {
        0
    }

    /// Whether its GPU work can go into a CUDA graph, for which all its memory must be our pool's.
    fn can_be_captured(&self) -> bool {
        false
    }

    /// Whether its calls use libgomp's threads.
    fn uses_libgomp(&self) -> bool {
        false
    }

    /// The OpenMP that its kernels run on, if that is not the system's.
    fn openmp(&self) -> Option<&OpenMp> {
        None
    }

    /// Starts a trial, in a process that will end with it: the tensors that the backend allocates
    /// outside the model's account are to be fenced too. Those `given` are left where they are.
    fn fence_own_tensors(&self, _given: Vec<Tensor>) {}

    /// Called before a kernel gets the address of a tensor that may be one of those.
    ///
    /// # Safety
    /// The handle must be live.
    unsafe fn before_use(&self, _handle: Handle, _account: &Account) -> Result<(), Error> {
        Ok(())
    }

    /// Seeds the generator of random numbers, if it has its own.
    fn seed(&self, _seed: u64) {}

    /// Announces a run with this many inputs.
    fn expect_inputs(&self, _count: usize) {}

    /// Whether the artifact may now call this host function, outside a load of its constants.
    fn allows(&self, _function: &str) -> bool {
        true
    }

    /// Runs an operator that has no C entry, by its number in the export's list.
    ///
    /// # Safety
    /// The handles must be live.
    unsafe fn call_node(
        &self,
        _node: i32,
        _ints: &[i64],
        _tensors: &[Handle],
    ) -> Result<(), Error> {
        Err(Error::Unsupported("an operator with no C entry".into()))
    }
}
