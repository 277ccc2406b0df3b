//! A loaded model: the run and drop steps.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::open::while_unchanged;
use crate::place::Instance;
use crate::survey::Description;
use crate::{
    Constant, Error, ErrorKind, Input, LoadOptions, LoadReport, Tensor, WorkingMemory, weights,
};

/// A loaded artifact, from [`LoadOptions::load`].
///
/// Each model has its own code and state, even if another was loaded from the same file. Dropping
/// it unloads the code, unmaps the file and frees its GPU memory.
pub struct Model {
    pub(crate) instance: Instance,
    pub(crate) path: PathBuf,
    pub(crate) description: Description,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) options: LoadOptions,
    pub(crate) report: LoadReport,
}

impl Model {
    /// Runs the model on `inputs`, in the order of [`Model::input_names`]. An input whose elements
    /// do not lie as the model expects is copied first.
    ///
    /// Buffers that the model changes, such as a KV cache, carry over to the next run. If the
    /// weights are in the file's mapping, and the file has been written to since the load, the
    /// result is [`ErrorKind::FileChanged`].
    ///
    /// On a GPU, inputs are copied there, so the caller does not see a write to one. The call
    /// waits for the device. Outputs stay there until they are read.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        let (Instance { container, files, .. }, description) =
            (&mut self.instance, &self.description);
        let outcome = while_unchanged(files, || {
            let (expected, given) = (description.input_names.len(), inputs.len());
            if given != expected {
                return Err(ErrorKind::InvalidInput(format!(
                    "takes {expected} inputs, not {given}"
                )));
            }
            if self.report.checks_inputs {
                let mut pairs = description.inputs.iter().zip(inputs).enumerate();
                pairs.try_for_each(|(position, (kind, input))| kind.check(position, input))?;
            }
            let records = description.inputs.iter().map(|kind| &kind.0);
            // SAFETY: whoever loaded the model vouched for its inputs.
            Ok(unsafe { container.run(inputs.iter().map(|input| &input.0), records) }?)
        });
        Ok(self.about(outcome)?.into_iter().map(Tensor).collect())
    }

    /// Starts reading mapped weights in the background, which speeds up the first run, most of all
    /// from a cold cache. It leaves out [KV caches](Constant::is_kv_cache) and
    /// [lookup tables](Constant::is_lookup_table), and does nothing if the weights exceed the memory.
    pub fn read_ahead(&mut self) {
        if self.report.paged_bytes == 0 {
            self.instance.read_ahead(&self.description.constants);
        }
    }

    /// The names that the compiler gave the inputs, in order.
    pub fn input_names(&self) -> &[String] {
        &self.description.input_names
    }

    /// The names that the compiler gave the outputs, in order.
    pub fn output_names(&self) -> &[String] {
        &self.description.output_names
    }

    /// The type and shape of each input, or nothing for an artifact from before torch 2.7.
    pub fn inputs(&self) -> &[Input] {
        &self.description.inputs
    }

    /// How the inputs and the outputs nest in Python: two texts for `torch.utils._pytree.treespec_loads`.
    pub fn call_spec(&self) -> (&str, &str) {
        let [inputs, outputs] = &self.description.call_spec;
        (inputs, outputs)
    }

    /// What torch and the exporting program have noted in the package.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Its parameters and buffers. Those that it folds from others are not among them.
    pub fn constants(&self) -> &[Constant] {
        &self.description.constants
    }

    /// A copy of the present values of one of [`Model::constants`], in host memory.
    pub fn read_constant(&self, name: &str) -> Result<Tensor, Error> {
        self.about(while_unchanged(&self.instance.files, || {
            let index = self.index_of(name)?;
            if self.constants()[index].record.is_opaque {
                return Err(ErrorKind::InvalidInput(format!(
                    "cannot give {name}, which freezing has packed"
                )));
            }
            Ok(Tensor(self.instance.container.read_constant(index)?))
        }))
    }

    /// Overwrites some of [`Model::constants`] in place, and folds constants again. If a name, a
    /// type or a shape is wrong, nothing changes.
    pub fn write_constants(&mut self, values: &[(&str, &Tensor)]) -> Result<(), Error> {
        let checked = |&(name, tensor): &(&str, &Tensor)| {
            let index = self.index_of(name)?;
            self.constants()[index].check_replacement(Ok(tensor.dtype()), tensor.shape())?;
            Ok((index, tensor.0.clone()))
        };
        let values: Vec<_> = self.about(values.iter().map(checked).collect())?;
        let outcome = self.instance.write(&self.description.constants, &values);
        self.about(outcome)
    }

    /// Gives [`Model::constants`] the values that these safetensors files, or folders of them,
    /// have under their names. The others keep theirs, so a KV cache still holds what it held.
    ///
    /// There is never a second copy: on the CPU the files are mapped in place of the old weights,
    /// and to a GPU they are streamed over them. If a type or a shape is wrong, nothing changes.
    /// If it fails later, the model cannot run until it has been repeated.
    pub fn replace_weights(&mut self, paths: &[impl AsRef<Path>]) -> Result<(), Error> {
        let paths = Vec::from_iter(paths.iter().map(|path| path.as_ref().to_owned()));
        let constants = &self.description.constants;
        let outcome = weights::from_checkpoints(constants, &paths)
            .and_then(|sources| self.instance.replace(constants, sources, &self.options));
        self.about(outcome)
    }

    /// What the model's calls hold now, and the most that they have held. Under libtorch, that
    /// counts only their outputs.
    pub fn working_memory(&self) -> WorkingMemory {
        self.instance.container.working_memory()
    }

    /// What the load chose, and what it cost.
    pub fn report(&self) -> &LoadReport {
        &self.report
    }

    fn index_of(&self, name: &str) -> Result<usize, ErrorKind> {
        let index = self.constants().iter().position(|constant| constant.name() == name);
        index.ok_or_else(|| ErrorKind::InvalidInput(format!("has no constant called {name}")))
    }

    fn about<T>(&self, outcome: Result<T, ErrorKind>) -> Result<T, Error> {
        outcome.map_err(|kind| Error::about(&self.path, kind))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut model = formatter.debug_struct("Model");
        model.field("path", &self.path).field("report", &self.report).finish_non_exhaustive()
    }
}
