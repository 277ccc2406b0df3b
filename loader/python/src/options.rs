//! The options that Python shares with C, as `aotload/_options.py` passes them.

use aotload_bindings::options::{InvalidOption, Named, Reader};
use pyo3::prelude::*;

use crate::errors::InputError;

#[derive(FromPyObject)]
pub struct Options(Vec<Named>);

impl Options {
    pub fn read<T>(
        &self,
        read: impl FnOnce(&mut Reader) -> Result<T, InvalidOption>,
    ) -> PyResult<T> {
        Reader::read(&self.0, read).map_err(|error| InputError::new_err(error.to_string()))
    }
}
