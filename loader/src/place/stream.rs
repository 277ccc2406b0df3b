//! Streams weights to the GPU. Parallel readers take the chunks in turn, and each fills one
//! pinned slot while its other one is in flight.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{thread, vec};

use aotload_abi::{DeviceMemory, Uploader};

use super::chunks::{self, Chunk};
use super::source::Source;
use crate::open::{MappedFile, PAGE};
use crate::options::Observer;
use crate::plan::Plan;
use crate::{ErrorKind, LoadMode, LoadOptions, Progress, UploadReport};

/// The shape of the ring.
pub(crate) struct Ring {
    chunk_len: usize,
    readers: usize,
}

impl Ring {
    pub fn of(options: &LoadOptions) -> Result<Self, ErrorKind> {
        let chunk_len = match options.chunk_bytes {
            0 => 4 << 20,
            len @ PAGE..=0x4000_0000 => len.next_multiple_of(PAGE),
            len => return Err(refuse("in chunks of 4 KiB to 1 GiB", format!("{len} bytes"))),
        };
        let readers = match options.readers {
            0 => cpus().clamp(4, 12),
            readers @ ..=256 => readers,
            readers => return Err(refuse("by up to 256 readers", readers.to_string())),
        };
        Ok(Self { chunk_len, readers })
    }

    pub fn pinned_bytes(&self) -> u64 {
        (self.readers * Uploader::SLOTS * self.chunk_len) as u64
    }
}

fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn refuse(allowed: &str, given: String) -> ErrorKind {
    ErrorKind::InvalidInput(format!("can be read {allowed}, not {given}"))
}

/// A chunk, with its place in host memory if it is offloaded.
type Job<'a> = (Chunk, Option<&'a mut [u8]>);

struct Work<'a> {
    source: Source<'a>,
    queue: Mutex<Queue<'a>>,
    device: &'a DeviceMemory,
    slot_len: usize,
    observer: &'a Observer,
}

struct Queue<'a> {
    jobs: vec::IntoIter<Job<'a>>,
    progress: Progress,
    /// The first that any reader met.
    failure: Option<ErrorKind>,
}

/// Fills both slabs. When it returns, with or without an error, no copy is in flight and the ring
/// is gone.
pub(super) fn stream(
    file: &MappedFile,
    plan: &Plan,
    (device, offloaded): (&DeviceMemory, &mut [u8]),
    options: &LoadOptions,
) -> Result<UploadReport, ErrorKind> {
    let (started, mut asked) = (Instant::now(), Ring::of(options)?);
    let sources = || plan.device.spans.iter().chain(&plan.offloaded.spans).map(|it| &it.source);
    let start = sources().map(|source| source.start).min().unwrap_or(0);
    let end = sources().map(|source| source.end).max().unwrap_or(0);
    let is_cached = file.is_mostly_cached(start..end);
    let source = Source::open(file, options.load_mode, is_cached)?;
    // Storage needs several reads at once, even with few CPUs. A copy out of the page cache is
    // only slowed by more slots, which overflow the processor's cache.
    if options.readers == 0 && is_cached && source.mode() != LoadMode::Direct {
        asked.readers = asked.readers.min(cpus());
    }
    let jobs = jobs(plan, offloaded, asked.chunk_len);
    let lens = || jobs.iter().map(|(chunk, _)| chunk.len());
    // `O_DIRECT` reads whole blocks, so up to one more at each end.
    let longest = lens().max().unwrap_or(0).next_multiple_of(PAGE) + 2 * PAGE;
    let ring =
        Ring { chunk_len: longest.min(asked.chunk_len), readers: asked.readers.min(jobs.len()) };
    let total_bytes = lens().sum::<usize>() as u64;
    let progress = Progress { done_bytes: 0, total_bytes };
    let queue = Mutex::new(Queue { jobs: jobs.into_iter(), progress, failure: None });
    let (mode, observer) = (source.mode(), &options.observer);
    Work { source, queue, device, slot_len: ring.chunk_len, observer }.run(ring.readers)?;
    Ok(UploadReport {
        mode,
        bytes: total_bytes,
        duration: started.elapsed(),
        readers: ring.readers,
        chunk_bytes: asked.chunk_len as u64,
        pinned_bytes: ring.pinned_bytes(),
    })
}

/// In the order of the file.
fn jobs<'a>(plan: &Plan, mut offloaded: &'a mut [u8], chunk_len: usize) -> Vec<Job<'a>> {
    let on_device = chunks::cut(&plan.device.spans, chunk_len);
    let mut jobs = Vec::from_iter(on_device.into_iter().map(|chunk| (chunk, None)));
    for chunk in chunks::cut(&plan.offloaded.spans, chunk_len).into_iter().rev() {
        let place = offloaded.split_off_mut(chunk.target()..).unwrap_or_default();
        jobs.push((chunk, Some(place)));
    }
    jobs.sort_by_key(|(chunk, _)| chunk.spans()[0].source.start);
    jobs
}

impl<'a> Work<'a> {
    /// This thread is one of the readers.
    fn run(self, readers: usize) -> Result<(), ErrorKind> {
        self.count(0)?;
        thread::scope(|scope| {
            for _ in 1..readers {
                let builder = thread::Builder::new().name("aotload-reader".into());
                if let Err(error) = builder.spawn_scoped(scope, || self.read()) {
                    self.fail(ErrorKind::Execution(format!("a reader did not start: {error}")));
                }
            }
            if readers > 0 {
                self.read();
            }
        });
        self.queue().failure.take().map_or(Ok(()), Err)
    }

    fn read(&self) {
        self.try_read().unwrap_or_else(|error| self.fail(error));
    }

    fn try_read(&self) -> Result<(), ErrorKind> {
        let mut uploader = Uploader::new(self.device, self.slot_len)?;
        let next = || self.queue().jobs.next();
        while let Some((chunk, host_place)) = next() {
            let slot = uploader.next_slot()?;
            let part = self.source.fill(&chunk, slot).map_err(ErrorKind::Io)?;
            match host_place {
                Some(place) => place[..part.len()].copy_from_slice(&slot[part]),
                None => uploader.send(part, chunk.target())?,
            }
            self.count(chunk.len())?;
        }
        Ok(())
    }

    /// The lock makes the observer see the counts in order.
    fn count(&self, bytes: usize) -> Result<(), ErrorKind> {
        let mut queue = self.queue();
        queue.progress.done_bytes += bytes as u64;
        let is_cancelled = queue.failure.is_none() && (self.observer.0)(queue.progress).is_break();
        if is_cancelled { Err(ErrorKind::Cancelled) } else { Ok(()) }
    }

    /// Each reader stops after the chunk that it is on.
    fn fail(&self, error: ErrorKind) {
        let mut queue = self.queue();
        queue.jobs = Default::default();
        queue.failure.get_or_insert(error);
    }

    fn queue(&self) -> MutexGuard<'_, Queue<'a>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
