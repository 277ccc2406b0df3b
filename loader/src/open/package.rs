//! Finds one model's files, wherever they lie: in a `.pt2`, in a folder, or beside a library.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memchr::memmem;

use super::archive::Archive;
use super::folder::Folder;
use super::members::Members;
use super::models::{Choice, DEFAULT_MODEL, belongs_to, choose, file_name};
use super::{Elf, MappedFile, Part, Pickled, foreign, limits, pickled};
use crate::{ErrorKind, Packaging};

pub(super) const METADATA: &str = "_metadata.json";
pub(super) const MANIFEST: &str = "aotload_manifest.json";
pub(super) const NODES: &str = ".json";
pub(super) const CUBIN_SUFFIXES: [&str; 2] = [".cubin", ".fatbin"];
const BLOB: &str = "_weights.blob";
pub(super) const KERNEL_SOURCE: &str = ".kernel.cpp";
/// It is named like the library. Before torch 2.7, it has the kernels too.
pub(super) const WRAPPER_SOURCE: &str = ".cpp";

pub(crate) struct Package {
    pub packaging: Packaging,
    /// All that it holds. A bare library has none.
    pub models: Vec<String>,
    pub model: Option<String>,
    /// Of the library, or of the package that holds it.
    pub path: PathBuf,
    /// Its other files, unless it is an archive.
    pub other_paths: Vec<String>,
    pub(super) library: Part,
    pub(super) blob: Option<Part>,
    pub pickled: BTreeMap<String, Pickled>,
    /// The model's small files. The name is a cubin's own, and for the others their suffix.
    pub(super) companions: Vec<(String, Vec<u8>)>,
}

impl Package {
    pub fn open(path: &Path, choice: Choice) -> Result<Self, ErrorKind> {
        if path.is_dir() {
            return Self::of_members(&mut Folder::open(path)?, Packaging::Folder, choice);
        }
        let whole = Part::whole(MappedFile::open(path)?);
        let (bytes, ration) = (whole.bytes(), Cell::new(0));
        if bytes.starts_with(b"PK") {
            let mut archive = Archive::open(&whole.file, &ration)?;
            let package = Self::of_members(&mut archive, Packaging::Archive, choice)?;
            whole.file.check_unchanged().map(|()| Self {
                path: path.into(),
                other_paths: Vec::new(),
                ..package
            })
        } else if !bytes.starts_with(b"\x7fELF") {
            Err(foreign::refusal_of_file(bytes))
        } else if let Choice::Named(name) = choice {
            Err(ErrorKind::InvalidInput(format!(
                "is a bare library, and has no model called {name}"
            )))
        } else {
            Self::of_library(whole, path)
        }
    }

    fn of_members(
        members: &mut impl Members,
        packaging: Packaging,
        choice: Choice,
    ) -> Result<Self, ErrorKind> {
        let names = members.names();
        let (models, model) = choose(&names, packaging, choice)?;
        let is_own = |name: &&String| belongs_to(name, &model);
        let mut libraries =
            Vec::from_iter(names.iter().filter(is_own).filter(|it| it.ends_with(".so")));
        if libraries.iter().any(|name| name.ends_with(".wrapper.so")) {
            libraries.retain(|name| name.ends_with(".wrapper.so"));
        }
        let [library] = libraries[..] else {
            let count = libraries.len();
            return Err(ErrorKind::Unsupported(format!(
                "it has {count} libraries for its model {model}; give one of them"
            )));
        };
        let (part, own) =
            (members.map(library)?, Vec::from_iter(names.iter().filter(is_own).cloned()));
        let mut package = Self::with_library(part, library.as_ref(), packaging);
        package.add_companions(members, &own, &[library.trim_end_matches(".so").into()])?;
        let pickled = pickled::weights_in(members, &own)?;
        Ok(Self { models, model: Some(model), other_paths: names, pickled, ..package })
    }

    /// Its files are named after it, or after the source that it was compiled from.
    fn of_library(library: Part, path: &Path) -> Result<Self, ErrorKind> {
        let source =
            Elf::parse(library.bytes())?.source_stem().map(|stem| path.with_file_name(stem));
        let stems = source.clone().into_iter().chain([path.with_extension("")]);
        let stems = Vec::from_iter(stems.map(|stem| stem.to_string_lossy().into_owned()));
        let paths = stems
            .iter()
            .flat_map(|it| [METADATA, NODES, BLOB].map(|end| format!("{it}{end}").into()));
        // The source has a hash for its name, so one with that name is this library's.
        let wrapper =
            source.iter().map(|stem| format!("{}{WRAPPER_SOURCE}", stem.display()).into());
        let paths = paths.chain(wrapper).chain(source.as_deref().and_then(kernel_source_beside));
        let (mut folder, mut package) =
            (Folder::of_files(paths), Self::with_library(library, path, Packaging::Library));
        let names = folder.names();
        package
            .add_companions(&mut folder, &names, &stems)
            .map(|()| Self { other_paths: names, ..package })
    }

