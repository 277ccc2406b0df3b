//! The calls into an artifact's model container.

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::host::{self, Loading};
use crate::library::{GetCount, GetItem, Handle, TensorHandle};
use crate::{ConstantRecord, Error, Gpu, Library, Tensor, WorkingMemory};

/// torch's `ConstantType::Parameter`
const KIND_PARAMETER: i32 = 1;

/// A model that is ready to run.
pub struct Container {
    library: Library,
    handle: Handle,
    input_names: Vec<String>,
    output_names: Vec<String>,
    constants: Vec<Tensor>,
}

// SAFETY: neither the container nor its host keeps anything per thread between calls.
unsafe impl Send for Container {}

impl Library {
    /// Lists the stored constants by creating a container, whose copies are only recorded.
    /// Gives `None` if the container has constants but does not load them.
    pub fn survey(&self) -> Result<Option<Vec<ConstantRecord>>, Error> {
        let (handle, Loading { mut records, .. }) = self.create(Vec::new())?;
        let labels = self.stored_constant_labels(handle);
        self.delete(handle);
        let labels = labels?;
        let complete = labels.len() == records.len();
        for (record, (name, kind)) in records.iter_mut().zip(labels) {
            (record.name, record.is_parameter) = (name, kind == KIND_PARAMETER);
        }
        Ok(complete.then_some(records))
    }

    fn create(&self, addresses: Vec<*mut u8>) -> Result<(Handle, Loading), Error> {
        let mut handle = ptr::null_mut();
        let device = if self.gpu().is_some() { c"cuda" } else { c"cpu" };
        // SAFETY: one model instance, a C string, and no folder of GPU kernels.
        let create = || unsafe { (self.api.create)(&mut handle, 1, device.as_ptr(), ptr::null()) };
        let loading = self.host().call_loading(addresses, create)?;
        Ok((handle, loading))
    }

    fn delete(&self, handle: Handle) {
        // SAFETY: our callers pass a handle from `create`, and do not use it again.
        let delete = || self.host().call(|| unsafe { (self.api.delete)(handle) });
        match self.gpu() {
            Some(gpu) => gpu.context().release(|_| delete()),
            None => drop(delete()),
        }
    }

    /// Makes a call that computes, giving it the stream, and waits until it has been carried out.
    /// Returns what the artifact printed.
    fn compute(&self, call: impl FnOnce(Handle) -> i32) -> Result<String, Error> {
        let Some(gpu) = self.gpu() else {
            return self.host().call_quietly(|| call(ptr::null_mut()));
        };
        let context = gpu.context();
        let queued = (context.enter())
            .and_then(|_current| self.host().call_quietly(|| call(context.stream.cast())));
        // A kernel that has faulted is the cause of whatever else went wrong.
        match gpu.finish() {
            Err(error) if error.poisons_context() || queued.is_ok() => Err(error),
            _ => queued,
        }
    }

    /// One value for each input, output or constant of a live container.
    fn list<T: Default>(
        &self,
        handle: Handle,
        count: GetCount,
        item: GetItem<T>,
    ) -> Result<Vec<T>, Error> {
        let mut len = 0;
        // SAFETY: our callers pass a live handle.
        self.host().call(|| unsafe { count(handle, &mut len) })?;
        let get = |index| {
            let mut value = T::default();
            // SAFETY: as above, and the index is in range.
            self.host().call(|| unsafe { item(handle, index, &mut value) }).map(|()| value)
        };
        (0..len).map(get).collect()
    }

    fn names(
        &self,
        handle: Handle,
        count: GetCount,
        name: GetItem<*const c_char>,
    ) -> Result<Vec<String>, Error> {
        let text = |name: *const c_char| {
            // SAFETY: a name is a C string that lives as long as the container.
            let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
            name.to_string_lossy().into_owned()
        };
        Ok(self.list(handle, count, name)?.into_iter().map(text).collect())
    }

    fn folded(&self, handle: Handle) -> Result<Vec<bool>, Error> {
        self.list(handle, self.api.constant_count, self.api.constant_is_folded)
    }

