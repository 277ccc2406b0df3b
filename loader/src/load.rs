//! A load, from top to bottom.

use std::path::Path;
use std::time::Instant;

use aotload_abi::{Gpu, Host, Settings, System, available_host_memory};

use crate::open::{self, MappedFile};
use crate::plan::{GpuRoom, Room};
use crate::{
    Device, Error, ErrorKind, LoadOptions, LoadReport, MemoryMonitor, Model, StepTime, check, link,
    place, plan, survey, threads,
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
        let (mut clock, monitor) = (Clock::start(), MemoryMonitor::start());
        let file = MappedFile::open(path)?;
        let (instance, constants, report) = file.while_unchanged(|| {
            let artifact = open::artifact(file.bytes())?;
            clock.end_of("open");

            let system = System::get()?;
            let device = check::device_for(&artifact, self.device)?;
            let backend = check::backend_for(&artifact, system)?;
            let threads = threads::team_size(self.threads, &artifact, system)?;
            let check_inputs = self.check_inputs && check::has_input_checks(&artifact);
            let gpu = match device {
                Device::Cpu => None,
                Device::Cuda(index) => Some(check::ready_gpu(&artifact, path, index)?),
            };
            clock.end_of("check");

            let weights = file.writable(artifact.weights.clone());
            let host = Host::new(system, Settings { backend, weights, threads, check_inputs, gpu });
            // SAFETY: the caller vouches for the code, and the model drops `file` last.
            let linked = unsafe { link::link(&artifact, host, weights) }?;
            clock.end_of("link");

            let constants = survey::survey(&linked, &artifact)?;
            clock.end_of("survey");

            let plan = plan::plan(&constants, &self.room(linked.library.gpu())?)?;
            clock.end_of("plan");

            // SAFETY: the plan is for this survey of this file, which the model drops last.
            let (instance, gpu) = unsafe { place::place(linked, &plan, &file, self) }?;
            clock.end_of("place");

            let report = LoadReport {
                backend,
                device,
                threads,
                checks_inputs: check_inputs,
                weight_bytes: artifact.weights.len() as u64,
                misaligned_weight_bytes: plan.misaligned_bytes,
                paged_bytes: plan.paged_bytes,
                gpu,
                duration: clock.steps.iter().map(|step| step.duration).sum(),
                steps: clock.steps,
                memory: monitor.peaks(),
            };
            Ok((instance, constants, report))
        })?;
        Ok(Model { instance, file, path: path.into(), constants, report })
    }

    /// Measures what the plan has to work with.
    fn room(&self, gpu: Option<&Gpu>) -> Result<Room, ErrorKind> {
        let measure = |gpu: &Gpu| -> Result<_, ErrorKind> {
            let (free, total) = gpu.memory()?;
            Ok(GpuRoom {
                device: Device::Cuda(gpu.facts().index),
                free: free as u64,
                total: total as u64,
                budget: self.device_memory,
                reserve: self.reserve,
                may_offload: self.offload,
                ring: place::Ring::of(self)?.pinned_bytes(),
            })
        };
        Ok(Room { host: available_host_memory(), gpu: gpu.map(measure).transpose()? })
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
