//! Reads what `aotload export` has put in a package for those who use its model.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::archive::Archive;
use super::folder::Folder;
use super::members::Members;
use super::models::{Choice, belongs_to, choose, file_name};
use super::{MappedFile, limits};
use crate::{Error, ErrorKind, LoadOptions, Packaging};

/// Comes before an attachment's own name.
const ATTACHMENT: &str = "aotload_";

type Attachments = BTreeMap<String, Vec<u8>>;

impl LoadOptions {
    /// The files that `aotload export` has put in a package, such as `tokenizer.json`, by name.
    /// Other artifacts have none. No code of the artifact runs.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// let files = aotload::LoadOptions::new().attachments("fixtures/artifacts/2.16-format-1.pt2")?;
    /// assert!(files["tokenizer.json"].starts_with(b"{"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn attachments(&self, path: impl AsRef<Path>) -> Result<BTreeMap<String, Vec<u8>>, Error> {
        self.read_attachments(path.as_ref(), None)
    }

    /// One of them, without reading the others.
    #[doc(hidden)]
    pub fn attachment(&self, path: &Path, name: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.read_attachments(path, Some(name))?.remove(name))
    }

    fn read_attachments(&self, path: &Path, only: Option<&str>) -> Result<Attachments, Error> {
        attachments(path, self.choice(Choice::Obvious), only)
            .map_err(|kind| Error::of_opening(path, self.model.as_deref(), kind))
    }
}

fn attachments(path: &Path, choice: Choice, only: Option<&str>) -> Result<Attachments, ErrorKind> {
    if path.is_dir() {
        return attachments_among(&mut Folder::open(path)?, Packaging::Folder, choice, only);
    }
    let (file, ration) = (Arc::new(MappedFile::open(path)?), Cell::new(0));
    if !file.bytes().starts_with(b"PK") {
        return Ok(Attachments::new());
    }
    let mut archive = Archive::open(&file, &ration)?;
    let found = attachments_among(&mut archive, Packaging::Archive, choice, only);
    file.check_unchanged().and(found)
}

fn attachments_among(
    members: &mut impl Members,
    packaging: Packaging,
    choice: Choice,
    only: Option<&str>,
) -> Result<Attachments, ErrorKind> {
    let (names, mut found, mut total) = (members.names(), Attachments::new(), 0u64);
    let (_, model) = choose(&names, packaging, choice)?;
    for name in names.iter().filter(|name| belongs_to(name, &model)) {
        let Some(own_name) = file_name(name).strip_prefix(ATTACHMENT) else { continue };
        if only.is_some_and(|it| it != own_name) {
            continue;
        }
        total = total.saturating_add(members.len(name)?);
        if total > limits::COMPANION_BYTES {
            return Err(limits::too_large("its tokenizer", limits::COMPANION_BYTES));
        }
        found.insert(own_name.into(), members.read(name)?);
    }
    Ok(found)
}
