//! A loaded model: the run and drop steps.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use aotload_abi::{Account, Container, Gpu, row_major};

use crate::open::while_intact;
use crate::place::{InitialBuffers, Instance};
use crate::survey::Description;
use crate::{
    Backend, Constant, CudaGraphs, DType, Error, ErrorKind, GpuReport, Input, LoadReport, Tensor,
    WorkingMemory, weights,
};

/// A loaded artifact, from [`LoadOptions::load`](crate::LoadOptions::load).
///
/// Each model has its own code and state, even if another was loaded from the same file. Dropping
/// it unloads the code, unmaps the file and frees its GPU memory.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// use aotload::{LoadOptions, Tensor};
///
/// // SAFETY: we trust this artifact, and give it the inputs that it was exported for.
/// let mut model = unsafe { LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
///
/// // Greedy decoding. The KV cache is a buffer of the model.
/// let mut tokens = vec![0i32];
/// for position in 0..8i32 {
///     let token = Tensor::from_slice(&[1, 1], &tokens[tokens.len() - 1..])?;
///     let logits = model.run(&[token, Tensor::from_slice(&[1], &[position])?])?[0].to_f32_vec()?;
///     let best = (0..).zip(logits).max_by(|(_, one), (_, other)| one.total_cmp(other));
///     tokens.extend(best.map(|(token, _)| token));
/// }
/// assert_eq!(tokens.len(), 9);
/// assert_eq!(model.working_memory().held_bytes, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Model {
    pub(crate) instance: Instance,
    pub(crate) path: PathBuf,
    pub(crate) description: Description,
    /// The indices of the constants that have not been given values yet.
    pub(crate) deferred: Vec<usize>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) report: LoadReport,
}

