//! A load, from top to bottom.

use std::path::Path;

use crate::check::{Checked, Chosen, OwnKernels, Runnable};
use crate::clock::Clock;
use crate::link::Linker;
use crate::open::{Artifact, Choice, Package, while_unchanged};
use crate::place::Sharing;
use crate::plan::{Budget, Room};
use crate::{
    Constant, Device, Error, ErrorKind, GpuReport, LoadOptions, LoadReport, MemoryMonitor, Model,
    check, place, plan, survey, weights,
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
    /// - [`LoadOptions::exporter_cores`] is true, and a model with several [runners](LoadOptions::runners)
    ///   does not write to its buffers;
    /// - every [`Model::run`] gets inputs of the types and shapes that the model was exported
    ///   for, if [`LoadOptions::check_inputs`] is off or [`LoadOptions::trust_inputs`] is on;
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
        outcome.map_err(|kind| Error::of_opening(path, self.model.as_deref(), kind))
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
        package.files().iter().try_for_each(|file| file.verify_if_small())?;
        let artifact = &Artifact::of(package)?;
        clock.end_of("open");

        let device = check::device_for(artifact, self.device)?;
        let runnable = &Runnable::check(artifact, self)?;
        let check = |lacking: &[String]| check::check(artifact, runnable, device, self, lacking);
        let mut checked = check(&check::beyond_native(artifact, runnable.system))?;
        clock.end_of("check");

        let linker = Linker::new(artifact, runnable, self);
        // SAFETY: the caller vouches for the code, and the package outlives this image.
        let linked = unsafe { survey::link(&linker) }?;
        clock.end_of("link");

        let description = survey::survey(linked, artifact, self)?;
        let (constants, own_weights) = (&description.constants, &artifact.weights);
        if let (Some(lacking), Chosen::Native { .. }) =
            (check::found_lacking(constants), &checked.chosen)
        {
            checked = check(&lacking)?;
        }
        let Checked { chosen, threads, gpu } = checked;
        let (mut sources, deferred) =
            weights::for_load(constants, artifact, description.holds_weights, self)?;
        let misaligned_weight_bytes = weights::misaligned_bytes(constants, &sources);
        clock.end_of("survey");

        let find = |gpu| Sharing::find(gpu, constants, &mut sources, own_weights);
        let sharing = gpu.as_ref().map(find).unwrap_or_default();
        let runners = self.runners_for(constants)?;
        let model = (&constants[..], &description.manifest);
        let budget = Budget::measure(artifact, model, (runners, threads.team), self);
        let room = Room::measure(gpu.as_ref(), budget, self)?
            .with_storage(check::can_use_storage(gpu.as_ref(), chosen.backend()));
        let plan = plan::plan_some(constants, &weights::given(&sources), &room)?;
        let (memory, shared_bytes) = (plan.memory, sharing.found_bytes(constants));
        clock.end_of("plan");

        let kernels = OwnKernels::of(artifact, chosen.backend(), gpu.as_ref());
        let mut first_gpu = gpu;
        let link_runner = |number: usize| {
            let gpu = match device {
                Device::Cuda(index) if number > 0 => {
                    Some(check::ready_gpu(artifact, chosen.backend(), index)?)
                }
                _ => first_gpu.take(),
            };
            let seed = self.seed.map(|seed| seed.wrapping_add(number as u64));
            // SAFETY: the caller vouches for all the code, and the instance keeps the artifact's weights.
            unsafe { linker.link(linker.backend(&chosen)?, gpu, threads, seed, self.check_inputs) }
        };
        let linked = (0..runners).map(link_runner).collect::<Result<_, _>>()?;
        // SAFETY: the plan and the sources are for this artifact's constants.
        let (mut instance, upload) = kernels.compile_during(|| unsafe {
            place::place(
                (linked, own_weights),
                constants,
                (plan, room.host, sharing),
                sources,
                self,
            )
        })?;
        let gpu = instance.runners.first().gpu();
        gpu.map(|gpu| kernels.check(gpu)).transpose()?;
        let gpu = gpu.zip(upload);
        let gpu = gpu
            .map(|(gpu, upload)| GpuReport::of(gpu, memory, shared_bytes, upload))
            .transpose()?;
        clock.end_of("place");

        let report = LoadReport {
            backend: chosen.backend(),
            libtorch: chosen.libtorch_folder(),
            device,
            threads: threads.team,
            kernel_threads: threads.kernels,
            runners,
            checks_inputs: self.check_inputs && artifact.has_input_checks(),
            weight_bytes: match description.holds_weights {
                true => own_weights.range.len() as u64,
                false => constants.iter().map(Constant::bytes).sum(),
            },
            inflated_bytes: package.inflated_bytes(),
            misaligned_weight_bytes,
            paged_bytes: memory.paged_bytes,
            call_read_bytes: memory.call_read_bytes,
            gpu,
            duration: clock.steps.iter().map(|step| step.duration).sum(),
            steps: clock.steps,
            memory: monitor.peaks(),
        };
        let (path, metadata) = (path.into(), artifact.metadata.clone());
        let calls = self.profile.then(Default::default);
        Ok(Model { instance, path, description, deferred, metadata, report, calls })
    }

    pub(crate) fn runners_for(&self, constants: &[Constant]) -> Result<usize, ErrorKind> {
        match self.runners {
            // Two calls at once would write over each other's positions.
            1..=256 if constants.iter().any(Constant::is_kv_cache) => Ok(1),
            runners @ 1..=256 => Ok(runners),
            other => {
                Err(ErrorKind::InvalidInput(format!("can have 1 to 256 runners, not {other}")))
            }
        }
    }
}
