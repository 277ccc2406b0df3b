//! A load, from top to bottom.

use std::path::Path;
use std::time::Instant;

use aotload_abi::{Gpu, Libtorch, Supplier, System, available_host_memory};

use crate::check::{Chosen, Instructions};
use crate::link::Linker;
use crate::open::{Artifact, Choice, Package, while_unchanged};
use crate::plan::{GpuRoom, Room};
use crate::{
    Constant, Device, Error, ErrorKind, GpuReport, LoadOptions, LoadReport, MemoryMonitor, Model,
    StepTime, check, place, plan, survey, threads, weights,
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
        outcome.map_err(|kind| Error::about(path, kind))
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

        let (system, instructions) = (System::get()?, &Instructions::of(&artifact.elf));
        let device = check::device_for(artifact, self.device)?;
        instructions.check()?;
        check::check_libraries(&artifact.elf, system, &self.operator_libraries)?;
        check::check_weights(artifact, self)?;
        let chosen =
            check::choose_backend(artifact, &check::beyond_native(artifact, system), self)?;
        let threads = threads::team_size(self.threads, artifact, system)?;
        let gpu = match device {
            Device::Cpu => None,
            Device::Cuda(index) => Some(check::ready_gpu(artifact, chosen.backend(), index)?),
        };
        clock.end_of("check");

        let linker =
            Linker { artifact, instructions, system, operator_libraries: &self.operator_libraries };
        // SAFETY: the caller vouches for the code, and the package outlives this image.
        let linked = unsafe { survey::link(&linker) }?;
        clock.end_of("link");

        let description = survey::survey(linked)?;
        let (constants, own_weights) = (&description.constants, &artifact.weights);
        let sources = weights::for_load(
            constants,
            description.holds_weights.then_some(own_weights),
            &self.weights,
        )?;
        let misaligned_weight_bytes = weights::misaligned_bytes(constants, &sources);
        clock.end_of("survey");

        let plan = plan::plan(constants, &self.room(gpu.as_ref())?)?;
        let memory = plan.memory;
        clock.end_of("plan");

        // SAFETY: the caller vouches for all the code. The instance keeps the artifact's weights,
        // and the plan and the sources are for its constants.
        let (instance, upload) = unsafe {
            let supplier = self.supplier(&chosen, gpu.is_some())?;
            let linked = linker.link(supplier, gpu, threads, self.check_inputs)?;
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
            checks_inputs: self.check_inputs && artifact.has_input_checks(),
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
        let (metadata, options) = (artifact.metadata.clone(), self.without_observer());
        Ok(Model { instance, path: path.into(), description, metadata, options, report })
    }

    pub(crate) fn choice<'a>(&'a self, otherwise: Choice<'a>) -> Choice<'a> {
        self.model.as_deref().map_or(otherwise, Choice::Named)
    }

    /// # Safety
    /// It runs libtorch and the operator libraries.
    unsafe fn supplier(&self, chosen: &Chosen, with_cuda: bool) -> Result<Supplier, ErrorKind> {
        let Chosen::Libtorch { installation, nodes } = chosen else { return Ok(Supplier::Native) };
        // Without a slash, the dynamic linker would look elsewhere.
        let libraries =
            Vec::from_iter(self.operator_libraries.iter().map(|it| Path::new(".").join(it)));
        // SAFETY: the caller's promise.
        let libtorch =
            unsafe { Libtorch::open(&installation.folder, with_cuda, &libraries, nodes.as_ref()) }?;
        Ok(Supplier::Libtorch(libtorch.into()))
    }

    /// Measures what the plan has to work with.
    pub(crate) fn room(&self, gpu: Option<&Gpu>) -> Result<Room, ErrorKind> {
        let measure = |gpu: &Gpu| {
            let (free, total) = gpu.memory()?;
            self.gpu_room(Device::Cuda(gpu.facts().index), free as u64, total as u64)
        };
        Ok(Room { host: available_host_memory(), gpu: gpu.map(measure).transpose()? })
    }

    pub(crate) fn gpu_room(
        &self,
        device: Device,
        free: u64,
        total: u64,
    ) -> Result<GpuRoom, ErrorKind> {
        let (budget, reserve, may_offload) = (self.device_memory, self.reserve, self.offload);
        let ring = place::Ring::of(self)?.pinned_bytes();
        Ok(GpuRoom { device, free, total, budget, reserve, may_offload, ring })
    }
}

struct Clock {
    last: Instant,
    steps: Vec<StepTime>,
}

impl Clock {
    fn start() -> Self {
        Self { last: Instant::now(), steps: Vec::new() }
    }

    fn end_of(&mut self, name: &'static str) {
        let now = Instant::now();
        self.steps.push(StepTime { name, duration: now - self.last });
        self.last = now;
    }
}