    /// The name and the kind of each.
    fn stored_constant_labels(&self, handle: Handle) -> Result<Vec<(String, i32)>, Error> {
        let names = self.names(handle, self.api.constant_count, self.api.constant_name)?;
        let kinds = self.list(handle, self.api.constant_count, self.api.constant_kind)?;
        let labels = names.into_iter().zip(kinds).zip(self.folded(handle)?);
        Ok(labels.filter(|(_, folded)| !folded).map(|(label, _)| label).collect())
    }
}

impl Container {
    /// Creates the container with each constant's storage at its address, and folds constants.
    ///
    /// # Safety
    /// There must be an address for each record of [`Library::survey`], from which the record's
    /// `view` holds its bytes. They must stay valid and writable until the container is dropped.
    pub unsafe fn create(library: Library, addresses: Vec<*mut u8>) -> Result<Self, Error> {
        let (handle, Loading { tensors: constants, .. }) = library.create(addresses)?;
        let mut container =
            Self { library, handle, input_names: Vec::new(), output_names: Vec::new(), constants };
        let (library, api) = (&container.library, &container.library.api);
        container.input_names = library.names(handle, api.input_count, api.input_name)?;
        container.output_names = library.names(handle, api.output_count, api.output_name)?;
        // Left to the first run, a failure here would make the second wait for ever. On a GPU it
        // can fail with nothing to fold, of which the artifact would warn.
        if library.gpu().is_some() || library.folded(handle)?.contains(&true) {
            // SAFETY: the handle is live, and the stream is the model's.
            library.compute(|stream| unsafe {
                (api.fold_constants)(handle, false, stream, ptr::null_mut())
            })?;
        }
        Ok(container)
    }

    /// The names of the inputs, in order.
    pub fn input_names(&self) -> &[String] {
        &self.input_names
    }

    /// The names of the outputs, in order.
    pub fn output_names(&self) -> &[String] {
        &self.output_names
    }

    /// The device of a CUDA artifact.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.library.gpu()
    }

    /// What the model's calls hold and have held.
    pub fn working_memory(&self) -> WorkingMemory {
        self.library.host().working_memory()
    }

    /// A copy on the host of what the container holds for a record of [`Library::survey`].
    pub fn read_constant(&self, index: usize) -> Result<Tensor, Error> {
        match self.constants.get(index) {
            Some(constant) if constant.is_on_gpu() => constant.to_host(),
            Some(constant) => constant.copy_dense(),
            None => Err(Error::Invalid(format!("there is no constant {index}"))),
        }
    }

    /// Runs the model, with its inputs moved to its device. No output borrows from it.
    ///
    /// # Safety
    /// The inputs must be of a kind that the model was compiled for, as far as its own checks do
    /// not tell. Nothing else may be reading an input that the model writes.
    pub unsafe fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>, Error> {
        let moved = |input: Tensor| match self.gpu() {
            Some(gpu) => input.to_device(&gpu.pool),
            None if input.is_on_gpu() => input.to_host(),
            None => Ok(input),
        };
        let handles = &self.library.host().handles;
        let inputs: Vec<Tensor> = inputs.into_iter().map(moved).collect::<Result<_, _>>()?;
        let mut inputs = Vec::from_iter(inputs.into_iter().map(|input| handles.give(input)));
        let mut outputs: Vec<TensorHandle> = vec![ptr::null_mut(); self.output_names.len()];
        let proxy = ptr::null_mut();
        // SAFETY: the handle is live, each array has its length, and the caller vouches for the rest.
        let printed = self.library.compute(|stream| unsafe {
            let (input_count, output_count) = (inputs.len(), outputs.len());
            let (inputs, outputs) = (inputs.as_mut_ptr(), outputs.as_mut_ptr());
            (self.library.api.run)(
                self.handle,
                inputs,
                input_count,
                outputs,
                output_count,
                stream,
                proxy,
            )
        });
        // The artifact nulls the inputs that it takes. A failed call may have made some outputs.
        inputs.into_iter().for_each(|input| drop(handles.take(input)));
        let outputs = Vec::from_iter(outputs.into_iter().map(|output| handles.take(output)));
        host::print(&printed?);
        let own = |output: Option<Tensor>| match output {
            Some(tensor) if tensor.storage().is_borrowed() => tensor.copy_dense(),
            Some(tensor) => Ok(tensor),
            None => Err(Error::Unsupported("an output that is no tensor".into())),
        };
        outputs.into_iter().map(own).collect()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.library.delete(self.handle);
    }
}
