//! The check step: can this artifact run here, and on which backend? None of its code runs.

mod backend;
mod gpu;
mod installation;
mod instructions;
mod kernels;
mod python;
mod system;

use aotload_abi::{Gpu, System};
pub(crate) use backend::{Chosen, beyond_native, choose_backend, summary};
pub(crate) use gpu::{can_use_storage, ready_gpu};
pub(crate) use instructions::Instructions;
pub(crate) use kernels::OwnKernels;
pub(crate) use python::site_packages;
pub(crate) use system::{check_libraries, is_replaced, is_torchs};

use crate::open::Artifact;
use crate::threads::Threads;
use crate::{Backend, Constant, Device, ErrorKind, LoadOptions, WeightLayout};

/// Shows that this machine can execute an artifact's code, which is all that a survey needs.
pub(crate) struct Runnable {
    pub system: &'static System,
    pub instructions: Instructions,
}

impl Runnable {
    pub fn check(artifact: &Artifact, options: &LoadOptions) -> Result<Self, ErrorKind> {
        let (system, instructions) = (System::get()?, Instructions::of(&artifact.elf));
        instructions.check()?;
        check_libraries(&artifact.elf, system, &options.operator_libraries)?;
        Ok(Self { system, instructions })
    }
}

/// What a load will compute with.
pub(crate) struct Checked {
    pub chosen: Chosen,
    pub threads: Threads,
    pub gpu: Option<Gpu>,
}

/// It stops at the first problem, where `inspect` goes on to list them all.
pub(crate) fn check(
    artifact: &Artifact,
    &Runnable { system, .. }: &Runnable,
    device: Device,
    options: &LoadOptions,
    lacking: &[String],
) -> Result<Checked, ErrorKind> {
    check_weights(artifact, options)?;
    let chosen = choose_backend(artifact, lacking, options)?;
    let mut threads = Threads::choose(options, artifact, system)?;
    if chosen.backend() == Backend::Libtorch {
        // Its operators and the artifact's kernels take their count from the same setting.
        threads.team = threads.kernels;
    }
    let gpu = match device {
        Device::Cpu => None,
        Device::Cuda(index) => Some(ready_gpu(artifact, chosen.backend(), index)?),
    };
    Ok(Checked { chosen, threads, gpu })
}

/// What the native backend lacks that only a survey shows.
pub(crate) fn found_lacking(constants: &[Constant]) -> Option<[String; 1]> {
    constants.iter().any(|it| it.record.needs_libtorch).then(|| [backend::PACKED_LAYOUT.into()])
}

pub(crate) fn device_for(artifact: &Artifact, asked: Option<Device>) -> Result<Device, ErrorKind> {
    let others =
        [("hipMalloc", "an AMD GPU"), ("aoti_torch_get_current_sycl_queue", "an Intel GPU")];
    if let Some((_, other)) = others.iter().find(|(import, _)| artifact.elf.has_import(import)) {
        let problem = format!("it was compiled for {other}; export it for the CPU or for CUDA");
        return Err(ErrorKind::Unsupported(problem));
    }
    let is_cuda = artifact.is_cuda();
    match asked {
        None => Ok(if is_cuda { Device::Cuda(0) } else { Device::Cpu }),
        Some(device) if (device != Device::Cpu) == is_cuda => Ok(device),
        Some(device) => Err(ErrorKind::WrongDevice(device)),
    }
}

pub(crate) fn check_weights(artifact: &Artifact, options: &LoadOptions) -> Result<(), ErrorKind> {
    let are_given = artifact.holds_weights()
        || artifact.layout == WeightLayout::Pickled
        || !options.weights.is_empty()
        || options.defer_weights;
    if are_given { Ok(()) } else { Err(ErrorKind::WeightsAbsent) }
}
