//! Reads chunks from a file, in each of the load modes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapMut;

use super::chunks::Chunk;
use crate::open::{MappedFile, PAGE};
use crate::{ErrorKind, LoadMode};

const WINDOW_LEN: usize = 1 << 20;

pub(super) enum WeightReader<'a> {
    Mmap(&'a MappedFile),
    Read(&'a MappedFile),
    Direct(File),
}

impl<'a> WeightReader<'a> {
    /// With no `mode`, what is cached is read from the cache, and what is not stays out of it.
    pub fn open(
        file: &'a MappedFile,
        mode: Option<LoadMode>,
        is_cached: bool,
    ) -> Result<Self, ErrorKind> {
        let read = Self::Read(file);
        match mode {
            // The temporary folder need not have `O_DIRECT`.
            _ if file.is_scratch() => Ok(read),
            Some(LoadMode::Mmap) => Ok(Self::Mmap(file)),
            Some(LoadMode::Read) => Ok(read),
            Some(LoadMode::Direct) => Self::direct(file).map_err(ErrorKind::NoDirectReads),
            None if is_cached => Ok(read),
            None => Ok(Self::direct(file).unwrap_or(read)),
        }
    }

    fn direct(file: &MappedFile) -> io::Result<Self> {
        let file = file.reopen_direct()?;
        // Some file systems accept the flag and then refuse the reads.
        read_blocks(&file, 0..1, &mut MmapMut::map_anon(PAGE)?)?;
        Ok(Self::Direct(file))
    }

    pub fn mode(&self) -> LoadMode {
        match self {
            Self::Mmap(_) => LoadMode::Mmap,
            Self::Read(_) => LoadMode::Read,
            Self::Direct(_) => LoadMode::Direct,
        }
    }

    /// Fills `buffer` from the page in which `wanted` starts, and adds nothing to the page cache.
    pub fn read_pages(&self, wanted: Range<usize>, buffer: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Direct(file) => read_blocks(file, wanted, buffer).map(drop),
            Self::Mmap(file) | Self::Read(file) => {
                read_blocks(file.descriptor(), wanted.clone(), buffer).map(|_| file.uncache(wanted))
            }
        }
    }

    /// Lays the chunk out as it will be on the GPU, and gives where in `slot` it then is.
    pub fn fill(&self, chunk: &Chunk, slot: &mut [u8]) -> io::Result<Range<usize>> {
        if let (Self::Direct(file), [span]) = (self, chunk.spans()) {
            return read_blocks(file, span.source.clone(), slot);
        }
        let mut window = None;
        for span in chunk.spans() {
            let part = &mut slot[span.target - chunk.target()..][..span.source.len()];
            match self {
                Self::Mmap(file) => file.copy_and_release(span.source.start, part),
                Self::Read(file) => {
                    file.descriptor().read_exact_at(part, span.source.start as u64)?
                }
                Self::Direct(file) => {
                    let window = match &mut window {
                        Some(window) => window,
                        None => window.insert(Window::new()?),
                    };
                    part.copy_from_slice(window.get(file, span.source.clone())?);
                }
            }
        }
        Ok(0..chunk.len())
    }
}

/// Serves neighbouring small spans from one direct read.
struct Window {
    buffer: MmapMut,
    held: Range<usize>,
}

impl Window {
    fn new() -> io::Result<Self> {
        Ok(Self { buffer: MmapMut::map_anon(WINDOW_LEN)?, held: 0..0 })
    }

    fn get(&mut self, file: &File, wanted: Range<usize>) -> io::Result<&[u8]> {
        if wanted.start < self.held.start || wanted.end > self.held.end {
            let start = wanted.start / PAGE * PAGE;
            let len = read_at_least(file, start, &mut self.buffer, wanted.end - start)?;
            self.held = start..start + len;
        }
        Ok(&self.buffer[wanted.start - self.held.start..][..wanted.len()])
    }
}

/// Reads the blocks that cover `wanted`, and gives where in `buffer` it then is.
fn read_blocks(file: &File, wanted: Range<usize>, buffer: &mut [u8]) -> io::Result<Range<usize>> {
    let skew = wanted.start % PAGE;
    let end = skew + wanted.len();
    read_at_least(file, wanted.start - skew, &mut buffer[..end.next_multiple_of(PAGE)], end)?;
    Ok(skew..end)
}

/// The file may end before the buffer is full.
fn read_at_least(file: &File, start: usize, buffer: &mut [u8], least: usize) -> io::Result<usize> {
    let mut len = 0;
    while len < least {
        match file.read_at(&mut buffer[len..], (start + len) as u64) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => len += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(len)
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;
    use crate::place::chunks::{self, Span};

    const LEN: usize = (6 << 20) + 77;

    /// On the build's file system, since the temporary folder may live in the page cache.
    fn file_on_disk() -> (MappedFile, Vec<u8>) {
        let bytes: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
        let folder = env::current_exe().unwrap().with_file_name("");
        let file = tempfile::NamedTempFile::new_in(folder).unwrap();
        fs::write(&file, &bytes).unwrap();
        file.as_file().sync_all().unwrap();
        (MappedFile::open(file.path()).unwrap(), bytes)
    }

    /// Reads odd spans: large and small, out of order, far apart, and at the end of the file.
    fn assert_reads(source: &WeightReader, bytes: &[u8]) {
        let mut end = 0usize;
        let ranges = [9..3_000_001, 3_000_001..3_000_004, 5..8, 5_000_000..5_200_001, LEN - 9..LEN];
        let uploads = ranges.map(|source| {
            let span = Span { source, target: end.next_multiple_of(256) };
            end = span.target_end();
            span
        });
        let (mut device, mut slot) = (vec![0; end], MmapMut::map_anon(1 << 20).unwrap());
        for chunk in chunks::cut(&uploads, 1 << 20) {
            let part = source.fill(&chunk, &mut slot).unwrap();
            device[chunk.target()..][..chunk.len()].copy_from_slice(&slot[part]);
        }
        for span in uploads {
            assert!(
                device[span.target..span.target_end()] == bytes[span.source],
                "{}",
                source.mode()
            );
        }
    }

    #[test]
    fn every_mode_lays_out_the_same_bytes() {
        let (file, bytes) = file_on_disk();
        for mode in [LoadMode::Mmap, LoadMode::Read, LoadMode::Direct] {
            assert_reads(&WeightReader::open(&file, Some(mode), true).unwrap(), &bytes);
        }
    }

    #[test]
    fn auto_reads_what_is_cached_and_keeps_the_rest_out_of_the_cache() {
        let (file, bytes) = file_on_disk();
        assert_eq!(
            WeightReader::open(&file, None, file.is_mostly_cached(0..LEN)).unwrap().mode(),
            LoadMode::Read
        );
        rustix::fs::fadvise(file.descriptor(), 0, None, rustix::fs::Advice::DontNeed).unwrap();
        let source = WeightReader::open(&file, None, file.is_mostly_cached(0..LEN)).unwrap();
        assert_eq!(source.mode(), LoadMode::Direct);
        assert_reads(&source, &bytes);
        assert!((0..LEN).step_by(PAGE).all(|at| !file.is_mostly_cached(at..at + 1)));
    }
}
