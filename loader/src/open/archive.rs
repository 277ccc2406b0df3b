//! Reads a `.pt2`, which is a zip. torch stores its members, so they are used where they lie. No
//! name in it ever becomes a path.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memchr::memmem;
use zip::{CompressionMethod, ZipArchive};

use super::members::Members;
use super::{MappedFile, Part, checksum, limits, set_len};
use crate::{ByteSize, ErrorKind};

pub(super) struct Archive<'a> {
    file: &'a Arc<MappedFile>,
    zip: ZipArchive<Rationed<'a>>,
}

/// Fails once its ration has been read. With a bad directory, the zip crate would search the
/// whole file for another, and try each that it finds.
struct Rationed<'a> {
    bytes: Cursor<&'a [u8]>,
    ration: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ration.set(self.ration.get().saturating_sub(buffer.len() as u64));
        if self.ration.get() == 0 {
            Err(io::ErrorKind::QuotaExceeded.into())
        } else {
            self.bytes.read(buffer)
        }
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(place)
    }
}

impl<'a> Archive<'a> {
    /// `ration` is for the archive's own use.
    pub fn open(file: &'a Arc<MappedFile>, ration: &'a Cell<u64>) -> Result<Self, ErrorKind> {
        check_ending(file.bytes())?;
        ration.set(limits::DIRECTORY_BYTES);
        let zip = ZipArchive::new(Rationed { bytes: Cursor::new(file.bytes()), ration });
        let zip = zip.map_err(|error| match ration.get() {
            0 => ErrorKind::Damaged(format!(
                "no directory of under {} was found in it",
                ByteSize(limits::DIRECTORY_BYTES)
            )),
            _ => ErrorKind::damaged(error),
        })?;
        ration.set(u64::MAX);
        if zip.len() > limits::MEMBERS {
            return Err(limits::too_many("members", limits::MEMBERS));
        }
        Ok(Self { file, zip })
    }

