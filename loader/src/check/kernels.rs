//! Compiles our own GPU kernels for a card, and checks them there once.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::{env, fs, thread};

use aotload_abi::backends::Native;
use aotload_abi::checks::CHECKS;
use aotload_abi::{Gpu, GpuFacts, KernelFile, Stream};

use crate::cache_folder::PassNote;
use crate::open::Artifact;
use crate::{Backend, ErrorKind, GpuProblem};

const NO_CHECKS: &str = "AOTLOAD_NO_KERNEL_CHECKS";

pub(super) fn needed_kernels(artifact: &Artifact) -> Option<Vec<KernelFile>> {
    Native::gpu_kernels(artifact.elf.imports().map(|symbol| symbol.name))
}

pub(super) fn compile(stream: &Stream, files: &[KernelFile]) -> Result<(), ErrorKind> {
    files.iter().try_for_each(|&file| stream.load_kernels(file)).map_err(|error| {
        match error.rejects_image() {
            true => ErrorKind::NoGpu(GpuProblem::NoCompiler(error.to_string())),
            false => error.into(),
        }
    })
}

/// Our own kernels, as far as an artifact needs them.
pub(crate) struct OwnKernels(Option<(Arc<Stream>, Vec<KernelFile>)>);

impl OwnKernels {
    pub fn of(artifact: &Artifact, backend: Backend, gpu: Option<&Gpu>) -> Self {
        let stream =
            gpu.filter(|_| backend == Backend::Native).map(|it| Arc::clone(&it.pool.stream));
        Self(stream.map(|it| (it, needed_kernels(artifact).unwrap_or_default())))
    }

    /// The first time, the driver takes seconds over them.
    pub fn compile_during<T>(
        &self,
        work: impl FnOnce() -> Result<T, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        let Some((stream, files)) = self.0.as_ref().filter(|it| !it.1.is_empty()) else {
            return work();
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().spawn_scoped(scope, || compile(stream, files));
            let outcome = work();
            let compiled = match compiler {
                Ok(compiler) => compiler.join().unwrap_or_else(|panic| resume_unwind(panic)),
                Err(_) => compile(stream, files),
            };
            outcome.and_then(|it| compiled.map(|()| it))
        })
    }

    /// Compares them with the CPU's, unless they have passed on this card and driver before.
    pub fn check(&self, gpu: &Gpu) -> Result<(), ErrorKind> {
        let Some((_, files)) = self.0.as_ref().filter(|_| env::var_os(NO_CHECKS).is_none()) else {
            return Ok(());
        };
        for file in files.iter().copied().chain([KernelFile::Copy]) {
            let note = note(gpu, file);
            if note.as_ref().is_some_and(PassNote::exists) {
                continue;
            }
            match gpu.stream().load_kernels(file) {
                // Without a compiler, the driver makes the copies itself.
                Err(error) if error.rejects_image() => continue,
                outcome => outcome?,
            }
            for check in CHECKS.iter().filter(|it| it.kernels == Some(file)) {
                if let Some(how) = check.on_gpu(gpu).map_err(aotload_abi::Error::from)? {
                    let (name, card) = (check.name, &gpu.facts().name);
                    return Err(ErrorKind::WrongKernel(format!("{name} on {card}: {how}")));
                }
            }
            gpu.trim()?;
            if let Some(note) = note {
                note.write();
            }
        }
        Ok(())
    }
}

/// Where it is noted that these kernels have passed, and in what words.
fn note(gpu: &Gpu, file: KernelFile) -> Option<PassNote> {
    let GpuFacts { name, architecture, cuda_version, .. } = gpu.facts();
    let card = format!("{name} sm_{architecture}");
    let file_name = format!("{file:?}-{:08x}.gpu", crc32fast::hash(card.as_bytes()));
    let driver = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let code = crc32fast::hash(file.ptx().as_bytes());
    let text =
        format!("{card}, CUDA {cuda_version}, {} {code:08x}\n{driver}", env!("CARGO_PKG_VERSION"));
    PassNote::new(&file_name, text)
}
