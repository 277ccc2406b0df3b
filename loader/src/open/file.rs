//! A file of the user's, mapped copy-on-write and watched for changes.

use std::fs::{self, File, Metadata};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::{io, ptr, slice};

use aotload_abi::Page;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::fadvise;

use super::truncation::Guard;
use crate::ErrorKind;

/// The size of a page, which is also a multiple of what `O_DIRECT` must be aligned to.
pub(crate) const PAGE: usize = 4096;

/// Pages are read when first used, and become private memory only when written.
pub(crate) struct MappedFile {
    // Dropped first, so that it never covers addresses that have been reused.
    guard: Guard,
    mapping: MmapRaw,
    file: File,
    stamp: Stamp,
    identity: FileIdentity,
    is_scratch: bool,
    /// Its name, links, mode and owners when it was opened.
    standing: Standing,
    pub(super) checksums: boxcar::Vec<Checksum>,
    /// Whether it is larger than the memory, so that a pass over it must not stay in the page cache.
    pub exceeds_memory: AtomicBool,
}

/// What a package's directory says of a member that lies in the file.
pub(super) struct Checksum {
    pub name: String,
    pub range: Range<usize>,
    pub expected: u32,
    pub matches: OnceLock<bool>,
}

/// Some bytes of a file.
#[derive(Clone)]
pub(crate) struct Part {
    pub file: Arc<MappedFile>,
    pub range: Range<usize>,
}

impl Part {
    pub fn whole(file: MappedFile) -> Self {
        Self { range: 0..file.mapping.len(), file: Arc::new(file) }
    }

    pub fn part(&self, range: Range<usize>) -> Self {
        let start = self.range.start;
        Self { file: Arc::clone(&self.file), range: start + range.start..start + range.end }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    /// For the artifact's code to use. Writing it never reaches the file.
    pub fn writable(&self) -> *mut [u8] {
        let start = self.file.mapping.as_mut_ptr().wrapping_add(self.range.start);
        ptr::slice_from_raw_parts_mut(start, self.range.len())
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.writable().addr();
        start..start + self.range.len()
    }

    /// Whether a page that it lies on has been written. Yes, if Linux does not tell.
    pub fn is_written(&self) -> bool {
        Page::any_at(self.addresses(), Page::is_private)
    }

    /// Gives the pages that it lies on the file's bytes again.
    ///
    /// # Safety
    /// Nothing may be using those that have been written.
    pub unsafe fn revert(&self) -> io::Result<()> {
        let (start, len) = (self.range.start, self.range.len());
        // SAFETY: the caller's promise.
        unsafe { self.file.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) }
    }
}

fn whole_pages(range: Range<usize>) -> Range<usize> {
    let end = range.end / PAGE * PAGE;
    range.start.next_multiple_of(PAGE).min(end)..end
}

/// The outcome of `work`, provided that the files were as they were opened throughout.
pub(crate) fn while_unchanged<T>(
    files: &[Arc<MappedFile>],
    work: impl FnOnce() -> Result<T, ErrorKind>,
) -> Result<T, ErrorKind> {
    let check = || files.iter().try_for_each(|file| file.check_unchanged());
    check()?;
    let outcome = work();
    // A write updates the time before the data, so none that `work` saw can be missed.
    check().and(outcome)
}

/// Tells a file from any other, and from itself after a change. No program can set the time in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileIdentity {
    inode: (u64, u64),
    changed: (i64, i64),
}

/// What every write changes. Renaming or deleting the file changes neither, and is harmless.
#[derive(PartialEq, Eq)]
struct Stamp {
    len: u64,
    modified: (i64, i64),
}

/// What else than a write moves a file's time of change.
type Standing = (Option<PathBuf>, u64, [u32; 3]);

