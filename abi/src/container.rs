//! The calls into an artifact's model container.

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::library::{GetCount, GetItem, Handle, TensorHandle};
use crate::{ConstantRecord, Error, Library, Tensor};

/// A model that is ready to run.
pub struct Container {
    library: Library,
    handle: Handle,
    input_names: Vec<String>,
    output_names: Vec<String>,
}

// SAFETY: neither the container nor its host keeps anything per thread between calls.
unsafe impl Send for Container {}

impl Library {
    /// Lists the stored constants by creating a container, whose copies are only recorded.
    /// Gives `None` if the container has constants but does not load them.
    pub fn survey(&self) -> Result<Option<Vec<ConstantRecord>>, Error> {
        let (handle, mut records) = self.create(Vec::new())?;
        let names = self.stored_constant_names(handle);
        self.delete(handle);
        let names = names?;
        let complete = names.len() == records.len();
        for (record, name) in records.iter_mut().zip(names) {
            record.name = name;
        }
        Ok(complete.then_some(records))
    }

    fn create(&self, addresses: Vec<*mut u8>) -> Result<(Handle, Vec<ConstantRecord>), Error> {
        let mut handle = ptr::null_mut();
        // SAFETY: one model instance, a C string, and no folder of GPU kernels.
        let create = || unsafe { (self.api.create)(&mut handle, 1, c"cpu".as_ptr(), ptr::null()) };
        let records = self.host().call_loading(addresses, create)?;
        Ok((handle, records))
    }

    fn delete(&self, handle: Handle) {
        // SAFETY: our callers pass a handle from `create`, and do not use it again.
        let _ = self.host().call(|| unsafe { (self.api.delete)(handle) });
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

    fn stored_constant_names(&self, handle: Handle) -> Result<Vec<String>, Error> {
        let names = self.names(handle, self.api.constant_count, self.api.constant_name)?;
        let names = names.into_iter().zip(self.folded(handle)?);
        Ok(names.filter(|(_, folded)| !folded).map(|(name, _)| name).collect())
    }
}

impl Container {
    /// Creates the container with each constant's storage at its address, and folds constants.
    ///
    /// # Safety
    /// There must be an address for each record of [`Library::survey`], from which the record's
    /// `view` holds its bytes. They must stay valid and writable until the container is dropped.
    pub unsafe fn create(library: Library, addresses: Vec<*mut u8>) -> Result<Self, Error> {
        let (handle, _) = library.create(addresses)?;
        let mut container =
            Self { library, handle, input_names: Vec::new(), output_names: Vec::new() };
        let (library, api) = (&container.library, &container.library.api);
        container.input_names = library.names(handle, api.input_count, api.input_name)?;
        container.output_names = library.names(handle, api.output_count, api.output_name)?;
        // Left to the first run, a failure here would make the second wait for ever.
        if library.folded(handle)?.contains(&true) {
            let (stream, proxy) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the handle is live, and the CPU needs no stream.
            let fold = || unsafe { (api.fold_constants)(handle, false, stream, proxy) };
            library.host().call(fold)?;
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

    /// Runs the model. No output borrows from it.
    ///
    /// # Safety
    /// The inputs must be of a kind that the model was compiled for, as far as its own checks do
    /// not tell. Nothing else may be reading an input that the model writes.
    pub unsafe fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>, Error> {
        // The artifact nulls the handles that it takes, so the others are dropped here.
        let mut inputs: Vec<TensorHandle> =
            inputs.into_iter().map(|input| Some(input.into())).collect();
        let mut outputs: Vec<TensorHandle> = vec![None; self.output_names.len()];
        let (stream, proxy) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the handle is live, each array has its length, and the caller vouches for the rest.
        self.library.host().call(|| unsafe {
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
        })?;
        let own = |output: TensorHandle| match output {
            Some(tensor) if tensor.storage().is_borrowed() => tensor.copy_dense(),
            Some(tensor) => Ok(*tensor),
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
