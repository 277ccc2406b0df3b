//! The calls into an artifact's model container.

mod graphs;
mod run;
mod trial;

use std::cell::RefCell;
use std::ptr;

use aotload_ops::cpu::random::Generator;
pub use graphs::CudaGraphs;
use graphs::Graphs;
pub use run::Argument;
pub use trial::{Effects, Finding};

use crate::backend::Handle;
use crate::host::Loading;
use crate::system::with_string_map;
use crate::{
    Account, ConstantRecord, Error, Gpu, Library, Offloaded, Recording, Tensor, WeightStore,
    WorkingMemory,
};

/// A model that is ready to run.
pub struct Container {
    /// `None` unless repeated calls are to become CUDA graphs.
    graphs: Option<RefCell<Graphs>>,
    library: Library,
    /// Null unless [`Container::rebuild`] has succeeded.
    handle: Handle,
    output_count: usize,
    folds: bool,
    constants: Vec<Tensor>,
    /// The indices of those that a run may change.
    buffers: Vec<usize>,
    /// Whether it changes inputs that were copied from another device, once that is known.
    writes_across: Option<bool>,
}

// SAFETY: neither the container nor its host keeps anything per thread between calls.
unsafe impl Send for Container {}

impl Container {
    /// One that cannot run until [`Container::rebuild`] has given it its constants.
    pub fn new(library: Library) -> Self {
        Self {
            graphs: None,
            writes_across: (!library.host().settings.check_inputs).then_some(false),
            library,
            handle: ptr::null_mut(),
            output_count: 0,
            folds: false,
            constants: Vec::new(),
            buffers: Vec::new(),
        }
    }

    /// Creates the artifact's container with each constant at its address, and folds constants.
    /// It caches the addresses, and older ones never fold twice, so any earlier one is replaced.
    /// After a failure, it cannot run until this has succeeded.
    ///
    /// # Safety
    /// There must be one for each record of [`Library::survey`], with the address of its first
    /// element. Its bytes must stay valid and writable for as long as the container uses them.
    pub unsafe fn rebuild(
        &mut self,
        constants: &[(&ConstantRecord, *mut u8)],
    ) -> Result<(), Error> {
        self.retire();
        let (handle, mut loading) =
            self.library.create(constants.iter().map(|it| it.1).collect())?;
        self.handle = handle;
        let mut prepare = || -> Result<(), Error> {
            if loading.tensors.len() != constants.len() {
                // SAFETY: the caller's promise.
                unsafe { self.hand_over(constants, &mut loading) }?;
            }
            let api = &self.library.api;
            self.output_count = self.library.list(handle, api.output_count, api.output_name)?.len();
            self.folds = self.library.folded(handle)?.contains(&true);
            // Left to the first run, a failure here would make the second wait for ever. On a GPU
            // it can fail with nothing to fold, of which the artifact would warn.
            if self.gpu().is_some() || self.folds {
                // SAFETY: the handle is live, and the stream is the model's.
                self.compute(|stream| unsafe {
                    (api.fold_constants)(handle, false, stream, ptr::null_mut())
                })?;
            }
            Ok(())
        };
        prepare().inspect_err(|_| self.retire())?;
        self.constants = loading.tensors;
        let may_change = |&at: &usize| {
            !constants[at].0.is_parameter && !self.constants[at].storage().is_absent()
        };
        self.buffers = (0..constants.len()).filter(may_change).collect();
        Ok(())
    }

    /// Gives a weightless artifact its constants. It copies and views them as it does in a load.
    ///
    /// # Safety
    /// As for [`Container::rebuild`].
    unsafe fn hand_over(
        &self,
        constants: &[(&ConstantRecord, *mut u8)],
        loading: &mut Loading,
    ) -> Result<(), Error> {
        let (host, api) = (self.library.host(), &self.library.api);
        // SAFETY: the caller's promise.
        let view = |&(record, first): &(&ConstantRecord, _)| unsafe { self.view(record, first) };
        let tensors = Vec::from_iter(constants.iter().map(view));
        let keys = self.library.stored(self.handle, api.constant_key)?;
        let handles: Vec<Handle> =
            tensors.iter().map(|it| host.give(it)).collect::<Result<_, _>>()?;
        let entries = Vec::from_iter(keys.iter().map(|key| key.as_c_str()).zip(handles.clone()));
        let _current = self.gpu().map(|gpu| gpu.stream().enter()).transpose()?;
        let outcome =
            with_string_map(&host.system.cxx, &entries, host.settings.has_old_strings, |map| {
                // SAFETY: the handle is live, and the map has the type that the call expects.
                host.call_loading(loading, || unsafe {
                    (api.update_constants)(self.handle, map, false, true)
                })
            });
        // On the CPU, torch 2.6 makes no tensors, and keeps these.
        if outcome.is_err() || !loading.tensors.is_empty() {
            // SAFETY: they are ours, and are not used again.
            handles.into_iter().for_each(|handle| unsafe { host.backend().discard(handle) });
        }
        loading.tensors = tensors;
        outcome
    }

    /// Deletes the container, so that nothing can run on constants that are not whole.
    pub fn retire(&mut self) {
        self.graphs.iter_mut().for_each(|graphs| graphs.get_mut().clear());
        self.constants.clear();
        if !self.handle.is_null() {
            self.library.delete(std::mem::take(&mut self.handle));
        }
    }

