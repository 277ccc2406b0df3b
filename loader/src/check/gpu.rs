//! The checks of a CUDA artifact, which leave its GPU ready for the weights.

use std::os::unix::ffi::OsStrExt;

use aotload_abi::backends::Native;
use aotload_abi::{ForkDelay, Gpu};

use crate::open::{self, Artifact};
use crate::{Backend, ErrorKind, GpuProblem};

pub(crate) fn ready_gpu(
    artifact: &Artifact,
    backend: Backend,
    index: usize,
) -> Result<Gpu, ErrorKind> {
    // The driver and the open devices belong to the whole process.
    let _delay = ForkDelay::begin();
    let mut gpu = Gpu::open(index)?;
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
    if backend == Backend::Native {
        let imports = artifact.elf.imports().map(|symbol| symbol.name);
        Native::prepare(&mut gpu, imports, super::python::site_packages).map_err(|error| {
            match error.rejects_image() {
                true => ErrorKind::NoGpu(GpuProblem::NoCompiler(error.to_string())),
                false => error.into(),
            }
        })?;
    } else {
        gpu.stream().avoid_own_kernels();
    }
    Ok(gpu)
}
