//! Picks the backend: ours if it has all that the artifact imports, and otherwise libtorch.

use std::path::{Path, PathBuf};

use aotload_abi::System;
use aotload_abi::backends::{Native, ProxyNodes};

use super::installation::Installation;
use super::is_torchs;
use crate::open::{Artifact, MappedFile, defined_symbols};
use crate::{Backend, ErrorKind, LoadOptions};

const PROXY: &str = "aoti_torch_proxy_executor_call_function";
/// An artifact imports this if freezing has packed any of its weights.
pub(crate) const PACKED_LAYOUT: &str = "aoti_torch_layout__mkldnn";
/// The native backend takes no packed weights with these.
const UNLESS_PACKED: [&str; 2] =
    ["aoti_torch_cpu_mkldnn_rnn_layer", "aoti_torch_dtype_float8_e4m3fn"];

pub(crate) enum Chosen {
    Native { nodes: Option<ProxyNodes> },
    Libtorch { installation: Installation, nodes: Option<ProxyNodes> },
}

impl Chosen {
    pub fn backend(&self) -> Backend {
        if matches!(self, Self::Native { .. }) { Backend::Native } else { Backend::Libtorch }
    }

    pub fn libtorch_folder(&self) -> Option<PathBuf> {
        let Self::Libtorch { installation, .. } = self else { return None };
        Some(installation.folder.clone())
    }
}

/// The imports that the native backend lacks, or cannot serve for this artifact, in order.
pub(crate) fn beyond_native(artifact: &Artifact, system: &System) -> Vec<String> {
    let is_served = |name| match name {
        PROXY => artifact
            .proxy_nodes()
            .is_ok_and(|it| lacking_operators(artifact, it.as_ref()).is_empty()),
        PACKED_LAYOUT => {
            !artifact.is_cuda() && !UNLESS_PACKED.iter().any(|it| artifact.elf.has_import(it))
        }
        _ => Native::supplies(name),
    };
    let lacking = artifact.elf.imports().filter(|it| !is_served(it.name) && is_torchs(it, system));
    let mut names = Vec::from_iter(lacking.map(|import| import.name.to_owned()));
    names.sort();
    names
}

fn lacking_operators<'a>(artifact: &Artifact, nodes: Option<&'a ProxyNodes>) -> Vec<&'a str> {
    match nodes {
        Some(nodes) if artifact.is_cuda() => nodes.operators().collect(),
        nodes => nodes.into_iter().flat_map(Native::lacking_operators).collect(),
    }
}

pub(crate) fn choose_backend(
    artifact: &Artifact,
    lacking: &[String],
    options: &LoadOptions,
) -> Result<Chosen, ErrorKind> {
    if lacking.is_empty() && options.backend != Some(Backend::Libtorch) {
        return Ok(Chosen::Native { nodes: artifact.proxy_nodes()? });
    }
    let own = ["aoti_torch_cpu_aotload_", "aoti_torch_cuda_aotload_"];
    if artifact.elf.imports().any(|it| own.iter().any(|start| it.name.starts_with(start))) {
        // Such a package calls operators that no libtorch has.
        return Err(match lacking {
            [] => {
                ErrorKind::InvalidInput("has format 2, which only the native backend runs".into())
            }
            _ => ErrorKind::Unsupported(format!(
                "it has format 2, and calls {}, which aotload lacks; export it again",
                lacking.join(", ")
            )),
        });
    } else if options.backend == Some(Backend::Native) {
        return Err(ErrorKind::UnsupportedImports(summary(artifact, lacking)));
    }
    let nodes = artifact.proxy_nodes()?;
    let is_exact = artifact.elf.imports().any(|it| is_cxx(it.name) || it.name == PACKED_LAYOUT);
    let versions = match artifact.versions {
        versions if is_exact => versions.to_string(),
        versions => format!("2.{} or later", versions.first),
    };
    let refuse =
        |reason| ErrorKind::NoLibtorch { versions, needed_for: summary(artifact, lacking), reason };
    let candidates = match Installation::candidates(options.libtorch.as_deref()) {
        Ok(candidates) => candidates,
        Err(reason) => return Err(refuse(reason)),
    };
    let mut first_reason = None;
    for installation in candidates {
        let reason = if !installation.suits(artifact.versions, is_exact) {
            format!("found {installation}")
        } else if artifact.is_cuda() && !installation.folder.join("libtorch_cuda.so").is_file() {
            format!("{installation} has no CUDA")
        } else {
            check_imports(artifact, lacking, &installation.folder, &options.operator_libraries)?;
            return Ok(Chosen::Libtorch { installation, nodes });
        };
        first_reason.get_or_insert(reason);
    }
    Err(refuse(first_reason.unwrap_or("none was found".into())))
}

fn is_cxx(symbol: &str) -> bool {
    symbol.starts_with("_Z")
        && ["2at", "3c10", "5torch", "6caffe2"].iter().any(|it| symbol.contains(it))
}

/// What libtorch is needed for, in words that a user can look up.
pub(crate) fn summary(artifact: &Artifact, lacking: &[String]) -> Vec<String> {
    let nodes = artifact.proxy_nodes().ok().flatten();
    let plain = lacking.iter().filter(|name| !is_cxx(name) && (*name != PROXY || nodes.is_none()));
    let described = |name: &String| match &**name {
        PACKED_LAYOUT => "frozen weights, in a layout that only oneDNN knows".into(),
        PROXY => "the operators of its proxy executor".into(),
        _ => name.clone(),
    };
    let mut names = Vec::from_iter(plain.map(described));
    names.extend(lacking_operators(artifact, nodes.as_ref()).into_iter().map(String::from));
    names.sort();
    names.dedup();
    names.extend(lacking.iter().any(|name| is_cxx(name)).then(|| "its C++ interface".into()));
    names
}

fn check_imports(
    artifact: &Artifact,
    lacking: &[String],
    folder: &Path,
    operator_libraries: &[PathBuf],
) -> Result<(), ErrorKind> {
    let own = ["libtorch_cpu.so", "libc10.so", "libtorch_cuda.so", "libc10_cuda.so"];
    let own = own[..if artifact.is_cuda() { 4 } else { 2 }].iter().map(|name| folder.join(name));
    // libtorch brings the CUDA runtime with it.
    let mut missing = Vec::from_iter(lacking.iter().filter(|it| !it.starts_with("cuda")).cloned());
    for path in operator_libraries.iter().cloned().chain(own) {
        let unreadable = |reason| ErrorKind::Link(format!("{} {reason}", path.display()));
        for name in defined_symbols(MappedFile::open(&path).map_err(unreadable)?.bytes()) {
            if let Ok(at) = missing.binary_search_by(|it| it.as_bytes().cmp(name)) {
                missing.remove(at);
            }
        }
    }
    if missing.is_empty() { Ok(()) } else { Err(ErrorKind::UnknownImports(missing)) }
}