    fn with_library(library: Part, path: &Path, packaging: Packaging) -> Self {
        let (models, companions, path) = (Vec::new(), Vec::new(), path.into());
        let (other_paths, pickled) = (Vec::new(), BTreeMap::new());
        Self {
            packaging,
            models,
            model: None,
            path,
            other_paths,
            library,
            blob: None,
            pickled,
            companions,
        }
    }

    fn add_companions(
        &mut self,
        members: &mut impl Members,
        names: &[String],
        stems: &[String],
    ) -> Result<(), ErrorKind> {
        let named = |suffix: &str| {
            stems
                .iter()
                .find_map(|stem| names.iter().find(|it| it.strip_suffix(suffix) == Some(stem)))
        };
        // Some are named after a source that is not the library's. Other JSON files have a `_`.
        let only = |suffix: &str| {
            let is_one =
                |name: &str| name.ends_with(suffix) && (suffix != NODES || !name.contains('_'));
            names.iter().find(|name| is_one(file_name(name)))
        };
        let kinds = [METADATA, MANIFEST, NODES, KERNEL_SOURCE]
            .map(|it| (it, named(it).or_else(|| only(it))));
        let kinds = kinds.into_iter().chain([(WRAPPER_SOURCE, named(WRAPPER_SOURCE))]);
        let cubins = names.iter().filter(|it| is_cubin(it.as_ref()));
        let wanted = kinds.filter_map(|(kind, name)| Some((kind, name?)));
        let mut total = 0u64;
        for (key, name) in wanted.chain(cubins.map(|name| (file_name(name), name))) {
            let len = members.len(name)?;
            total = total.saturating_add(len);
            if name.ends_with(".json") && len > limits::JSON_BYTES {
                return Err(limits::too_large(name, limits::JSON_BYTES));
            } else if total > limits::COMPANION_BYTES {
                return Err(limits::too_large("its source and GPU code", limits::COMPANION_BYTES));
            }
            self.companions.push((key.into(), members.read(name)?));
        }
        self.blob = named(BLOB).or_else(|| only(BLOB)).map(|name| members.map(name)).transpose()?;
        Ok(())
    }

    pub fn has_obvious_model(&self) -> bool {
        self.models.len() < 2 || self.models.iter().any(|name| name == DEFAULT_MODEL)
    }

    /// The files that are mapped.
    pub fn files(&self) -> Vec<Arc<MappedFile>> {
        let pickled = self
            .pickled
            .values()
            .map(|it| &it.part)
            .filter(|it| !Arc::ptr_eq(&it.file, &self.library.file));
        self.blob
            .iter()
            .chain([&self.library])
            .chain(pickled)
            .map(|part| Arc::clone(&part.file))
            .collect()
    }

    /// What was compressed, and now lies in the temporary folder.
    pub fn inflated_bytes(&self) -> u64 {
        self.files().iter().filter(|file| file.is_scratch()).map(|it| it.bytes().len() as u64).sum()
    }
}

pub(super) fn is_cubin(path: &Path) -> bool {
    CUBIN_SUFFIXES.iter().any(|suffix| path.as_os_str().as_bytes().ends_with(suffix.as_bytes()))
}

/// The kernels' source has another name than the wrapper's, but mentions that in its first line.
fn kernel_source_beside(wrapper_stem: &Path) -> Option<PathBuf> {
    let name = wrapper_stem.file_name()?.as_encoded_bytes();
    let is_its_own = |path: &PathBuf| {
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start));
        read.is_ok() && memmem::find(&start, name).is_some()
    };
    let paths = fs::read_dir(wrapper_stem.with_file_name(".")).ok()?.flatten().map(|it| it.path());
    let sources =
        paths.take(limits::MEMBERS).filter(|it| it.to_string_lossy().ends_with(KERNEL_SOURCE));
    sources.filter(|path| path.is_file()).find(is_its_own)
}
