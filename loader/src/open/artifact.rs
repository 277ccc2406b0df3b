//! An artifact, understood but not yet run.

use std::collections::BTreeMap;
use std::fmt;

use aotload_abi::backends::ProxyNodes;
use serde_json::Value;

use super::package::{KERNEL_SOURCE, MANIFEST, METADATA, NODES, WRAPPER_SOURCE};
use super::{Elf, Package, Part, TorchVersions};
use crate::ErrorKind;

/// Where an artifact's weights lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightLayout {
    /// In a section of its library.
    Linked,
    /// After the end of its library.
    Appended,
    /// In a file of their own, beside the library.
    Blob,
    /// In files of the package that its models can share, from an export with `pickle_weights`.
    Pickled,
    /// It was exported without them.
    Absent,
}

impl fmt::Display for WeightLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Linked => "linked",
            Self::Appended => "appended",
            Self::Blob => "blob",
            Self::Pickled => "pickled",
            Self::Absent => "absent",
        })
    }
}

pub(crate) struct Artifact<'a> {
    pub package: &'a Package,
    pub elf: Elf<'a>,
    pub layout: WeightLayout,
    /// Empty if they are absent, or in a blob that was not found.
    pub weights: Part,
    pub metadata: BTreeMap<String, String>,
    pub versions: TorchVersions,
}

impl<'a> Artifact<'a> {
    pub fn of(package: &'a Package) -> Result<Self, ErrorKind> {
        let library = &package.library;
        let elf = Elf::parse(library.bytes())?;
        let (layout, weights) = match (elf.blob_len(), &package.blob) {
            (Some(len), Some(blob)) if blob.range.len() as u64 == len => {
                (WeightLayout::Blob, blob.clone())
            }
            (Some(len), Some(blob)) => {
                let found = blob.range.len();
                return Err(ErrorKind::Damaged(format!(
                    "its blob of weights has {found} of {len} bytes"
                )));
            }
            (Some(_), None) => (WeightLayout::Blob, library.part(0..0)),
            _ if elf.lacks_weights() && !package.pickled.is_empty() => {
                (WeightLayout::Pickled, library.part(elf.weights.clone()))
            }
            _ if elf.lacks_weights() => (WeightLayout::Absent, library.part(elf.weights.clone())),
            _ if elf.weights_appended => {
                (WeightLayout::Appended, library.part(elf.weights.clone()))
            }
            _ => (WeightLayout::Linked, library.part(elf.weights.clone())),
        };
        let (metadata, versions) = (BTreeMap::new(), TorchVersions::of(&elf));
        let mut artifact = Self { package, elf, layout, weights, metadata, versions };
        if let Some(json) = artifact.companion(METADATA) {
            let entries: BTreeMap<String, Value> = serde_json::from_slice(json)
                .map_err(|error| ErrorKind::Damaged(format!("its metadata: {error}")))?;
            let text =
                |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
            artifact.metadata.extend(entries.into_iter().map(|(key, value)| (key, text(value))));
        }
        Ok(artifact)
    }

    pub fn holds_weights(&self) -> bool {
        match self.layout {
            WeightLayout::Absent | WeightLayout::Pickled => false,
            WeightLayout::Blob => self.package.blob.is_some(),
            _ => true,
        }
    }

    pub fn is_cuda(&self) -> bool {
        self.elf.imports().any(|symbol| symbol.name.starts_with("cuda"))
    }

    /// Those of torch 2.7 and later name the variable that turns them on.
    pub fn has_input_checks(&self) -> bool {
        self.elf.mentions("AOTI_RUNTIME_CHECK_INPUTS\0")
    }

    pub fn manifest(&self) -> Option<&'a [u8]> {
        self.companion(MANIFEST)
    }

    /// The C++ that its kernels were compiled from, if that is in the package or beside the library.
    pub fn kernel_source(&self) -> Option<&'a [u8]> {
        self.companion(KERNEL_SOURCE)
    }

    /// The same for the code that calls them.
    pub fn wrapper_source(&self) -> Option<&'a [u8]> {
        self.companion(WRAPPER_SOURCE)
    }

    /// The operators that it calls through a proxy executor, if it does.
    pub fn proxy_nodes(&self) -> Result<Option<ProxyNodes>, ErrorKind> {
        if !self.elf.has_import("aoti_torch_proxy_executor_call_function") {
            return Ok(None);
        }
        let json = self.companion(NODES).ok_or_else(|| {
            let name = self.elf.source_stem().unwrap_or("NAME");
            ErrorKind::Unsupported(format!(
                "the list of its operators is missing; copy the export's {name}.json beside it"
            ))
        })?;
        let damaged = |error| ErrorKind::Damaged(format!("the list of its operators: {error}"));
        ProxyNodes::parse(json).map(Some).map_err(damaged)
    }

    pub(super) fn companion(&self, key: &str) -> Option<&'a [u8]> {
        self.package.companions.iter().find(|(name, _)| name == key).map(|(_, bytes)| &**bytes)
    }
}
