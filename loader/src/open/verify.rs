//! Compares all of a package with its checksums, whatever has been noted of the file.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use super::MappedFile;
use super::archive::Archive;
use crate::{Error, ErrorKind, LoadOptions};

impl LoadOptions {
    /// Reads every member of a `.pt2`. One that differs from its CRC-32 is [`ErrorKind::Damaged`].
    /// A bare library or a folder has no checksums, which is an error too.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// aotload::LoadOptions::new().verify("fixtures/demo/stories.pt2")?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn verify(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        verify(path.as_ref()).map_err(|kind| Error::with_path(path.as_ref(), kind))
    }
}

fn verify(path: &Path) -> Result<(), ErrorKind> {
    let file = (!path.is_dir()).then(|| MappedFile::open(path)).transpose()?;
    let Some(file) = file.filter(|file| file.bytes().starts_with(b"PK")).map(Arc::new) else {
        return Err(ErrorKind::InvalidInput("has no checksums, which only a .pt2 has".into()));
    };
    let outcome = Archive::open(&file, &Cell::new(0))?.verify();
    file.check_unchanged().and(outcome)
}
