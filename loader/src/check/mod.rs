//! The check step: can this artifact run here, and on which backend? None of its code runs.

mod gpu;

use aotload_abi::{Host, System};
pub(crate) use gpu::ready_gpu;
use object::elf::STB_WEAK;

use crate::open::Artifact;
use crate::{Backend, Device, ErrorKind};

pub(crate) fn backend_for(artifact: &Artifact, system: &System) -> Result<Backend, ErrorKind> {
    check_instructions(artifact)?;
    check_imports(artifact, Backend::Native, system)?;
    Ok(Backend::Native)
}

pub(crate) fn device_for(artifact: &Artifact, asked: Option<Device>) -> Result<Device, ErrorKind> {
    let is_cuda = artifact.elf.imports().any(|symbol| symbol.name.starts_with("cuda"));
    match asked {
        None => Ok(if is_cuda { Device::Cuda(0) } else { Device::Cpu }),
        Some(device) if (device != Device::Cpu) == is_cuda => Ok(device),
        Some(device) => Err(ErrorKind::WrongDevice(device)),
    }
}

/// Those of torch 2.8 and later name the variable that turns them on.
pub(crate) fn has_input_checks(artifact: &Artifact) -> bool {
    let code = artifact.elf.code().map(|part| &artifact.elf.bytes[part]);
    code.iter().any(|code| memchr::memmem::find(code, b"AOTI_RUNTIME_CHECK_INPUTS\0").is_some())
}

/// The file does not say what `-march=native` meant, but its vector functions tell their width.
fn check_instructions(artifact: &Artifact) -> Result<(), ErrorKind> {
    let sets = [
        ("AVX-512", ["f16", "d8"], is_x86_feature_detected!("avx512f")),
        ("AVX2", ["f8", "d4"], is_x86_feature_detected!("avx2")),
    ];
    let functions = artifact
        .elf
        .imports()
        .filter_map(|symbol| symbol.name.strip_prefix("Sleef_")?.split('_').next());
    for function in functions {
        for (set, vectors, present) in sets {
            if !present && vectors.iter().any(|vector| function.ends_with(vector)) {
                let problem = format!(
                    "it was compiled for {set}, which this CPU lacks; export it on this machine"
                );
                return Err(ErrorKind::Unsupported(problem));
            }
        }
    }
    Ok(())
}

fn check_imports(artifact: &Artifact, backend: Backend, system: &System) -> Result<(), ErrorKind> {
    // libtorch versions none of its symbols, so one with a version is for the dynamic linker.
    let mut missing: Vec<String> = (artifact.elf.imports())
        .filter(|symbol| !symbol.versioned && symbol.entry.st_info.st_bind() != STB_WEAK)
        .filter(|symbol| !Host::supplies(backend, symbol.name) && !system.defines(symbol.name))
        .map(|symbol| symbol.name.into())
        .collect();
    missing.sort();
    if missing.is_empty() { Ok(()) } else { Err(ErrorKind::UnsupportedImports(missing)) }
}
