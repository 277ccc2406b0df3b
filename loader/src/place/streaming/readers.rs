//! The threads that fill a store's buffer, and the buffer itself.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{mem, slice};

use aotload_abi::fork_count;
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::open::{MappedFile, PAGE, Part};
use crate::place::source::WeightReader;
use crate::ring::Ring;
use crate::{ErrorKind, LoadMode, LoadOptions};

/// How files are to be read.
#[derive(Clone)]
pub(super) struct Reading {
    files: Vec<(Arc<MappedFile>, LoadMode)>,
    ring: Ring,
}

impl Reading {
    pub fn of(options: &LoadOptions, files: Vec<Arc<MappedFile>>) -> Result<Self, ErrorKind> {
        let asked = options.load_mode.filter(|&mode| mode != LoadMode::Mmap);
        let with_mode = |file: Arc<MappedFile>| {
            let mode = WeightReader::open(&file, asked, false)?.mode();
            Ok((file, mode))
        };
        let files = files.into_iter().map(with_mode).collect::<Result<_, ErrorKind>>()?;
        Ok(Self { files, ring: Ring::of(options)? })
    }
}

/// One read, into the buffer from `start` on.
struct Request {
    file: usize,
    source: Range<usize>,
    start: usize,
    tag: usize,
}

struct Shared {
    buffer: MmapRaw,
    requests: Mutex<Receiver<Request>>,
    is_cancelled: AtomicBool,
}

pub(super) struct Readers {
    reading: Reading,
    shared: Arc<Shared>,
    requests: Option<Sender<Request>>,
    finished: Receiver<io::Result<usize>>,
    threads: Vec<JoinHandle<()>>,
    pub in_flight: usize,
    fork_count: usize,
}

impl Readers {
    /// The buffer takes its memory as it is filled.
    pub fn start(reading: Reading, buffer_len: usize) -> io::Result<Self> {
        let buffer = MmapOptions::new().len(buffer_len).no_reserve_swap().map_anon()?;
        let _ = buffer.advise(Advice::HugePage);
        // A fork would make pages copy-on-write while the device is writing to them.
        buffer.advise(Advice::DontFork)?;
        let ((requests, queue), (report, finished)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::new(Shared {
            buffer: buffer.into(),
            requests: queue.into(),
            is_cancelled: false.into(),
        });
        let start = |_| {
            let (shared, files, report) =
                (Arc::clone(&shared), reading.files.clone(), report.clone());
            let builder = thread::Builder::new().name("aotload-reader".into());
            builder.spawn(move || shared.serve(&files, &report))
        };
        let threads = (0..reading.ring.readers).map(start).collect::<Result<_, _>>()?;
        let (requests, fork_count) = (Some(requests), fork_count());
        Ok(Self { reading, shared, requests, finished, threads, in_flight: 0, fork_count })
    }

    /// If so, neither its threads nor its buffer exist in this process.
    pub fn is_of_the_parent(&self) -> bool {
        self.fork_count != fork_count()
    }

    /// Starts reading the pages of `part`, and gives how many reads will finish with this tag.
    ///
    /// # Safety
    /// From `start` on, the buffer must have room for them that nothing uses until they have finished.
    pub unsafe fn request(&mut self, part: &Part, start: usize, tag: usize) -> usize {
        let file = self.reading.files.iter().position(|it| Arc::ptr_eq(&it.0, &part.file));
        let (first, end) = (part.range.start / PAGE * PAGE, part.range.end);
        let pieces = (first..end).step_by(self.reading.ring.chunk_len);
        for at in pieces.clone() {
            let source = at..end.min(at + self.reading.ring.chunk_len);
            let request = Request {
                file: file.unwrap_or(usize::MAX),
                source,
                start: start + at - first,
                tag,
            };
            // With no reader left, the wait for it fails.
            let _ = self.requests.as_ref().map(|it| it.send(request));
        }
        self.in_flight += pieces.len();
        pieces.len()
    }

    /// The tag of a read that has finished. `None` if there is none yet, and it is not to `wait`.
    pub fn next_finished(&mut self, waits: bool) -> io::Result<Option<usize>> {
        let outcome = match waits {
            true => Some(self.finished.recv().map_err(io::Error::other)?),
            false => self.finished.try_recv().ok(),
        };
        self.in_flight -= usize::from(outcome.is_some());
        outcome.transpose()
    }

    /// # Safety
    /// They must lie in the buffer, and nothing else may use them while the result is held.
    #[expect(clippy::mut_from_ref, reason = "that is what the contract is for")]
    pub unsafe fn bytes(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.shared.bytes(range) }
    }
}

impl Shared {
    /// # Safety
    /// As for [`Readers::bytes`].
    #[expect(clippy::mut_from_ref, reason = "that is what the contract is for")]
    unsafe fn bytes(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.buffer.as_mut_ptr().add(range.start), range.len()) }
    }

    fn serve(&self, files: &[(Arc<MappedFile>, LoadMode)], report: &Sender<io::Result<usize>>) {
        let readers = Vec::from_iter(
            files.iter().map(|(file, mode)| WeightReader::open(file, Some(*mode), false)),
        );
        let next = || self.requests.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
        while let Some(Request { file, source, start, tag }) =
            next().filter(|_| !self.is_cancelled.load(Relaxed))
        {
            // SAFETY: the promise that was made with the request.
            let target = unsafe { self.bytes(start..start + source.len().next_multiple_of(PAGE)) };
            let outcome = match readers.get(file) {
                Some(Ok(reader)) => reader.read_pages(source, target),
                _ => Err(io::Error::other("it cannot be opened again")),
            };
            let _ = report.send(outcome.map(|()| tag));
        }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.shared.is_cancelled.store(true, Relaxed);
        self.requests = None;
        mem::take(&mut self.threads).into_iter().for_each(|reader| drop(reader.join()));
    }
}

/// The bytes a second at which a store would read this part, by the median of a few samples.
pub(crate) fn storage_rate(part: &Part, options: &LoadOptions) -> Result<f64, ErrorKind> {
    const LEN: usize = 32 << 20;
    const MOST_ROUNDS: usize = 16;
    let reading = Reading::of(options, vec![Arc::clone(&part.file)])?;
    let mut readers = Readers::start(reading, LEN + PAGE).map_err(ErrorKind::Io)?;
    let (len, mut rates) = (part.range.len(), Vec::new());
    let started = Instant::now();
    for start in (0..len).step_by(LEN.max(len / MOST_ROUNDS)) {
        let (piece, since) = (part.part(start..len.min(start + LEN)), Instant::now());
        // SAFETY: the buffer has room for it, and all earlier reads have finished.
        unsafe { readers.request(&piece, 0, 0) };
        while readers.in_flight > 0 {
            readers.next_finished(true).map_err(ErrorKind::Io)?;
        }
        rates.push(piece.range.len() as f64 / since.elapsed().as_secs_f64());
        if started.elapsed().as_secs() >= 1 {
            break;
        }
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates.get(rates.len() / 2).copied().unwrap_or(0.0))
}
