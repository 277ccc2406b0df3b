//! The choices that a load takes.

use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Backend, Device};

/// How to load an artifact.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// use aotload::{Backend, LoadOptions};
///
/// let options = LoadOptions::new()
///     .backend(Backend::Native)
///     .threads(1)
///     .weights("fixtures/artifacts/2.6-weightless.weights.safetensors");
/// // SAFETY: we trust this artifact.
/// let model = unsafe { options.load("fixtures/artifacts/2.6-weightless.so") }?;
/// assert_eq!(model.report().threads, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub(crate) model: Option<String>,
    pub(crate) weights: Vec<PathBuf>,
    pub(crate) defer_weights: bool,
    pub(crate) backend: Option<Backend>,
    pub(crate) libtorch: Option<PathBuf>,
    pub(crate) operator_libraries: Vec<PathBuf>,
    pub(crate) device: Option<Device>,
    pub(crate) threads: usize,
    pub(crate) exporter_cores: Option<usize>,
    pub(crate) runners: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) check_inputs: bool,
    pub(crate) trust_inputs: bool,
    pub(crate) allow_size_one: bool,
    pub(crate) allow_small_sizes: bool,
    pub(crate) load_mode: Option<LoadMode>,
    pub(crate) chunk_bytes: usize,
    pub(crate) readers: usize,
    pub(crate) memory: Option<u64>,
    pub(crate) set_aside: u64,
    pub(crate) code_bytes: u64,
    pub(crate) device_memory: Option<u64>,
    pub(crate) reserve: Option<u64>,
    pub(crate) offload: bool,
    pub(crate) cuda_graphs: Option<bool>,
    pub(crate) profile: bool,
    pub(crate) observer: Observer,
}

/// How weights are read on their way to a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadMode {
    /// Out of a mapping of the file, whose pages are released as soon as they are copied.
    Mmap,
    /// With ordinary reads, through the page cache.
    Read,
    /// With `O_DIRECT`, which leaves the page cache alone.
    Direct,
}

