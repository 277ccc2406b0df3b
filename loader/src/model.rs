//! A loaded model: the run and drop steps.

use std::fmt;
use std::path::PathBuf;

use crate::open::MappedFile;
use crate::place::Instance;
use crate::{Constant, Error, ErrorKind, LoadReport, Tensor, WorkingMemory};

/// A loaded artifact, from [`LoadOptions::load`](crate::LoadOptions::load).
///
/// Each model has its own code and state, even if another was loaded from the same file. Dropping
/// it unloads the code, unmaps the file and frees its GPU memory.
pub struct Model {
    // Dropped in this order: the instance points into the file.
    pub(crate) instance: Instance,
    pub(crate) file: MappedFile,
    pub(crate) path: PathBuf,
    pub(crate) constants: Vec<Constant>,
    pub(crate) report: LoadReport,
}

impl Model {
    /// Runs the model on `inputs`, in the order of [`Model::input_names`].
    ///
    /// Buffers that the model changes, such as a KV cache, carry over to the next run. If the
    /// weights are in the file's mapping, and the file has been written to since the load, the
    /// result is [`ErrorKind::FileChanged`].
    ///
    /// On a GPU, inputs are copied there, so the caller does not see a write to one. The call
    /// waits for the device. Outputs stay there until they are read.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let (container, reads_file) = (&mut self.instance.container, self.instance.reads_file);
        let outcome = self.file.while_unchanged_if(reads_file, || {
            let (expected, given) = (container.input_names().len(), inputs.len());
            if given != expected {
                return Err(ErrorKind::InvalidInput(format!(
                    "takes {expected} inputs, not {given}"
                )));
            }
            let inputs = inputs.iter().map(|input| input.0.clone()).collect();
            // SAFETY: whoever loaded the model vouched for its inputs.
            Ok(unsafe { container.run(inputs) }?)
        });
        let outputs = outcome.map_err(|kind| Error::about(&self.path, kind))?;
        Ok(outputs.into_iter().map(Tensor).collect())
    }

    /// The names that the compiler gave the inputs, in order.
    pub fn input_names(&self) -> &[String] {
        self.instance.container.input_names()
    }

    /// The names that the compiler gave the outputs, in order.
    pub fn output_names(&self) -> &[String] {
        self.instance.container.output_names()
    }

    /// The parameters and buffers that the file holds.
    pub fn constants(&self) -> &[Constant] {
        &self.constants
    }

    /// A copy of the present values of one of [`Model::constants`], in host memory.
    pub fn read_constant(&self, name: &str) -> Result<Tensor, Error> {
        let outcome = self.file.while_unchanged_if(self.instance.reads_file, || {
            let index = self.constants.iter().position(|constant| constant.name() == name);
            let absent = || ErrorKind::InvalidInput(format!("has no constant called {name}"));
            Ok(self.instance.container.read_constant(index.ok_or_else(absent)?)?)
        });
        outcome.map(Tensor).map_err(|kind| Error::about(&self.path, kind))
    }

    /// What the model's calls hold now, and the most that they have held.
    pub fn working_memory(&self) -> WorkingMemory {
        self.instance.container.working_memory()
    }

    /// What the load chose, and what it cost.
    pub fn report(&self) -> &LoadReport {
        &self.report
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut model = formatter.debug_struct("Model");
        model.field("path", &self.path).field("report", &self.report).finish_non_exhaustive()
    }
}
