//! A load, from top to bottom.

use std::path::Path;
use std::time::Instant;

use aotload_abi::{Host, Settings, System};

use crate::open::{self, MappedFile};
use crate::{
    Device, Error, ErrorKind, LoadReport, MemoryMonitor, Model, check, link, place, plan, survey,
    threads,
};

/// How to load an artifact.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    threads: usize,
    check_inputs: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { threads: 0, check_inputs: true }
    }
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of threads that compute: up to 1,024, and no more than a package has room for.
    ///
    /// The default, 0, means one for each physical core, within the process's CPU limits and
    /// `OMP_NUM_THREADS`. An artifact's own kernels ignore this if a count is compiled into them.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Whether the artifact checks the type, sizes and strides of its inputs. On by default.
    ///
    /// Artifacts have these checks from torch 2.8. They miss a wrong rank, and dynamic sizes that
    /// disagree. They also reject size 1 in a dynamic dimension, which works, so turn them off to
    /// decode with a dynamic language model.
    #[must_use]
    pub fn check_inputs(mut self, check: bool) -> Self {
        self.check_inputs = check;
        self
    }

    /// Loads a `.so` or a `.pt2`, told apart by content. The file is never written to.
    ///
    /// # Safety
    ///
    /// An artifact is native code, and loading it runs it. The caller promises that:
    ///
    /// - the file is what AOTInductor compiled, for instructions that this CPU has;
    /// - a bare `.so` from torch 2.16 gets no more threads than its exporting machine had cores;
    /// - every [`Model::run`] gets inputs of the types and shapes that the model was exported
    ///   for, as far as [`LoadOptions::check_inputs`] does not catch a mistake;
    /// - if the model writes to an input, no other thread uses that tensor during the run.
    pub unsafe fn load(&self, path: impl AsRef<Path>) -> Result<Model, Error> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        unsafe { self.steps(path) }.map_err(|kind| Error::about(path, kind))
    }

    /// # Safety
    /// As for [`LoadOptions::load`].
    unsafe fn steps(&self, path: &Path) -> Result<Model, ErrorKind> {
        let (started, monitor) = (Instant::now(), MemoryMonitor::start());
        let file = MappedFile::open(path)?;
        let (instance, constants, mut report) = file.while_unchanged(|| {
            let artifact = open::artifact(file.bytes())?;
            let system = System::get().map_err(ErrorKind::of_abi)?;
            let backend = check::backend_for(&artifact, system)?;
            let threads = threads::team_size(self.threads, &artifact, system)?;
            let weights = file.writable(artifact.weights.clone());
            let host = Host::new(
                system,
                Settings { backend, weights, threads, check_inputs: self.check_inputs },
            );
            // SAFETY: the caller vouches for the code, and the model drops `file` last.
            let linked = unsafe { link::link(&artifact, host, weights) }?;
            let constants = survey::survey(&linked, &artifact)?;
            let plan = plan::plan(&constants);
            // SAFETY: the plan is for this survey of this file, which the model drops last.
            let instance = unsafe { place::place(linked, &plan, &file) }?;
            let report = LoadReport {
                backend,
                device: Device::Cpu,
                threads,
                weight_bytes: artifact.weights.len() as u64,
                misaligned_weight_bytes: plan.misaligned_bytes,
                duration: started.elapsed(),
                memory: Default::default(),
            };
            Ok((instance, constants, report))
        })?;
        report.memory = monitor.peaks();
        Ok(Model { instance, file, path: path.into(), constants, report })
    }
}