/// How far the weights have come on their way to a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes that have been read and queued.
    pub done_bytes: u64,
    /// The bytes that will have been.
    pub total_bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Observer(pub Arc<dyn Fn(Progress) -> ControlFlow<()> + Send + Sync>);

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            model: None,
            weights: Vec::new(),
            defer_weights: false,
            backend: None,
            libtorch: None,
            operator_libraries: Vec::new(),
            device: None,
            threads: 0,
            check_inputs: true,
            trust_inputs: false,
            allow_size_one: true,
            allow_small_sizes: false,
            exporter_cores: None,
            runners: 1,
            seed: None,
            load_mode: None,
            chunk_bytes: 0,
            readers: 0,
            memory: None,
            set_aside: 0,
            code_bytes: 12 << 20,
            device_memory: None,
            reserve: None,
            offload: false,
            cuda_graphs: None,
            profile: false,
            observer: Observer(Arc::new(|_| ControlFlow::Continue(()))),
        }
    }
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which of a package's models to load. The default is its only one, or the one called `model`.
    #[must_use]
    pub fn model(mut self, name: impl Into<String>) -> Self {
        self.model = Some(name.into());
        self
    }

    /// Adds a safetensors file, or a folder of them, to take weights from by name. They fill an
    /// artifact that has none, or take the place of its own, and are mapped or streamed like those.
    ///
    /// Models on one GPU that are loaded with the same file hold its parameters there once.
    #[must_use]
    pub fn weights(mut self, path: impl Into<PathBuf>) -> Self {
        self.weights.push(path.into());
        self
    }

    /// Whether an artifact that lacks weights loads all the same, to be given them through its
    /// [`Model`](crate::Model). It cannot run until it has them all. On a GPU they take no memory
    /// until they are given, and must fit then. Off by default.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// use aotload::{ErrorKind, LoadOptions, Tensor};
    ///
    /// let options = LoadOptions::new().defer_weights(true).trust_inputs(true);
    /// // SAFETY: we trust this artifact, and give it the input that it was exported for.
    /// let mut model = unsafe { options.load("fixtures/artifacts/2.6-weightless.so") }?;
    /// let inputs = [Tensor::from_slice(&[3, 16], &[1f32; 48])?];
    /// assert!(matches!(model.run(&inputs).unwrap_err().kind(), ErrorKind::ConstantsMissing(_)));
    ///
    /// model.replace_weights(&["fixtures/artifacts/2.6-weightless.weights.safetensors"])?;
    /// assert_eq!(model.run(&inputs)?[0].shape(), [3, 9]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn defer_weights(mut self, defer: bool) -> Self {
        self.defer_weights = defer;
        self
    }

    /// Who supplies the operators. The default is [`Backend::Native`] if it has them all.
    #[must_use]
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Where libtorch is, should it be needed: a Python environment, its `torch` folder, or an
    /// unpacked libtorch. The default is `AOTLOAD_LIBTORCH`, then the one that this process has
    /// loaded, then the active Python environment's.
    #[must_use]
    pub fn libtorch(mut self, folder: impl Into<PathBuf>) -> Self {
        self.libtorch = Some(folder.into());
        self
    }

    /// Adds a library that registers custom operators with libtorch. It is opened if that is the
    /// backend, and stays loaded.
    #[must_use]
    pub fn operator_library(mut self, path: impl Into<PathBuf>) -> Self {
        self.operator_libraries.push(path.into());
        self
    }

    /// Where to compute, which must be of the kind that the artifact was compiled for. The default
    /// is the CPU or the first GPU, whichever that is.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.device = Some(device);
        self
    }

    /// The number of threads that compute, up to 1,024.
    ///
    /// The default, 0, means one for each physical core, within the process's CPU limits and
    /// `OMP_NUM_THREADS`.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// How many cores the exporting machine had, for a bare `.so` from torch 2.12 or later.
    ///
    /// Such a file may have room for only that many threads in its own kernels, and does not tell the
    /// number. Unless the export's sources lie beside it, those kernels get two threads by default.
    #[must_use]
    pub fn exporter_cores(mut self, cores: usize) -> Self {
        self.exporter_cores = Some(cores);
        self
    }

    /// How many calls of [`Model::run_shared`](crate::Model::run_shared) may run side by side, up to
    /// 256. One by default. Each runner has its own threads and working memory, and all use one copy
    /// of the weights. A model with a KV cache gets one runner.
    #[must_use]
    pub fn runners(mut self, runners: usize) -> Self {
        self.runners = runners;
        self
    }

    /// Makes the random operators repeatable. By default each load draws a seed. With libtorch, this
    /// seeds the process's default generator.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Whether a call is refused unless its inputs are known to be of the types and shapes that the
    /// code works for. On by default.
    #[must_use]
    pub fn check_inputs(mut self, check: bool) -> Self {
        self.check_inputs = check;
        self
    }

    /// Whether a call runs although the artifact tells too little to check it, as those of torch
    /// 2.11 and earlier may. What can be checked still is. Off by default.
    #[must_use]
    pub fn trust_inputs(mut self, trust: bool) -> Self {
        self.trust_inputs = trust;
        self
    }

    /// Whether a dynamic dimension may have size 0 or 1, as decoding and a batch of one need. On by
    /// default. The first such call is tried in a forked process, and is refused if the code
    /// reaches outside a tensor.
    #[must_use]
    pub fn allow_size_one(mut self, allow: bool) -> Self {
        self.allow_size_one = allow;
        self
    }

    /// Like [`LoadOptions::allow_size_one`], for any size below a dimension's recorded range. The
    /// compiler may have raised that only for speed. Off by default.
    #[must_use]
    pub fn allow_small_sizes(mut self, allow: bool) -> Self {
        self.allow_small_sizes = allow;
        self
    }

    /// How weights are read on their way to a GPU, or when they do not fit in memory.
    ///
    /// The default is [`LoadMode::Read`] if at least half of them are in the page cache, and
    /// otherwise [`LoadMode::Direct`] where the file system has it. Weights that do not fit are
    /// read directly by default, and [`LoadMode::Mmap`] leaves them to Linux unless there is a
    /// [budget](LoadOptions::memory).
    #[must_use]
    pub fn load_mode(mut self, mode: LoadMode) -> Self {
        self.load_mode = Some(mode);
        self
    }

    /// The most that goes to a GPU in one copy: from 4 KiB to 1 GiB, rounded up to 4 KiB. Each
    /// reader pins two chunks of host memory. The default, 0, means 4 MiB.
    #[must_use]
    pub fn chunk_bytes(mut self, bytes: usize) -> Self {
        self.chunk_bytes = bytes;
        self
    }

    /// The number of threads that read weights: up to 256. The default, 0, means one
    /// for each CPU up to 12, and at least 4 if they read from storage.
    #[must_use]
    pub fn readers(mut self, readers: usize) -> Self {
        self.readers = readers;
        self
    }

    /// The most host memory for the model: its weights, its caches and its working memory together.
    /// Weights that do not fit are read from storage as they are needed, which changes no result.
    /// libtorch and the CUDA driver come on top.
    ///
    /// By default it is what the machine and the process's control groups have available.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// use aotload::{ErrorKind, LoadOptions};
    ///
    /// // SAFETY: we trust this artifact.
    /// let load = |bytes| unsafe { LoadOptions::new().memory(bytes).load("fixtures/demo/stories.pt2") };
    /// let refusal = load(1 << 20).unwrap_err();
    /// let &ErrorKind::BudgetTooSmall { least_bytes, .. } = refusal.kind() else { panic!() };
    /// assert!(load(least_bytes)?.report().paged_bytes > 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// For the engine and the command: so much more of the budget is theirs.
    #[doc(hidden)]
    #[must_use]
    pub fn set_aside(mut self, bytes: u64) -> Self {
        self.set_aside = self.set_aside.saturating_add(bytes);
        self
    }

    /// For the command: what its code takes of the budget. The default is for the part of this
    /// library that a model's calls use.
    #[doc(hidden)]
    #[must_use]
    pub fn code_bytes(mut self, bytes: u64) -> Self {
        self.code_bytes = bytes;
        self
    }

    #[doc(hidden)]
    pub fn stated_memory(&self) -> Option<u64> {
        self.memory
    }

    /// The most bytes that the model may allocate on its GPU, for weights and working memory
    /// together. The driver's context and cuBLAS come on top. By default it may use all that is free.
    #[must_use]
    pub fn device_memory(mut self, bytes: u64) -> Self {
        self.device_memory = Some(bytes);
        self
    }

    /// The bytes that must be left on the GPU for working memory once the weights are there. It is
    /// no limit. The default is a 32nd of the weights, but at least 64 MiB.
    ///
    /// On the CPU it is what the weights must leave of [`LoadOptions::memory`]. That default is an
    /// eighth of the budget, from 16 MiB to 256 MiB.
    #[must_use]
    pub fn reserve(mut self, bytes: u64) -> Self {
        self.reserve = Some(bytes);
        self
    }

    /// Whether weights that do not fit on the GPU stay in host memory, or in storage if that is too
    /// small, and cross the bus at every run. Off by default, so that such a load is refused.
    #[must_use]
    pub fn offload(mut self, offload: bool) -> Self {
        self.offload = offload;
        self
    }

    /// Whether a call on a GPU that repeats with inputs of the same shapes is captured as a CUDA
    /// graph, and is one launch from then on. [`Model::cuda_graphs`](crate::Model::cuda_graphs) tells
    /// how that went. By default only the engine's language models use graphs.
    ///
    /// While a call is being captured, CUDA lets no other thread wait for the whole device.
    #[must_use]
    pub fn cuda_graphs(mut self, use_graphs: bool) -> Self {
        self.cuda_graphs = Some(use_graphs);
        self
    }

    /// Times each operator and kernel of every call, for [`Model::take_profile`](crate::Model::take_profile).
    /// On a GPU, calls then wait for each of those, and use no CUDA graphs.
    #[must_use]
    pub fn profile(mut self, is_profiled: bool) -> Self {
        self.profile = is_profiled;
        self
    }

    /// Calls `observer` before the first chunk goes to a GPU and after each, from one reader at a
    /// time. If it breaks, the load ends with
    /// [`Cancelled`](crate::ErrorKind::Cancelled).
    #[must_use]
    pub fn on_progress(
        mut self,
        observer: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.observer = Observer(Arc::new(observer));
        self
    }

    /// For a model to keep. The observer belongs to the load, and ends with it.
    pub(crate) fn without_observer(&self) -> Self {
        Self { observer: Self::default().observer, ..self.clone() }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("..")
    }
}

impl fmt::Display for LoadMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Mmap => "mmap",
            Self::Read => "read",
            Self::Direct => "direct",
        })
    }
}