impl Model {
    /// Runs the model on `inputs`, in the order of [`Model::input_names`]. An input whose elements
    /// do not lie as the model expects is copied first.
    ///
    /// Buffers that the model changes, such as a KV cache, carry over to the next run. If the
    /// weights are in the file's mapping, and the file has been written to since the load, the
    /// result is [`ErrorKind::FileChanged`]. The first run of a large package compares the weights
    /// with their checksum, unless that has been done for this file.
    ///
    /// An input that lies on another device than the model is copied there. It is copied back
    /// too, if the model changes its inputs in the first call that is checked. On a GPU the call waits for the device, and outputs stay there.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.run_shared(inputs)
    }

    /// Like [`Model::run`], for a model that threads share. As many calls as it has
    /// [runners](crate::LoadOptions::runners) run side by side, and further ones wait.
    pub fn run_shared(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Error> {
        self.run_seeded(inputs, None)
    }

    /// For Python: a call whose random numbers follow from `key`.
    #[doc(hidden)]
    pub fn run_seeded(&self, inputs: &[Tensor], key: Option<u64>) -> Result<Vec<Tensor>, Error> {
        if !self.deferred.is_empty() {
            let names = self.deferred.iter().map(|&at| self.constants()[at].name().into());
            return self.with_path(Err(ErrorKind::ConstantsMissing(names.collect())));
        }
        let signature = &self.description.signature;
        let arguments = self.with_path(signature.arguments(inputs))?;
        let run = |container: &mut Container| {
            key.inspect(|&key| container.reseed(key));
            signature.judge(container, &arguments, inputs)?;
            // SAFETY: whoever loaded the model vouched for what could not be checked.
            unsafe { container.run(&arguments) }.map_err(|error| signature.explain(error, inputs))
        };
        let outputs = while_intact(&self.instance.files, || self.instance.runners.with_one(run));
        Ok(self.with_path(outputs)?.into_iter().map(Tensor).collect())
    }

    /// For Python: whether it calls a random operator of the native backend.
    #[doc(hidden)]
    pub fn draws_random_numbers(&self) -> bool {
        self.description.is_random && self.report.backend == Backend::Native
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

    /// What the exporting program called each input: its keyword, or the keys that lead to it, such
    /// as `past.0`. An artifact does not keep the names of positional arguments, so theirs is the position.
    pub fn input_keys(&self) -> &[String] {
        &self.description.signature.input_keys
    }

    /// The same for each output.
    pub fn output_keys(&self) -> &[String] {
        &self.description.signature.output_keys
    }

    /// The type and shape of each input, or nothing for an artifact from before torch 2.7.
    pub fn inputs(&self) -> &[Input] {
        &self.description.signature.inputs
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
        self.with_path(while_intact(&self.instance.files, || {
            let index = self.index_of(name)?;
            if self.constants()[index].record.is_opaque {
                return Err(ErrorKind::InvalidInput(format!(
                    "cannot give {name}, which freezing has packed"
                )));
            }
            Ok(Tensor(self.instance.read(self.constants(), index)?))
        }))
    }

    /// Overwrites some of [`Model::constants`] with a copy of these values, and folds constants
    /// again. If a name, a type or a shape is wrong, nothing changes.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// # let mut model = unsafe { aotload::LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
    /// let other = model.read_constant("layers.0.input_layernorm.weight")?;
    /// model.write_constants(&[("norm.weight", &other)])?;
    /// assert_eq!(model.read_constant("norm.weight")?.to_bytes()?, other.to_bytes()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_constants(&mut self, values: &[(&str, &Tensor)]) -> Result<(), Error> {
        let values = self.with_path(self.indexed(values))?;
        let outcome = self.instance.write(&self.description.constants, &values);
        self.note_given(outcome, values.iter().map(|(at, _)| *at))
    }

    /// Like [`Model::write_constants`], but keeps the tensors and uses them where they lie, so each
    /// must have its constant's device and strides. On a GPU, weights that were loaded or written
    /// together share an allocation, which is freed once all of them are replaced so.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// # let mut model = unsafe { aotload::LoadOptions::new().load("fixtures/artifacts/2.16-blob.pt2") }?;
    /// let zeros = aotload::Tensor::from_slice(&[3, 9], &[0f32; 27])?;
    /// // SAFETY: only this thread uses the tensor.
    /// unsafe { model.share_constants(&[("k_cache", &zeros)]) }?;
    /// model.run(&[aotload::Tensor::from_slice(&[3, 16], &[1f32; 48])?])?;
    /// assert_ne!(zeros.to_vec::<f32>()?, [0.0; 27]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// No other thread may use one that the model changes, such as a KV cache, during a run.
    pub unsafe fn share_constants(&mut self, values: &[(&str, &Tensor)]) -> Result<(), Error> {
        let indexed = self.with_path(self.indexed(values))?;
        for ((at, _), (_, tensor)) in indexed.iter().zip(values) {
            self.with_path(self.constants()[*at].check_shareable(tensor, self.report.device))?;
        }
        let outcome = self.instance.share(&self.description.constants, &indexed);
        self.note_given(outcome, indexed.iter().map(|(at, _)| *at))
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
        let sources = self.with_path(weights::from_checkpoints(constants, &paths))?;
        let given = weights::given(&sources);
        let outcome = self.instance.replace(constants, sources);
        self.note_given(outcome, given)
    }

    /// What the model's calls hold now, and the most that they have held. It leaves out
    /// libtorch's tensors, and a runner that is in a call.
    pub fn working_memory(&self) -> WorkingMemory {
        WorkingMemory::total(self.instance.runners.map_idle(Container::working_memory))
    }

    /// For the server, before the first call.
    #[doc(hidden)]
    pub fn initial_buffers(&self) -> Result<InitialBuffers, Error> {
        self.with_path(self.instance.initial_buffers(self.constants()))
    }

    /// For the server: undoes what calls have written. `initial` must be this model's.
    #[doc(hidden)]
    pub fn restore_buffers(&mut self, initial: &InitialBuffers) -> Result<(), Error> {
        let outcome = self.instance.restore_buffers(&self.description.constants, initial);
        self.with_path(outcome)
    }

    /// For a model on the CPU: a call whose tensors need more is out of memory.
    #[doc(hidden)]
    pub fn limit_working_memory(&self, bytes: u64) {
        let each = bytes as usize / self.report.runners;
        self.instance.runners.map_idle(|container| container.limit_working_memory(each));
    }

    /// What [CUDA graphs](crate::LoadOptions::cuda_graphs) have done for it, apart from a runner
    /// that is in a call. `None` if it does not use them.
    pub fn cuda_graphs(&self) -> Option<CudaGraphs> {
        let parts: Option<Vec<_>> =
            self.instance.runners.map_idle(Container::graphs).into_iter().collect();
        parts.filter(|parts| !parts.is_empty()).map(CudaGraphs::total)
    }

    /// For the engine: uses CUDA graphs, unless the load has turned them off.
    #[doc(hidden)]
    pub fn prefer_cuda_graphs(&mut self) {
        self.instance.choose_graphs(true);
    }

    /// For the engine: what a model on a GPU may still allocate there, beyond its reserve.
    #[doc(hidden)]
    pub fn spare_device_bytes(&self) -> Result<Option<u64>, Error> {
        let room = self.instance.runners.with_one(|container| container.gpu().map(Gpu::room));
        let room = self.with_path(room.transpose().map_err(ErrorKind::from))?;
        let spare =
            |(room, gpu): (usize, &GpuReport)| (room as u64).saturating_sub(gpu.reserve_bytes);
        Ok(room.zip(self.report.gpu.as_ref()).map(spare))
    }

    /// For the engine: a tensor on the model's device, whose values are undefined. On a GPU it counts
    /// against the model's limit, and on the host it takes its memory as it is written.
    #[doc(hidden)]
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Error> {
        let Some(pool) = &self.instance.pool else { return Tensor::zeros(dtype, shape) };
        let allocate = |strides| {
            aotload_abi::Tensor::allocate_in(
                Some(pool),
                dtype,
                shape.into(),
                strides,
                Account::NONE,
            )
        };
        let tensor = row_major(shape).and_then(allocate).map_err(aotload_abi::Error::from);
        self.with_path(tensor.map(Tensor).map_err(ErrorKind::from))
    }

    /// What the load chose, and what it cost.
    pub fn report(&self) -> &LoadReport {
        &self.report
    }

    fn index_of(&self, name: &str) -> Result<usize, ErrorKind> {
        let index = self.constants().iter().position(|constant| constant.name() == name);
        index.ok_or_else(|| ErrorKind::InvalidInput(format!("has no constant called {name}")))
    }

    /// Each tensor with the index of the constant whose values it can be.
    fn indexed(
        &self,
        values: &[(&str, &Tensor)],
    ) -> Result<Vec<(usize, aotload_abi::Tensor)>, ErrorKind> {
        let checked = |&(name, tensor): &(&str, &Tensor)| {
            let index = self.index_of(name)?;
            self.constants()[index].check_replacement(Ok(tensor.dtype()), tensor.shape())?;
            Ok((index, tensor.0.clone()))
        };
        values.iter().map(checked).collect()
    }

    /// If `outcome` is a success, the constants with these indices are not deferred any more.
    fn note_given(
        &mut self,
        outcome: Result<(), ErrorKind>,
        given: impl IntoIterator<Item = usize>,
    ) -> Result<(), Error> {
        self.with_path(outcome)?;
        given.into_iter().for_each(|index| self.deferred.retain(|&at| at != index));
        Ok(())
    }

    pub(crate) fn with_path<T>(&self, outcome: Result<T, ErrorKind>) -> Result<T, Error> {
        outcome.map_err(|kind| Error::with_path(&self.path, kind))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut model = formatter.debug_struct("Model");
        model.field("path", &self.path).field("report", &self.report).finish_non_exhaustive()
    }
}
