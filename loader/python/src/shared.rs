//! A model that Python's threads share. No thread waits for it while it holds the GIL.

use aotload_bindings::shared::{self, Unavailable};
use pyo3::prelude::*;

use crate::errors::{Error, exception};

pub struct Shared<Model>(shared::Shared<Model>);

impl<Model: Send + Sync> Shared<Model> {
    pub fn new(model: Model) -> Self {
        Self(shared::Shared::new(model))
    }

    /// Beside other readers.
    pub fn read<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Model) -> Result<T, aotload::Error> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.0.read(work)).map_err(refusal)?.map_err(exception)
    }

    /// Once the calls that are under way have ended.
    pub fn write<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Model) -> Result<T, aotload::Error> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.0.write(work)).map_err(refusal)?.map_err(exception)
    }

    pub fn close(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.close()).map_err(refusal)
    }
}

fn refusal(reason: Unavailable) -> PyErr {
    Error::new_err(reason.to_string())
}
