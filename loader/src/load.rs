//! A load, from top to bottom.

use std::path::Path;
use std::time::Instant;

use aotload_abi::{Host, Settings, System};

use crate::open::{self, MappedFile};
use crate::{
    Device, Error, ErrorKind, LoadOptions, LoadReport, MemoryMonitor, Model, check, link, place,
    plan, survey, threads,
};

impl LoadOptions {
    /// Loads a `.so` or a `.pt2`, told apart by content. The file is never written to.
    ///
    /// # Safety
    ///
    /// An artifact is native code, and loading it runs it. The caller promises that:
    ///
    /// - the file and its cubins are what AOTInductor compiled, for instructions that this CPU has;
    /// - a bare `.so` from torch 2.12 or later gets no more threads than its exporting machine had cores;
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
            let system = System::get()?;
            let device = check::device_for(&artifact, self.device)?;
            let backend = check::backend_for(&artifact, system)?;
            let threads = threads::team_size(self.threads, &artifact, system)?;
            let gpu = match device {
                Device::Cpu => None,
                Device::Cuda(index) => Some(check::ready_gpu(&artifact, path, index)?),
            };
            let weights = file.writable(artifact.weights.clone());
            let host = Host::new(
                system,
                Settings { backend, weights, threads, check_inputs: self.check_inputs, gpu },
            );
            // SAFETY: the caller vouches for the code, and the model drops `file` last.
            let linked = unsafe { link::link(&artifact, host, weights) }?;
            let constants = survey::survey(&linked, &artifact)?;
            let plan = plan::plan(&constants);
            // SAFETY: the plan is for this survey of this file, which the model drops last.
            let (instance, gpu) = unsafe { place::place(linked, &plan, &file, self) }?;
            let report = LoadReport {
                backend,
                device,
                threads,
                weight_bytes: artifact.weights.len() as u64,
                misaligned_weight_bytes: plan.misaligned_bytes,
                gpu,
                duration: started.elapsed(),
                memory: Default::default(),
            };
            Ok((instance, constants, report))
        })?;
        report.memory = monitor.peaks();
        Ok(Model { instance, file, path: path.into(), constants, report })
    }
}
