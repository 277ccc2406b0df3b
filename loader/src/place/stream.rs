//! Streams weights to the GPU. Parallel readers take the chunks in turn, and each fills one
//! pinned slot while its other one is in flight.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Instant;

use aotload_abi::{DeviceMemory, Uploader};

use super::chunks::{self, Chunk};
use super::source::{SLOT_SLACK, Source};
use crate::open::{MappedFile, PAGE};
use crate::plan::Span;
use crate::{ErrorKind, LoadOptions, Progress, UploadReport};

/// The shape of the ring.
struct Ring {
    chunk_len: usize,
    readers: usize,
}

impl Ring {
    fn of(options: &LoadOptions) -> Result<Self, ErrorKind> {
        let chunk_len = match options.chunk_bytes {
            0 => 4 << 20,
            len @ PAGE..=0x4000_0000 => len.next_multiple_of(PAGE),
            len => return Err(refuse("in chunks of 4 KiB to 1 GiB", format!("{len} bytes"))),
        };
        let readers = match options.readers {
            // A cold disk needs several reads at once, even with few cores.
            0 => thread::available_parallelism().map_or(1, usize::from).clamp(4, 12),
            readers @ ..=256 => readers,
            readers => return Err(refuse("by up to 256 readers", readers.to_string())),
        };
        Ok(Self { chunk_len, readers })
    }
}

fn refuse(allowed: &str, given: String) -> ErrorKind {
    ErrorKind::InvalidInput(format!("can be read {allowed}, not {given}"))
}

struct Work<'a> {
    source: Source<'a>,
    chunks: Vec<Chunk>,
    next: AtomicUsize,
    target: &'a DeviceMemory,
    slot_len: usize,
}

/// When it returns, with or without an error, no copy is in flight and the ring is gone.
pub(super) fn stream(
    file: &MappedFile,
    uploads: &[Span],
    target: &DeviceMemory,
    options: &LoadOptions,
) -> Result<UploadReport, ErrorKind> {
    let (started, ring) = (Instant::now(), Ring::of(options)?);
    let start = uploads.iter().map(|span| span.source.start).min().unwrap_or(0);
    let end = uploads.iter().map(|span| span.source.end).max().unwrap_or(0);
    let source = Source::open(file, options.load_mode, start..end)?;
    let chunks = chunks::cut(uploads, ring.chunk_len);
    let readers = ring.readers.min(chunks.len());
    let slot_len = chunks.iter().map(Chunk::len).max().unwrap_or(0) + SLOT_SLACK;
    let total_bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
    let work = Work { source, chunks, next: AtomicUsize::new(0), target, slot_len };

    let tell = |done_bytes| match (options.observer.0)(Progress { done_bytes, total_bytes }) {
        flow if flow.is_break() => Err(ErrorKind::Cancelled),
        _ => Ok(()),
    };
    tell(0)?;
    thread::scope(|scope| {
        // Once the receiver is dropped, each reader stops after the chunk that it is on.
        let (sender, outcomes) = mpsc::sync_channel(readers);
        for _ in 0..readers {
            let (work, sender) = (&work, sender.clone());
            let reader =
                move || work.read(&sender).map_err(|error| sender.send(Err(error)).is_ok());
            let builder = thread::Builder::new().name("aotload-reader".into());
            builder.spawn_scoped(scope, reader).map_err(|error| {
                ErrorKind::Execution(format!("a reader's thread did not start: {error}"))
            })?;
        }
        drop(sender);
        let mut done_bytes = 0;
        outcomes.into_iter().try_for_each(|outcome| {
            done_bytes += outcome?;
            tell(done_bytes)
        })
    })?;
    Ok(UploadReport {
        mode: work.source.mode(),
        bytes: total_bytes,
        duration: started.elapsed(),
        readers,
        chunk_bytes: ring.chunk_len as u64,
        pinned_bytes: (readers * Uploader::SLOTS * slot_len) as u64,
    })
}

impl Work<'_> {
    /// One reader, which reports the length of each chunk that it has queued.
    fn read(&self, done: &SyncSender<Result<u64, ErrorKind>>) -> Result<(), ErrorKind> {
        let mut uploader = Uploader::new(self.target, self.slot_len)?;
        while let Some(chunk) = self.chunks.get(self.next.fetch_add(1, Ordering::Relaxed)) {
            let fill = |slot: &mut [u8]| self.source.fill(chunk, slot);
            uploader.send(chunk.target(), fill)?.map_err(ErrorKind::Io)?;
            if done.send(Ok(chunk.len() as u64)).is_err() {
                break;
            }
        }
        Ok(())
    }
}
