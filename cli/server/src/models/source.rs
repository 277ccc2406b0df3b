//! Finds the artifacts that the operator has named, and tells when one has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aotload::LoadOptions;

use super::listing::{children, unreadable};
use super::triton;
use crate::failure::Failure;
use crate::triton_config::Config;

/// Where an unzipped package has its models.
const MODELS: &str = "data/aotinductor";

/// Where one model comes from.
pub struct ModelSource {
    /// What clients know it by.
    pub name: String,
    pub(super) path: PathBuf,
    /// Whether `path` is a model's folder in a Triton repository, which holds its versions.
    pub(super) has_versions: bool,
    /// Set if it is one of several in its package.
    model: Option<String>,
    config: triton::ConfigFile,
}

/// The artifact that a source stands for at one moment.
#[derive(Clone, PartialEq)]
pub struct Snapshot {
    pub path: PathBuf,
    pub model: Option<String>,
    pub version: String,
    pub config: Arc<Config>,
    files: Vec<Stamp>,
}

/// What a write or a rename changes.
#[derive(Clone, PartialEq)]
struct Stamp {
    identity: (u64, u64),
    len: u64,
    times: [i64; 4],
}

impl ModelSource {
    /// An artifact, whatever it looks like.
    pub fn artifact(name: String, path: PathBuf) -> Self {
        Self { name, path, has_versions: false, model: None, config: Default::default() }
    }

    /// The one artifact at `path`, or all of those in a folder.
    pub fn all_at(path: &Path) -> Result<Vec<Self>, Failure> {
        if !path.is_dir() || is_within_package(path) {
            return Ok(vec![Self::at(path, false)]);
        } else if path.join(triton::CONFIG).exists() {
            return Ok(vec![Self::at(path, true)]);
        }
        let mut found = Vec::new();
        for child in children(path)? {
            if !child.is_dir() {
                let is_artifact = child.extension().is_some_and(|it| {
                    it.eq_ignore_ascii_case("pt2") || it.eq_ignore_ascii_case("so")
                });
                found.extend(is_artifact.then(|| Self::at(&child, false)));
            } else if child.join(MODELS).is_dir() && children(path)?.len() == 1 {
                // The folder that a package was unzipped in.
                found.push(Self::at(path, false));
            } else if holds_package(&child) {
                found.push(Self::at(&child, false));
            } else if triton::may_be_model(&child) {
                found.push(Self::at(&child, true));
            }
        }
        if found.is_empty() {
            let problem = format!("{} holds no .pt2 or .so file", path.display());
            return Err(Failure::new(problem)
                .with_help("give artifacts, a folder of them, or a Triton model repository"));
        }
        Ok(found)
    }

    /// Itself, or if its package has several models and none is the default, each as `NAME.MODEL`.
    pub fn each_model(self, options: &LoadOptions) -> Vec<Self> {
        let models =
            if self.has_versions { Vec::new() } else { options.models_to_choose_from(&self.path) };
        let one = |model: String| {
            let name = format!("{}.{model}", self.name);
            Self { model: Some(model), ..Self::artifact(name, self.path.clone()) }
        };
        if models.is_empty() { vec![self] } else { models.into_iter().map(one).collect() }
    }

    fn at(path: &Path, has_versions: bool) -> Self {
        // `.` has no name of its own.
        let whole = path.file_name().is_none().then(|| path.canonicalize().ok()).flatten();
        let named = whole.as_deref().unwrap_or(path);
        let name = if path.is_dir() { named.file_name() } else { named.file_stem() };
        Self {
            has_versions,
            ..Self::artifact(name.unwrap_or_default().to_string_lossy().into(), path.into())
        }
    }

    pub(super) fn config(&self) -> Result<Arc<Config>, Failure> {
        if self.has_versions { self.config.read(&self.path) } else { Ok(Arc::default()) }
    }

    pub(super) fn keeps_changing(&self) -> Failure {
        Failure::new(format!("the file of {} keeps changing", self.name))
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot, Failure> {
        let config = self.config()?;
        let (path, version) = if self.has_versions {
            triton::artifact_in(&self.path, &config)?
        } else {
            (self.path.clone(), 1)
        };
        let mut files = Vec::new();
        // From the folder that a package was unzipped in, down to a model's files.
        stamp(&path, MODELS.split('/').count() + 3, &mut files)?;
        Ok(Snapshot {
            path,
            model: self.model.clone(),
            version: version.to_string(),
            config,
            files,
        })
    }
}

impl Snapshot {
    pub fn file_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.len).sum()
    }
}

fn stamp(path: &Path, depth: usize, files: &mut Vec<Stamp>) -> Result<(), Failure> {
    let it = fs::metadata(path).map_err(|error| unreadable(path, &error))?;
    if !it.is_dir() {
        let times = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        files.push(Stamp { identity: (it.dev(), it.ino()), len: it.len(), times });
    } else if depth > 0 {
        children(path)?.iter().try_for_each(|child| stamp(child, depth - 1, files))?;
    }
    Ok(())
}

/// Whether it is an unzipped package, or a folder on the way down to one of its models.
fn is_within_package(folder: &Path) -> bool {
    let whole = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let holds = |root: &Path| root == whole || whole.starts_with(root.join("data"));
    whole.ancestors().take(4).any(|root| holds(root) && root.join(MODELS).is_dir())
}

fn holds_package(folder: &Path) -> bool {
    let below = children(folder).unwrap_or_default();
    below.iter().map(PathBuf::as_path).chain([folder]).any(|root| root.join(MODELS).is_dir())
}