    /// Whom the operators ask for weights from now on.
    pub fn use_store(&mut self, store: Option<Box<dyn WeightStore>>) {
        self.library.host().store.replace(store);
        self.library.host().routers.take();
    }

    /// Says which constants are not on its GPU, before it is given their addresses.
    ///
    /// # Safety
    /// The absent ones must stay mapped for as long as it has those addresses.
    pub unsafe fn note_offloaded(&mut self, offloaded: Offloaded) {
        self.library.host().offloaded.replace(offloaded);
    }

    /// From now on, a call on a GPU that repeats becomes a CUDA graph where it can.
    pub fn use_graphs(&mut self) {
        if self.gpu().is_some() {
            self.graphs.get_or_insert_default();
        }
    }

    /// `None` unless it is on a GPU and has been told to use them.
    pub fn graphs(&self) -> Option<CudaGraphs> {
        self.graphs.as_ref().map(|graphs| graphs.borrow().report.clone())
    }

    /// Whether it computes constants from others, and so must be rebuilt when those change.
    pub fn folds(&self) -> bool {
        self.folds
    }

    /// The device of a CUDA artifact.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.library.gpu()
    }

    /// The most host memory that the model's calls may hold, with what is kept between them.
    pub fn limit_working_memory(&self, bytes: usize) {
        self.library.host().account.limit(bytes);
    }

    /// Where the native backend's random numbers come from, from now on.
    pub fn reseed(&mut self, key: u64) {
        self.library.host().random.replace(Generator::of_key(key));
    }

    /// What it has recorded since the last time, if it is being profiled.
    pub fn take_recording(&self) -> Option<Recording> {
        self.library.host().recorder.as_ref().map(|it| it.borrow_mut().take())
    }

    /// What the model's calls hold and have held.
    pub fn working_memory(&self) -> WorkingMemory {
        self.library.host().working_memory()
    }

    /// # Safety
    /// The constant's bytes must stay at `first` for as long as the result.
    unsafe fn view(&self, record: &ConstantRecord, first: *mut u8) -> Tensor {
        let pool = self.gpu().filter(|_| record.on_gpu).map(|gpu| gpu.pool.clone());
        // SAFETY: the caller's promise.
        let storage = unsafe { self.library.host().borrow(pool, first, record.bytes.len()) };
        Tensor::over(storage, record.dtype, record.sizes[..].into(), record.strides[..].into(), 0)
    }

    /// A copy on the host of what the container holds for a record of [`Library::survey`].
    pub fn read_constant(&self, index: usize) -> Result<Tensor, Error> {
        copy_on_host(self.constants.get(index).ok_or_else(retired)?)
    }

    /// The same for a constant that no container holds yet. One with no address is all zeros.
    ///
    /// # Safety
    /// `first` must be the address of its first element.
    pub unsafe fn read_at(
        &self,
        record: &ConstantRecord,
        first: Option<*mut u8>,
    ) -> Result<Tensor, Error> {
        match first {
            // SAFETY: the caller's promise.
            Some(first) => copy_on_host(&unsafe { self.view(record, first) }),
            None => Ok(Tensor::zeros(record.dtype, &record.sizes, Account::NONE)?),
        }
    }

    /// Overwrites a constant, in place.
    ///
    /// # Safety
    /// `first` must be the address of its first element, in memory that nothing else is using.
    pub unsafe fn write_at(
        &mut self,
        record: &ConstantRecord,
        first: *mut u8,
        values: &Tensor,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise, and no run is under way.
        let queued = unsafe { self.view(record, first).copy_from(values, Account::NONE) };
        let finished = self.gpu().map_or(Ok(()), Gpu::finish);
        queued?;
        Ok(finished?)
    }

    /// An error unless it has been built, and not retired since.
    pub fn check_live(&self) -> Result<(), Error> {
        if self.handle.is_null() { Err(retired()) } else { Ok(()) }
    }

    /// Makes a call that computes, giving it the stream, and waits until it has been carried out.
    /// Returns what the artifact printed.
    fn compute(&self, call: impl FnOnce(Handle) -> i32) -> Result<String, Error> {
        let host = self.library.host();
        let Some(gpu) = self.gpu() else { return host.call_quietly(|| call(ptr::null_mut())) };
        let stream = gpu.stream();
        let queued = stream
            .enter()
            .map_err(Error::from)
            .and_then(|_current| host.call_quietly(|| call(stream.handle().cast())));
        // A kernel that has faulted is the cause of whatever else went wrong.
        match gpu.finish() {
            Err(error) if error.poisons_context() || queued.is_ok() => Err(error.into()),
            _ => queued,
        }
    }
}

fn copy_on_host(constant: &Tensor) -> Result<Tensor, Error> {
    let copy = if constant.is_on_gpu() { Tensor::on_host } else { Tensor::copy_dense };
    Ok(copy(constant, Account::NONE)?)
}

fn retired() -> Error {
    Error::Invalid(
        "replacing its weights failed part of the way, so call replace_weights or load it again"
            .into(),
    )
}

impl Drop for Container {
    fn drop(&mut self) {
        self.retire();
    }
}