    /// The pages that have been read are released on the way, so that it takes little memory.
    pub fn verify(&mut self) -> Result<(), ErrorKind> {
        let file = self.file;
        for name in self.names() {
            let (start, len) = self.locate(&name)?;
            self.inflate(&name, len, |_, done| {
                let end = start.map_or(0, |start| start + done as usize);
                file.release(end.saturating_sub(4 << 20)..end);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn index(&self, name: &str) -> Result<usize, ErrorKind> {
        self.zip.index_for_name(name).ok_or_else(|| misplaced(name))
    }

    /// torch can be told to write none, and then writes 0.
    fn crc(&mut self, name: &str) -> Result<Option<u32>, ErrorKind> {
        let member = self.zip.by_index_raw(self.index(name)?).map_err(ErrorKind::damaged)?;
        Ok(Some(member.crc32()).filter(|&crc| crc != 0))
    }

    /// Where a stored member starts, or `None` for a compressed one, and its length.
    fn locate(&mut self, name: &str) -> Result<(Option<usize>, u64), ErrorKind> {
        /// Deflate cannot shrink anything further.
        const MOST_RATIO: u64 = 1032;
        let member = self.zip.by_index_raw(self.index(name)?).map_err(ErrorKind::damaged)?;
        let start = member.data_start().ok_or_else(|| misplaced(name))?;
        let (len, room) = (member.size(), (self.file.bytes().len() as u64).saturating_sub(start));
        match (member.compression(), member.encrypted()) {
            (CompressionMethod::Stored, false) if len <= room => Ok((Some(start as usize), len)),
            (CompressionMethod::Deflated, false) if len / MOST_RATIO <= room => Ok((None, len)),
            (CompressionMethod::Stored | CompressionMethod::Deflated, false) => Err(misplaced(name)),
            _ => Err(ErrorKind::Unsupported(
                "the package is encrypted, or compressed with another method than deflate; unzip it and give the folder".into(),
            )),
        }
    }

    /// Gives `take` each piece of a member with its offset, and checks its length and checksum.
    fn inflate(
        &mut self,
        name: &str,
        len: u64,
        mut take: impl FnMut(&[u8], u64) -> Result<(), ErrorKind>,
    ) -> Result<(), ErrorKind> {
        let damaged =
            |error: &dyn std::fmt::Display| ErrorKind::Damaged(format!("{name}: {error}"));
        let mut member = self.zip.by_index(self.index(name)?).map_err(|error| damaged(&error))?;
        let (mut piece, mut done) = (vec![0; 256 << 10], 0);
        loop {
            match member.read(&mut piece).map_err(|error| damaged(&error))? {
                0 if done == len => return Ok(()),
                count @ 1.. if count as u64 <= len - done => {
                    take(&piece[..count], done)?;
                    done += count as u64;
                }
                _ => return Err(damaged(&"it is not as long as the directory says")),
            }
        }
    }
}

impl Members for Archive<'_> {
    fn names(&self) -> Vec<String> {
        self.zip.file_names().flatten().map(String::from).collect()
    }

    fn len(&mut self, name: &str) -> Result<u64, ErrorKind> {
        Ok(self.locate(name)?.1)
    }

    fn read(&mut self, name: &str) -> Result<Vec<u8>, ErrorKind> {
        let (start, len) = self.locate(name)?;
        if let Some(start) = start {
            let bytes = Vec::from(&self.file.bytes()[start..][..len as usize]);
            let is_intact = self.crc(name)?.is_none_or(|it| it == crc32fast::hash(&bytes));
            return if is_intact { Ok(bytes) } else { Err(checksum::mismatch(name)) };
        }
        let mut bytes = Vec::new();
        self.inflate(name, len, |piece, _| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// A compressed member goes to an unnamed file, whose pages Linux can drop and read again.
    fn map(&mut self, name: &str) -> Result<Part, ErrorKind> {
        let (start, len) = self.locate(name)?;
        if start.is_some() || len == 0 {
            let start = start.unwrap_or(0);
            let range = start..start + len as usize;
            self.crc(name)?.inspect(|&crc| self.file.expect_checksum(name, range.clone(), crc));
            return Ok(Part { file: Arc::clone(self.file), range });
        }
        let no_room = |reason: String| ErrorKind::NoRoomToInflate { needed_bytes: len, reason };
        let unwritable = |error: io::Error| no_room(error.to_string());
        let copy = tempfile::tempfile().map_err(unwritable)?;
        if let Some(free) = free_bytes(&copy).filter(|&free| free < len) {
            return Err(no_room(format!("only {} is free", ByteSize(free))));
        }
        set_len(&copy, len).map_err(unwritable)?;
        self.inflate(name, len, |piece, at| match piece.iter().fold(0, |all, byte| all | byte) {
            0 => Ok(()),
            _ => copy.write_all_at(piece, at).map_err(unwritable),
        })?;
        self.file.release(0..self.file.bytes().len());
        Ok(Part::whole(MappedFile::of_scratch(copy)?))
    }
}

/// The one storage in what `torch.save` has written.
pub(super) fn storage_in(saved: &Part) -> Option<Part> {
    let ration = Cell::new(limits::DIRECTORY_BYTES);
    let mut zip =
        ZipArchive::new(Rationed { bytes: Cursor::new(saved.bytes()), ration: &ration }).ok()?;
    let names = Vec::from_iter(
        zip.file_names().flatten().filter(|it| it.contains("/data/")).map(String::from),
    );
    let [name] = &names[..] else { return None };
    let member = zip.by_index_raw(zip.index_for_name(name)?).ok()?;
    let start = usize::try_from(member.data_start()?).ok()?;
    let end = start
        .checked_add(member.size().try_into().ok()?)
        .filter(|&end| end <= saved.range.len())?;
    (member.compression() == CompressionMethod::Stored).then(|| saved.part(start..end))
}

fn misplaced(name: &str) -> ErrorKind {
    ErrorKind::Damaged(format!("{name} is not where its directory says"))
}

/// A zip ends with a record that counts its members, before a comment of up to 64 KiB.
fn check_ending(bytes: &[u8]) -> Result<(), ErrorKind> {
    let tail = &bytes[bytes.len().saturating_sub(66 << 10)..];
    let end = memmem::rfind(tail, b"PK\x05\x06");
    let end = end.ok_or_else(|| ErrorKind::damaged("it ends before its directory"))?;
    // Only the record of zip64, which lies 76 bytes before that, can count so many.
    let wide = end.checked_sub(76).and_then(|start| tail[start..].strip_prefix(b"PK\x06\x06"));
    match wide.and_then(|record| record[28..].first_chunk()).map(|it| u64::from_le_bytes(*it)) {
        Some(count) if count > limits::MEMBERS as u64 => {
            Err(limits::too_many("members", limits::MEMBERS))
        }
        _ => Ok(()),
    }
}

fn free_bytes(file: &File) -> Option<u64> {
    let facts = rustix::fs::fstatvfs(file).ok()?;
    Some(facts.f_bavail.saturating_mul(facts.f_frsize))
}
