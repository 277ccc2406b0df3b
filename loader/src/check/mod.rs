//! The check step: can this artifact run here, and on which backend? None of its code runs.

mod backend;
mod gpu;
mod installation;
mod instructions;
mod system;

pub(crate) use backend::{Chosen, beyond_native, choose_backend};
pub(crate) use gpu::ready_gpu;
pub(crate) use instructions::Instructions;
pub(crate) use system::{check_libraries, is_replaced, is_torchs};

use crate::open::Artifact;
use crate::{Device, ErrorKind, LoadOptions};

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
    let are_given = artifact.holds_weights() || !options.weights.is_empty();
    if are_given { Ok(()) } else { Err(ErrorKind::WeightsAbsent) }
}
