//! A load, from top to bottom.

use std::path::Path;

use crate::check::{Checked, Runnable};
use crate::clock::Clock;
use crate::link::Linker;
use crate::open::{Artifact, Choice, Package, while_unchanged};
use crate::plan::Room;
use crate::{
    Constant, Error, ErrorKind, GpuReport, LoadOptions, LoadReport, MemoryMonitor, Model, check,
    place, plan, survey, weights,
};

impl LoadOptions {
    /// Loads a `.so`, a `.pt2` or the folder of an unzipped one, told apart by content. No file of
    /// the caller's is ever written to.
    ///
    /// # Safety
    ///
    /// An artifact is native code, and loading it runs it. The caller promises that:
    ///
    /// - the file and its cubins are what AOTInductor compiled, and that libtorch and any operator
    ///   libraries are sound;
    /// - a bare `.so` from torch 2.12 or later gets no more threads than its exporting machine had cores;
    /// - every [`Model::run`] gets inputs of the types and shapes that the model was exported
    ///   for, as far as [`LoadOptions::check_inputs`] does not catch a mistake;
    /// - if the model writes to an input, no other thread uses that tensor during the run.
    pub unsafe fn load(&self, path: impl AsRef<Path>) -> Result<Model, Error> {
        let path = path.as_ref();
        let (clock, monitor) = (Clock::start(), MemoryMonitor::start());
        let outcome = Package::open(path, self.choice(Choice::Obvious)).and_then(|package| {
            // SAFETY: the caller's promise.
            while_unchanged(&package.files(), || unsafe {
                self.steps(path, &package, clock, monitor)
            })
        });
        outcome.map_err(|kind| Error::with_path(path, kind))
    }

    /// # Safety
    /// As for [`LoadOptions::load`].
    unsafe fn steps(
        &self,
        path: &Path,
        package: &Package,
        mut clock: Clock,
        monitor: MemoryMonitor,
    ) -> Result<Model, ErrorKind> {
        let artifact = &Artifact::of(package)?;
        clock.end_of("open");

        let device = check::device_for(artifact, self.device)?;
        let runnable = &Runnable::check(artifact, self)?;
        let Checked { chosen, threads, gpu } = check::check(artifact, runnable, device, self)?;
        clock.end_of("check");

        let linker = Linker::new(artifact, runnable, self);
        // SAFETY: the caller vouches for the code, and the package outlives this image.
        let linked = unsafe { survey::link(&linker) }?;
        clock.end_of("link");

        let description = survey::survey(linked)?;
        let (constants, own_weights) = (&description.constants, &artifact.weights);
        let own = description.holds_weights.then_some(own_weights);
        let (sources, deferred) = weights::for_load(constants, own, self)?;
        let misaligned_weight_bytes = weights::misaligned_bytes(constants, &sources);
        clock.end_of("survey");

        let room = Room::measure(gpu.as_ref(), self)?;
        let plan = plan::plan_some(constants, &weights::given(&sources), &room)?;
        let memory = plan.memory;
        clock.end_of("plan");

        // SAFETY: the caller vouches for all the code. The instance keeps the artifact's weights,
        // and the plan and the sources are for its constants.
        let (instance, upload) = unsafe {
            let backend = linker.backend(&chosen)?;
            let linked =
                linker.link(backend, gpu, threads, self.check_inputs && !self.allow_size_one)?;
            place::place((linked, own_weights), constants, plan, sources, self)
        }?;
        let gpu = instance.container.gpu().zip(upload);
        let gpu = gpu.map(|(gpu, upload)| GpuReport::of(gpu, memory, upload)).transpose()?;
        clock.end_of("place");

        let report = LoadReport {
            backend: chosen.backend(),
            libtorch: chosen.libtorch_folder(),
            device,
            threads,
            checks_inputs: self.check_inputs
                && artifact.has_input_checks()
                && !(self.allow_size_one && description.inputs.is_empty()),
            weight_bytes: match description.holds_weights {
                true => own_weights.range.len() as u64,
                false => constants.iter().map(Constant::bytes).sum(),
            },
            inflated_bytes: package.inflated_bytes(),
            misaligned_weight_bytes,
            paged_bytes: memory.paged_bytes,
            gpu,
            duration: clock.steps.iter().map(|step| step.duration).sum(),
            steps: clock.steps,
            memory: monitor.peaks(),
        };
        let (path, metadata) = (path.into(), artifact.metadata.clone());
        let allows_size_one = self.allow_size_one;
        Ok(Model { instance, path, description, deferred, metadata, allows_size_one, report })
    }
}
