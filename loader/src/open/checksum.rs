//! Compares the members of a package that are used in place with their CRC-32, once for each file.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;

use crc32fast::Hasher;

use super::file::Checksum;
use super::{MappedFile, while_unchanged};
use crate::ErrorKind;
use crate::cache_folder::PassNote;

/// Up to this length, a member is checked at each load, which takes a millisecond or two.
const SMALL: usize = 8 << 20;
const PIECE: usize = 16 << 20;
const BUFFER: usize = 256 << 10;
/// Storage is fastest with several reads under way.
const READERS: usize = 4;
/// The notes of files that have passed. A new note may take the place of an old one.
const NOTES: u32 = 4096;

/// Some bytes of a file that have been read anyway, and their CRC.
pub(crate) struct Summed(Range<usize>, Hasher);

impl Summed {
    pub fn of(start: usize, bytes: &[u8]) -> Self {
        let mut hasher = Hasher::new();
        hasher.update(bytes);
        Self(start..start + bytes.len(), hasher)
    }
}

pub(super) fn mismatch(name: &str) -> ErrorKind {
    ErrorKind::Damaged(format!("{name} differs from its checksum"))
}

/// Like [`while_unchanged`], for work that reads the weights.
pub(crate) fn while_intact<T>(
    files: &[Arc<MappedFile>],
    work: impl FnOnce() -> Result<T, ErrorKind>,
) -> Result<T, ErrorKind> {
    while_unchanged(files, || {
        files.iter().try_for_each(|file| file.verify(Vec::new()))?;
        work()
    })
}

impl MappedFile {
    pub(super) fn expect_checksum(&self, name: &str, range: Range<usize>, expected: u32) {
        self.checksums.push(Checksum {
            name: name.into(),
            range,
            expected,
            matches: OnceLock::new(),
        });
    }

    pub fn verify_if_small(&self) -> Result<(), ErrorKind> {
        let mut small = self.checksums.iter().filter(|(_, it)| it.range.len() <= SMALL);
        small.try_for_each(|(_, it)| self.compare(it, &[]))
    }

    /// Whether [`MappedFile::verify`] would have to read it.
    pub fn is_unverified(&self) -> bool {
        self.checksums.iter().any(|(_, it)| self.verdict(it).is_none())
    }

    /// It reads what is not among the `known` bytes.
    pub fn verify(&self, mut known: Vec<Summed>) -> Result<(), ErrorKind> {
        known.sort_by_key(|it| it.0.start);
        self.checksums.iter().try_for_each(|(_, it)| self.compare(it, &known))
    }

    fn verdict(&self, checksum: &Checksum) -> Option<bool> {
        checksum.matches.get().copied().or_else(|| {
            self.note(checksum)?.exists().then(|| *checksum.matches.get_or_init(|| true))
        })
    }

    fn compare(&self, checksum: &Checksum, known: &[Summed]) -> Result<(), ErrorKind> {
        let matches = match self.verdict(checksum) {
            Some(matches) => matches,
            None => {
                let matches = self.crc(&checksum.range, known)? == checksum.expected;
                self.check_unchanged()?;
                if let Some(note) = self.note(checksum).filter(|_| matches) {
                    note.write();
                }
                *checksum.matches.get_or_init(|| matches)
            }
        };
        if matches { Ok(()) } else { Err(mismatch(&checksum.name)) }
    }

    /// Where it is noted that this member of this very file has passed, and in what words.
    fn note(&self, Checksum { range, expected, .. }: &Checksum) -> Option<PassNote> {
        if range.len() <= SMALL {
            return None;
        }
        let text = format!("{:?} {range:?} {expected:08x}\n", self.identity());
        PassNote::new(&format!("{:03x}.crc", crc32fast::hash(text.as_bytes()) % NOTES), text)
    }

    fn crc(&self, range: &Range<usize>, known: &[Summed]) -> Result<u32, ErrorKind> {
        let (mut parts, mut gaps, mut end) = (Vec::new(), Vec::new(), range.start);
        let mut skip_to = |end: usize, start: usize| {
            gaps.extend((end..start).step_by(PIECE).map(|at| at..start.min(at + PIECE)));
        };
        for Summed(own, hasher) in known.iter().filter(|it| it.0.end <= range.end) {
            if own.start >= end {
                skip_to(end, own.start);
                parts.push(Summed(own.clone(), hasher.clone()));
                end = own.end;
            }
        }
        skip_to(end, range.end);
        parts.extend(self.sum(&gaps).map_err(ErrorKind::Io)?);
        parts.sort_by_key(|it| (it.0.start, it.0.end));
        let mut whole = Hasher::new();
        parts.iter().for_each(|part| whole.combine(&part.1));
        Ok(whole.finalize())
    }

    /// Not through the mapping, which the model may have written, and whose pages would stay resident.
    fn sum(&self, pieces: &[Range<usize>]) -> std::io::Result<Vec<Summed>> {
        let next = AtomicUsize::new(0);
        let read = || {
            let (mut buffer, mut sums) = (vec![0; BUFFER], Vec::new());
            while let Some(piece) = pieces.get(next.fetch_add(1, Relaxed)) {
                let mut hasher = Hasher::new();
                for start in piece.clone().step_by(BUFFER) {
                    let bytes = &mut buffer[..BUFFER.min(piece.end - start)];
                    self.descriptor().read_exact_at(bytes, start as u64)?;
                    hasher.update(bytes);
                }
                sums.push(Summed(piece.clone(), hasher));
                if self.exceeds_memory.load(Relaxed) {
                    // With the edges, which lie in the same large pages as the neighbours.
                    self.uncache(piece.start.saturating_sub(READERS * PIECE)..piece.end);
                }
            }
            Ok(sums)
        };
        thread::scope(|scope| {
            let start = |_| thread::Builder::new().spawn_scoped(scope, read).ok();
            let others = Vec::from_iter((1..READERS.min(pieces.len())).map_while(start));
            let all = [read()].into_iter().chain(others.into_iter().flat_map(|it| it.join()));
            all.collect::<Result<Vec<_>, _>>().map(|it| it.into_iter().flatten().collect())
        })
    }
}
