//! The user's file, mapped copy-on-write and watched for changes.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::{ptr, slice};

use memmap2::{MmapOptions, MmapRaw};

use super::truncation::Guard;
use crate::ErrorKind;

/// Pages are read when first used, and become private memory only when written.
pub(crate) struct MappedFile {
    // Dropped first, so that it never covers addresses that have been reused.
    guard: Guard,
    mapping: MmapRaw,
    file: File,
    stamp: Stamp,
}

/// What every write changes. Renaming or deleting the file changes neither, and is harmless.
#[derive(PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        Self { len: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self, ErrorKind> {
        // Without O_NONBLOCK, opening a named pipe waits for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(ErrorKind::Io)?;
        let metadata = file.metadata().map_err(ErrorKind::Io)?;
        let other = match () {
            () if metadata.is_dir() => Some("a folder"),
            () if !metadata.is_file() => Some("a pipe or a device, which cannot be mapped"),
            () => (metadata.len() == 0).then_some("empty"),
        };
        if let Some(other) = other {
            return Err(ErrorKind::NotAnArtifact(other.into()));
        }
        // Unless it reserves nothing, a mapping larger than RAM is refused.
        // SAFETY: others can still change the file. That changes values, never addresses, the
        // guard covers truncation, and `while_unchanged` discards whatever was computed from it.
        let mapping = unsafe {
            MmapOptions::new().len(metadata.len() as usize).no_reserve_swap().map_copy(&file)
        };
        let mapping = MmapRaw::from(mapping.map_err(ErrorKind::Io)?);
        // SAFETY: the mapping is ours, and outlives the guard.
        let guard = unsafe { Guard::new(mapping.as_mut_ptr(), mapping.len()) };
        Ok(Self { guard, mapping, file, stamp: Stamp::of(&metadata) })
    }

    /// For the steps of a load, which end before the model writes anything.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr(), self.mapping.len()) }
    }

    /// A range for the artifact's code to use. Writing it never reaches the file.
    pub fn writable(&self, range: Range<usize>) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(
            self.mapping.as_mut_ptr().wrapping_add(range.start),
            range.len(),
        )
    }

    /// The outcome of `work`, provided that the file was as it was opened throughout.
    pub fn while_unchanged<T>(
        &self,
        work: impl FnOnce() -> Result<T, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        self.check_unchanged()?;
        let outcome = work();
        // A write updates the time before the data, so none that `work` saw can be missed.
        self.check_unchanged().and(outcome)
    }

    fn check_unchanged(&self) -> Result<(), ErrorKind> {
        let same = self.file.metadata().is_ok_and(|now| Stamp::of(&now) == self.stamp);
        if same && !self.guard.tripped() { Ok(()) } else { Err(ErrorKind::FileChanged) }
    }
}
