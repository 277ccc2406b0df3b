//! Finds one model's files, wherever they lie: in a `.pt2`, in a folder, or beside a library.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::archive::Archive;
use super::folder::Folder;
use super::{Elf, MappedFile, Part, foreign, limits};
use crate::{ErrorKind, Packaging};

/// What torch calls the model of a package that has only one.
const DEFAULT_MODEL: &str = "model";

pub(super) const METADATA: &str = "_metadata.json";
pub(super) const NODES: &str = ".json";
const BLOB: &str = "_weights.blob";
pub(super) const KERNEL_SOURCE: &str = ".kernel.cpp";
/// Comes before an attachment's own name.
const ATTACHMENT: &str = "aotload_";

type Attachments = BTreeMap<String, Vec<u8>>;

/// The files of a package, by their paths.
pub(super) trait Members {
    fn names(&self) -> Vec<String>;
    fn len(&mut self, name: &str) -> Result<u64, ErrorKind>;
    fn read(&mut self, name: &str) -> Result<Vec<u8>, ErrorKind>;
    fn map(&mut self, name: &str) -> Result<Part, ErrorKind>;
}

/// Which of a package's models is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Choice<'a> {
    Named(&'a str),
    /// The only one, or the one with torch's default name.
    Obvious,
    /// That, or else the first.
    Any,
}

pub(crate) struct Package {
    pub packaging: Packaging,
    /// All that it holds. A bare library has none.
    pub models: Vec<String>,
    pub model: Option<String>,
    /// Of the library, or of the package that holds it.
    pub path: PathBuf,
    pub(super) library: Part,
    pub(super) blob: Option<Part>,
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
            whole.file.check_unchanged().map(|()| Self { path: path.into(), ..package })
        } else if !bytes.starts_with(b"\x7fELF") {
            Err(ErrorKind::NotAnArtifact(foreign::describe(bytes).into()))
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
        Ok(Self { models, model: Some(model), ..package })
    }

    /// Its files are named after it, or after the source that it was compiled from.
    fn of_library(library: Part, path: &Path) -> Result<Self, ErrorKind> {
        let source =
            Elf::parse(library.bytes())?.source_stem().map(|stem| path.with_file_name(stem));
        let stems = source.into_iter().chain([path.with_extension("")]);
        let stems = Vec::from_iter(stems.map(|stem| stem.to_string_lossy().into_owned()));
        let paths = stems
            .iter()
            .flat_map(|it| [METADATA, NODES, BLOB].map(|end| format!("{it}{end}").into()));
        let (mut folder, mut package) =
            (Folder::of_files(paths), Self::with_library(library, path, Packaging::Library));
        let names = folder.names();
        package.add_companions(&mut folder, &names, &stems).map(|()| package)
    }

    fn with_library(library: Part, path: &Path, packaging: Packaging) -> Self {
        let (models, companions, path) = (Vec::new(), Vec::new(), path.into());
        Self { packaging, models, model: None, path, library, blob: None, companions }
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
        let kinds = [METADATA, NODES, KERNEL_SOURCE].map(|it| (it, named(it).or_else(|| only(it))));
        let cubins = names.iter().filter(|it| it.ends_with(".cubin") || it.ends_with(".fatbin"));
        let wanted = kinds.into_iter().filter_map(|(kind, name)| Some((kind, name?)));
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
        self.blob.iter().chain([&self.library]).map(|part| Arc::clone(&part.file)).collect()
    }

    /// What was compressed, and now lies in the temporary folder.
    pub fn inflated_bytes(&self) -> u64 {
        self.files().iter().filter(|file| file.is_scratch()).map(|it| it.bytes().len() as u64).sum()
    }
}

/// The files that `aotload export` has put beside a model, by their own names.
pub(crate) fn attachments(path: &Path, choice: Choice) -> Result<Attachments, ErrorKind> {
    if path.is_dir() {
        return attachments_among(&mut Folder::open(path)?, Packaging::Folder, choice);
    }
    let (file, ration) = (Arc::new(MappedFile::open(path)?), Cell::new(0));
    if !file.bytes().starts_with(b"PK") {
        return Ok(Attachments::new());
    }
    let found = attachments_among(&mut Archive::open(&file, &ration)?, Packaging::Archive, choice);
    file.check_unchanged().and(found)
}

fn attachments_among(
    members: &mut impl Members,
    packaging: Packaging,
    choice: Choice,
) -> Result<Attachments, ErrorKind> {
    let (names, mut found, mut total) = (members.names(), Attachments::new(), 0u64);
    let (_, model) = choose(&names, packaging, choice)?;
    for name in names.iter().filter(|name| belongs_to(name, &model)) {
        let Some(own_name) = file_name(name).strip_prefix(ATTACHMENT) else { continue };
        total = total.saturating_add(members.len(name)?);
        if total > limits::COMPANION_BYTES {
            return Err(limits::too_large("its tokenizer", limits::COMPANION_BYTES));
        }
        found.insert(own_name.into(), members.read(name)?);
    }
    Ok(found)
}

/// All the models, and the one that is wanted.
fn choose(
    names: &[String],
    packaging: Packaging,
    choice: Choice,
) -> Result<(Vec<String>, String), ErrorKind> {
    let libraries = names.iter().filter(|name| name.ends_with(".so"));
    let mut models = Vec::from_iter(libraries.filter_map(|it| model_of(it)).map(String::from));
    models.sort();
    models.dedup();
    let has = |name: &str| models.iter().find(|model| *model == name);
    let model = match (choice, &models[..]) {
        (_, []) if packaging == Packaging::Folder => {
            return Err(ErrorKind::NotAnArtifact("a folder with no unzipped package in it".into()));
        }
        (_, []) => return Err(ErrorKind::NotAnArtifact(foreign::describe_zip(names).into())),
        (Choice::Named(name), _) => has(name),
        (_, [only]) => Some(only),
        (Choice::Obvious, _) => has(DEFAULT_MODEL),
        (Choice::Any, [first, ..]) => has(DEFAULT_MODEL).or(Some(first)),
    };
    let model = model.cloned().ok_or_else(|| ErrorKind::ModelNotChosen(models.clone()))?;
    Ok((models, model))
}

/// macOS adds a `._NAME` for each file that it zips.
fn belongs_to(member: &str, model: &str) -> bool {
    model_of(member) == Some(model) && !file_name(member).starts_with("._")
}

/// The model that `member` belongs to: `[ROOT/]data/aotinductor/MODEL/NAME`.
fn model_of(member: &str) -> Option<&str> {
    let mut parts = member.rsplit('/').skip(1);
    let model = parts.next()?;
    parts.take(2).eq(["aotinductor", "data"]).then_some(model)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