fn standing(file: &File, metadata: &Metadata) -> Standing {
    let name = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
    (name, metadata.nlink(), [metadata.mode(), metadata.uid(), metadata.gid()])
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
        Self::map(file, false)
    }

    /// For a file that we have made, and finished writing.
    pub fn of_scratch(file: File) -> Result<Self, ErrorKind> {
        Self::map(file, true)
    }

    fn map(file: File, is_scratch: bool) -> Result<Self, ErrorKind> {
        let metadata = file.metadata().map_err(ErrorKind::Io)?;
        let other = match () {
            () if metadata.is_dir() => Some("a folder"),
            () if !metadata.is_file() => Some(crate::mistakes::STREAM.0),
            () => (metadata.len() == 0).then_some(crate::mistakes::EMPTY.0),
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
        let (inode, changed) =
            ((metadata.dev(), metadata.ino()), (metadata.ctime(), metadata.ctime_nsec()));
        let (stamp, identity) = (Stamp::of(&metadata), FileIdentity { inode, changed });
        let (standing, checksums) = (standing(&file, &metadata), boxcar::Vec::new());
        let exceeds_memory = false.into();
        Ok(Self {
            guard,
            mapping,
            file,
            stamp,
            identity,
            is_scratch,
            standing,
            checksums,
            exceeds_memory,
        })
    }

    /// For the steps of a load, which end before the model writes anything.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr(), self.mapping.len()) }
    }

    /// As it was when it was opened.
    pub fn identity(&self) -> FileIdentity {
        self.identity
    }

    pub fn is_scratch(&self) -> bool {
        self.is_scratch
    }

    pub fn descriptor(&self) -> &File {
        &self.file
    }

    /// The same file, even if its name has gone to another since.
    pub fn reopen_direct(&self) -> io::Result<File> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
    }

    /// Copies out of the mapping, and takes those pages out of the resident set again. Like
    /// [`MappedFile::bytes`], it is only for the steps of a load.
    pub fn copy_and_release(&self, start: usize, target: &mut [u8]) {
        self.populate(start..start + target.len());
        target.copy_from_slice(&self.bytes()[start..][..target.len()]);
        // A fault also maps the neighbouring pages, up to a huge one.
        const HUGE_PAGE: usize = 2 << 20;
        let first = start / HUGE_PAGE * HUGE_PAGE;
        let end = (start + target.len()).next_multiple_of(HUGE_PAGE).min(self.mapping.len());
        self.release(first..end);
    }

    /// Reads and maps these pages in one call, where faults would do so a few at a time.
    pub fn populate(&self, range: Range<usize>) {
        // Linux before 5.14 can only be asked to read them.
        let _ = (self.mapping.advise_range(Advice::PopulateRead, range.start, range.len()))
            .or_else(|_| self.mapping.advise_range(Advice::WillNeed, range.start, range.len()));
    }

    /// Where the file system allows, what is read from now on comes and is mapped 2 MiB at a time.
    pub fn prefer_huge_pages(&self, range: Range<usize>) {
        let _ = self.mapping.advise_range(Advice::HugePage, range.start, range.len());
    }

    /// Keeps a fault beside `range` from mapping any of it. With `is_sparse`, a fault within it
    /// reads only its own page.
    pub fn fence_off(&self, range: Range<usize>, is_sparse: bool) {
        let Range { start, end } = whole_pages(range);
        for advice in [Advice::NoHugePage].into_iter().chain(is_sparse.then_some(Advice::Random)) {
            let _ = self.mapping.advise_range(advice, start, end - start);
        }
    }

    /// Like [`MappedFile::release`], but it loses nothing. Linux does that only for a file that this
    /// user owns or may write.
    pub fn page_out(&self, range: Range<usize>) {
        let Range { start, end } = whole_pages(range);
        let first = self.mapping.as_mut_ptr().wrapping_add(start);
        // SAFETY: the pages are ours, and keep their values.
        unsafe { libc::madvise(first.cast(), end - start, libc::MADV_PAGEOUT) };
    }

    /// Takes the pages in `range` that no process has mapped out of the page cache.
    pub fn uncache(&self, range: Range<usize>) {
        if let Some(len) = NonZeroU64::new(range.len() as u64) {
            let _ =
                fadvise(&self.file, range.start as u64, Some(len), rustix::fs::Advice::DontNeed);
        }
    }

    /// Takes the whole pages in `range` out of the resident set. What was written there is lost.
    pub fn release(&self, range: Range<usize>) {
        let first = range.start.next_multiple_of(PAGE);
        let end = if range.end == self.mapping.len() { range.end } else { range.end / PAGE * PAGE };
        if first < end {
            // SAFETY: while slices of these pages exist, nothing has been written to them, so a
            // page that is read again has the same bytes.
            let _ = unsafe {
                self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, first, end - first)
            };
        }
    }

    /// Whether half of `range` is in the page cache, by a sample of its pages. Linux says yes
    /// for a file that this user neither owns nor may write.
    pub fn is_mostly_cached(&self, range: Range<usize>) -> bool {
        let pages = range.start / PAGE..range.end.div_ceil(PAGE);
        let sample = pages.clone().step_by(pages.len() / 512 + 1);
        let is_cached = |page: &usize| {
            let (address, mut state) = (self.mapping.as_mut_ptr().wrapping_add(page * PAGE), 0);
            // SAFETY: it writes one byte for the one page, and checks the address itself.
            unsafe { libc::mincore(address.cast(), 1, &mut state) != 0 || state & 1 == 1 }
        };
        2 * sample.clone().filter(is_cached).count() >= sample.len()
    }

    pub fn check_unchanged(&self) -> Result<(), ErrorKind> {
        // A writer can put back the size and the time of modification, but not the time of change.
        let is_explained = |now: &Metadata| {
            (now.ctime(), now.ctime_nsec()) == self.identity.changed
                || now.nlink() != self.standing.1
                || standing(&self.file, now) != self.standing
        };
        let same =
            self.file.metadata().is_ok_and(|it| Stamp::of(&it) == self.stamp && is_explained(&it));
        if same && !self.guard.tripped() { Ok(()) } else { Err(ErrorKind::FileChanged) }
    }
}
