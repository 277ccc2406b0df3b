//! Reads a package that has been unzipped, or the files beside a bare library.

use std::fs;
use std::path::{Path, PathBuf};

use super::members::Members;
use super::{MappedFile, Part, limits};
use crate::ErrorKind;

/// From the folder that it was unzipped in, a member is `ROOT/data/aotinductor/MODEL/NAME`.
const WAY_DOWN: [Option<&str>; 4] = [None, Some("data"), Some("aotinductor"), None];

pub(super) struct Folder {
    /// Paths.
    names: Vec<String>,
}

impl Folder {
    /// `path` may be any folder on the way down to a model's.
    pub fn open(path: &Path) -> Result<Self, ErrorKind> {
        let root = path.canonicalize().map_err(ErrorKind::Io)?;
        let (mut folder, mut budget) = (Self { names: Vec::new() }, limits::MEMBERS);
        for start in 0..=WAY_DOWN.len() {
            folder.descend(&root, &WAY_DOWN[start..], &mut budget)?;
        }
        folder.names.sort();
        folder.names.dedup();
        Ok(folder)
    }

    /// Those of `paths` that exist.
    pub fn of_files(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let files = paths.into_iter().filter(|path| path.is_file());
        Self { names: files.filter_map(|it| it.to_str().map(String::from)).collect() }
    }

    fn descend(
        &mut self,
        folder: &Path,
        way: &[Option<&str>],
        budget: &mut usize,
    ) -> Result<(), ErrorKind> {
        if let [Some(name), rest @ ..] = way {
            return self.descend(&folder.join(name), rest, budget);
        }
        // A step that is left open leads to models only if it is, or is under, their folder.
        if way.len() < 2
            && !folder
                .ancestors()
                .nth(1 - way.len())
                .is_some_and(|it| it.ends_with("data/aotinductor"))
        {
            return Ok(());
        }
        for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
            *budget =
                budget.checked_sub(1).ok_or_else(|| limits::too_many("files", limits::MEMBERS))?;
            match way {
                [] => self.names.extend(path.to_str().filter(|_| path.is_file()).map(String::from)),
                [_, rest @ ..] => self.descend(&path, rest, budget)?,
            }
        }
        Ok(())
    }
}

impl Members for Folder {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn len(&mut self, name: &str) -> Result<u64, ErrorKind> {
        Ok(fs::metadata(name).map_err(ErrorKind::Io)?.len())
    }

    fn read(&mut self, name: &str) -> Result<Vec<u8>, ErrorKind> {
        fs::read(name).map_err(ErrorKind::Io)
    }

    fn map(&mut self, name: &str) -> Result<Part, ErrorKind> {
        Ok(Part::whole(MappedFile::open(name.as_ref())?))
    }
}
