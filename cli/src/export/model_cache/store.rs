//! The cache's packages on the disk. Each has a folder, which also serves as its lock. The package
//! counts only once its record is beside it, so readers need no lock and write nothing.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::io::ErrorKind::{DirectoryNotEmpty, NotFound};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::key::{self, Key};
use crate::export::cache_folder;
use crate::terminal::logging::log;

const RECORD: &str = "entry.json";
/// It is also there during an export, to show whose folder that is.
const DRAFT: &str = "entry.partial";

#[derive(Clone, Deserialize, Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub key: Key,
    /// The branches and tags by which it was asked for.
    pub refs: BTreeSet<String>,
    /// The package's size.
    pub bytes: u64,
    /// The package. A cache can be moved, so this is never taken from the record.
    #[serde(skip_deserializing)]
    pub path: PathBuf,
}

impl Entry {
    /// `None` if its export has not ended, or its package is gone or cut short.
    fn read(folder: &Path) -> Option<Self> {
        let read = || {
            let entry: Self = serde_json::from_slice(&fs::read(folder.join(RECORD))?)?;
            let path = package_in(folder, &entry.key);
            match fs::metadata(&path)?.len() {
                bytes if bytes == entry.bytes => Ok(Self { path, ..entry }),
                _ => Err(io::Error::other("the package's size has changed")),
            }
        };
        let noted = |error: &io::Error| {
            if error.kind() != NotFound {
                log(format_args!("note: {} is passed over: {error}", folder.display()));
            }
        };
        read().inspect_err(noted).ok()
    }

    fn write(&self) -> io::Result<()> {
        let draft = self.folder().join(DRAFT);
        fs::write(&draft, serde_json::to_vec(self)?)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, self.folder().join(RECORD))
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub fn is_of(&self, revision: &str) -> bool {
        self.key.revision == revision || self.refs.contains(revision)
    }

    pub fn is_for_this_cpu(&self) -> bool {
        key::instruction_sets().is_ok_and(|it| it == self.key.cpu)
    }
}

/// A server calls a model by its file's stem.
fn package_in(folder: &Path, key: &Key) -> PathBuf {
    folder.join(key.short_name() + ".pt2")
}

fn is_folder_of(folder: &Path, key: &Key) -> bool {
    key.folder_name().is_ok_and(|name| folder.ends_with(name))
}

/// AOTLOAD_CACHE may name a folder in which the user keeps models too. Ours has a record whose
/// hash is its name, and even there only the files of an export are deleted.
fn delete_own_files(folder: &Path) -> io::Result<()> {
    let key_in = |name| serde_json::from_slice(&fs::read(folder.join(name)).ok()?).ok();
    let Some(key) =
        [RECORD, DRAFT].into_iter().filter_map(key_in).find(|it| is_folder_of(folder, it))
    else {
        return Ok(());
    };
    let (package, partial) = (package_in(folder, &key), format!(".{}.pt2.", key.short_name()));
    let is_partial = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(&partial) && name.ends_with(".partial")
    };
    let partials = fs::read_dir(folder)?.flatten().map(|it| it.path()).filter(is_partial);
    for path in partials.chain([package, folder.join(DRAFT), folder.join(RECORD)]) {
        fs::remove_file(path).or_else(|it| if it.kind() == NotFound { Ok(()) } else { Err(it) })?;
    }
    fs::remove_dir(folder)
        .or_else(|it| if it.kind() == DirectoryNotEmpty { Ok(()) } else { Err(it) })
}

pub struct Store(PathBuf);

impl Store {
    pub fn open() -> Result<Self> {
        Ok(Self(cache_folder::path()?.join("models")))
    }

    /// Also those of exports that are running, or were killed, and any of the user's own that are
    /// named alike.
    pub fn folders(&self) -> Result<Vec<PathBuf>> {
        let list = || fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect();
        let mut folders: Vec<PathBuf> = match list() {
            Err::<_, io::Error>(error) if error.kind() == NotFound => Vec::new(),
            listed => listed.with_context(|| format!("{} cannot be read", self.0.display()))?,
        };
        let may_be_ours = |name: &str| {
            let hash = name.rsplit_once('-').map_or("", |(_, hash)| hash);
            hash.len() == 16 && hash.bytes().all(|it| it.is_ascii_hexdigit())
        };
        folders.retain(|it| it.is_dir() && it.to_str().is_some_and(may_be_ours));
        folders.sort();
        Ok(folders)
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        Ok(self.folders()?.iter().filter_map(|folder| Entry::read(folder)).collect())
    }

    /// The entry for `key`, which `revision` finds from now on. If it is missing, one process has
    /// `export` write the package, and any others wait for that one.
    pub fn obtain(
        &self,
        key: &Key,
        revision: Option<&str>,
        export: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Entry> {
        let folder = self.0.join(key.folder_name()?);
        if let Some(entry) =
            Entry::read(&folder).filter(|it| revision.is_none_or(|name| it.is_of(name)))
        {
            return Ok(entry);
        }
        let unwritable = || format!("{} cannot be written; set AOTLOAD_CACHE", self.0.display());
        let _lock = lock(&folder, &key.model).with_context(unwritable)?;
        let mut entry = match Entry::read(&folder) {
            Some(entry) => entry,
            None => {
                let path = package_in(&folder, key);
                fs::write(folder.join(DRAFT), serde_json::to_vec(key)?).with_context(unwritable)?;
                let bytes = export(&path).and_then(|()| {
                    Ok(fs::metadata(&path).context("the exporter wrote no package")?.len())
                });
                // If this fails too, `aotload cache clear` finds what is left.
                let bytes = bytes.inspect_err(|_| drop(delete_own_files(&folder)))?;
                Entry { key: key.clone(), refs: BTreeSet::new(), bytes, path }
            }
        };
        entry.refs.extend(revision.filter(|it| *it != key.revision).map(String::from));
        entry.write().with_context(unwritable)?;
        Ok(entry)
    }

    /// Leaves a folder that is being exported into, and then gives false. A process that has the
    /// package loaded keeps its weights.
    pub fn remove(&self, folder: &Path) -> Result<bool> {
        let remove = || {
            let file = File::open(folder)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => Ok(false),
                Err(TryLockError::Error(error)) => Err(error),
                Ok(()) if !is_at(&file, folder)? => Ok(false),
                Ok(()) => delete_own_files(folder).map(|()| true),
            }
        };
        match remove() {
            Err(error) if error.kind() == NotFound => Ok(true),
            outcome => outcome.with_context(|| format!("{} cannot be deleted", folder.display())),
        }
    }
}

/// The holder of a lock may delete the folder, and then whoever waited must start again.
fn lock(folder: &Path, model: &str) -> io::Result<File> {
    loop {
        fs::create_dir_all(folder)?;
        let locked = File::open(folder).and_then(|file| {
            cache_folder::lock(&file, &format!("another aotload is exporting {model}"))?;
            Ok(is_at(&file, folder)?.then_some(file))
        });
        match locked {
            Ok(Some(file)) => return Ok(file),
            Err(error) if error.kind() != NotFound => return Err(error),
            _ => {}
        }
    }
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    Ok(file.metadata()?.ino() == fs::metadata(path)?.ino())
}
