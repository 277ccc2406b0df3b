//! A loaded model: the run and drop steps.

mod constants;
mod memory;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use aotload_abi::Container;

use crate::open::while_intact;
use crate::place::Instance;
use crate::survey::Description;
use crate::{
    Backend, Constant, CudaGraphs, Error, ErrorKind, Input, LoadReport, Manifest, Profile, Tensor,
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
    /// If it is being profiled: how many calls the next profile has, and their time.
    pub(crate) calls: Option<Mutex<(u64, Duration)>>,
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
        let (signature, started) =
            (&self.description.signature, self.calls.as_ref().map(|_| Instant::now()));
        let arguments = self.with_path(signature.arguments(inputs))?;
        let run = |container: &mut Container| {
            key.inspect(|&key| container.reseed(key));
            signature.judge(container, &arguments, inputs)?;
            // SAFETY: whoever loaded the model vouched for what could not be checked.
            unsafe { container.run(&arguments) }.map_err(|error| signature.explain(error, inputs))
        };
        let outputs = while_intact(&self.instance.files, || self.instance.compute(run));
        if let Some((calls, started)) = self.calls.as_ref().zip(started) {
            let mut calls = calls.lock().unwrap_or_else(PoisonError::into_inner);
            *calls = (calls.0 + 1, calls.1 + started.elapsed());
        }
        Ok(self.with_path(outputs)?.into_iter().map(Tensor).collect())
    }

    /// Where the time of its calls has gone since the last profile, if it was loaded with
    /// [`LoadOptions::profile`](crate::LoadOptions::profile). Take it while no call is running.
    pub fn take_profile(&self) -> Option<Profile> {
        let calls = std::mem::take(
            &mut *self.calls.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner),
        );
        Some(Profile::of(
            calls,
            self.instance
                .runners
                .map_idle(Container::take_recording)
                .into_iter()
                .flatten()
                .collect(),
        ))
    }

    /// For the command: the strides in which the model gets each input, and whether on its GPU.
    #[doc(hidden)]
    pub fn layouts_of(&self, inputs: &[Tensor]) -> Result<Vec<(Vec<usize>, bool)>, Error> {
        let arguments = self.with_path(self.description.signature.arguments(inputs))?;
        let has_gpu = self.report.gpu.is_some();
        Ok(arguments.iter().map(|it| (it.strides.to_vec(), has_gpu && !it.stays_on_host)).collect())
    }

    /// For Python: whether it calls a random operator of the native backend.
    #[doc(hidden)]
    pub fn draws_random_numbers(&self) -> bool {
        self.description.is_random && self.report.backend == Backend::Native
    }

    /// Starts reading mapped weights in the background, which speeds up the first run, most of all
    /// from a cold cache. It leaves out [KV caches](Constant::is_kv_cache) and
    /// [lookup tables](Constant::is_lookup_table), and the weights that do not fit in memory.
    pub fn read_ahead(&mut self) {
        if self.report.paged_bytes == 0 || self.storage_reads().is_some() {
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

    /// For the command and the server. Where an export has keywords that are no tensors, it may not
    /// tell which they are. Each of these is then a way in which its inputs may be called.
    #[doc(hidden)]
    pub fn possible_input_keys(&self) -> &[Vec<String>] {
        &self.description.signature.possible_input_keys
    }

    /// Like [`Model::input_keys`], for each output.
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

    #[doc(hidden)]
    pub fn manifest(&self) -> &Manifest {
        &self.description.manifest
    }

    /// What it was loaded from.
    #[doc(hidden)]
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its parameters and buffers. Those that it folds from others are not among them.
    pub fn constants(&self) -> &[Constant] {
        &self.description.constants
    }

    /// What [CUDA graphs](crate::LoadOptions::cuda_graphs) have done for it, apart from a runner
    /// that is in a call. `None` if it does not use them.
    pub fn cuda_graphs(&self) -> Option<CudaGraphs> {
        let parts: Option<Vec<_>> =
            self.instance.runners.map_idle(Container::graphs).into_iter().collect();
        parts.filter(|parts| !parts.is_empty()).map(CudaGraphs::total)
    }

    /// The same under the names that the command, Python and C give it.
    #[doc(hidden)]
    pub fn cuda_graphs_json(&self) -> serde_json::Value {
        let fields = |it: CudaGraphs| serde_json::json!({"captures": it.captures, "launches": it.launches, "refusal": it.refusal});
        self.cuda_graphs().map(fields).into()
    }

    /// For the engine: uses CUDA graphs, unless the load has turned them off.
    #[doc(hidden)]
    pub fn prefer_cuda_graphs(&mut self) {
        self.instance.choose_graphs(true);
    }

    /// What the load chose, and what it cost.
    pub fn report(&self) -> &LoadReport {
        &self.report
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
