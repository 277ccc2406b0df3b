//! The checks of a CUDA artifact, which leave its GPU ready for the weights.

use std::os::unix::ffi::OsStrExt;

use aotload_abi::{ForkDelay, Gpu, KernelFile};

use super::kernels::{compile, needed_kernels};
use crate::open::{self, Artifact};
use crate::{Backend, ErrorKind};

pub(crate) fn ready_gpu(
    artifact: &Artifact,
    backend: Backend,
    index: usize,
) -> Result<Gpu, ErrorKind> {
    // The driver and the open devices belong to the whole process.
    let _delay = ForkDelay::begin();
    let needed = needed_kernels(artifact).filter(|_| backend == Backend::Native);
    let mut gpu = match needed {
        Some(_) => Gpu::open_with_cublas(index, &super::python::site_packages()),
        None => Gpu::open(index),
    }?;
    // Only the driver knows which architectures and compilers it accepts.
    for cubin in open::cubins(artifact)? {
        let file_name = (!cubin.embedded).then(|| cubin.name.as_bytes());
        // SAFETY: the open step has seen that it is whole.
        match unsafe { gpu.load_cubin(file_name, &cubin.bytes) } {
            Err(error) if error.rejects_image() => {
                let (name, facts) = (cubin.name.display(), gpu.facts());
                let built = cubin.architecture().map(|it| format!(", built for sm_{it}"));
                return Err(ErrorKind::CubinRejected(format!(
                    "{} (sm_{}, CUDA {}) refuses {name}{}: {error}",
                    facts.name,
                    facts.architecture,
                    facts.cuda_version,
                    built.unwrap_or_default(),
                )));
            }
            outcome => outcome?,
        }
    }
    if backend != Backend::Native {
        gpu.stream().avoid_own_kernels();
    } else if needed.is_some_and(|files| !files.is_empty()) {
        // The smallest shows whether the driver can compile any.
        compile(gpu.stream(), &[KernelFile::Copy])?;
    }
    Ok(gpu)
}

/// Whether we would see each use of a weight on this GPU: libtorch's operators hide theirs, and
/// an older driver does not tell which arguments a kernel has.
pub(crate) fn can_use_storage(gpu: Option<&Gpu>, backend: Backend) -> bool {
    backend == Backend::Native && gpu.is_some_and(|gpu| gpu.stream().driver().lists_parameters())
}
