//! Streams weights to the GPU. Parallel readers take the chunks in turn, and each fills one
//! pinned slot while its other one is in flight.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{thread, vec};

use aotload_abi::{DeviceMemory, Gpu, Stream, Uploader};
use memmap2::MmapMut;

use super::chunks::{self, Chunk, Span};
use super::source::WeightReader;
use crate::open::{MappedFile, PAGE, Summed};
use crate::options::Observer;
use crate::plan::Home;
use crate::ring::Ring;
use crate::threads::cpus;
use crate::weights::{Sources, files_of};
use crate::{ErrorKind, LoadMode, LoadOptions, Progress, UploadReport};

/// Two slabs, and which constants go where in them.
pub(super) struct Target<'a> {
    pub homes: &'a BTreeMap<usize, Home>,
    pub device: &'a DeviceMemory,
    pub offloaded: &'a mut [u8],
}

struct Upload<'a> {
    /// An index into the sources.
    file: usize,
    chunk: Chunk,
    /// An index into the targets.
    target: usize,
    /// In host memory, if it is offloaded.
    place: Option<&'a mut [u8]>,
}

struct Work<'a> {
    sources: Vec<WeightReader<'a>>,
    /// For each whose checksum is still to be compared, what has been read of it.
    sums: &'a [Option<boxcar::Vec<Summed>>],
    queue: Mutex<Queue<'a>>,
    stream: &'a Arc<Stream>,
    devices: Vec<&'a DeviceMemory>,
    slot_len: usize,
    observer: &'a Observer,
}

struct Queue<'a> {
    jobs: vec::IntoIter<Upload<'a>>,
    progress: Progress,
    /// The first that any reader met.
    failure: Option<ErrorKind>,
}

/// Fills the slabs. When it returns, with or without an error, no copy is in flight and the ring
/// is gone.
pub(super) fn upload(
    gpu: &Gpu,
    parts: &Sources,
    targets: Vec<Target>,
    options: &LoadOptions,
) -> Result<UploadReport, ErrorKind> {
    let (started, mut asked, files) = (Instant::now(), Ring::of(options)?, files_of(parts));
    let (mut sources, mut jobs) = (Vec::new(), Vec::new());
    // The report and the readers go by the file that has the most.
    let (mut most, mut mode, mut is_in_cache) = (0, LoadMode::Read, false);
    for (index, file) in files.iter().enumerate() {
        let slabs = Vec::from_iter(targets.iter().map(|it| spans(parts, it.homes, file)));
        let ranges = || slabs.iter().flatten().flatten().map(|span| &span.source);
        let start = ranges().map(|range| range.start).min().unwrap_or(0);
        let is_cached = file.is_mostly_cached(start..ranges().map(|it| it.end).max().unwrap_or(0));
        let source = WeightReader::open(file, options.load_mode, is_cached)?;
        let len = ranges().map(Range::len).sum();
        if len >= most {
            (most, mode, is_in_cache) = (len, source.mode(), is_cached);
        }
        sources.push(source);
        for (target, both) in slabs.iter().enumerate() {
            for (spans, is_offloaded) in both.iter().zip([false, true]) {
                let place = || is_offloaded.then_some(&mut [][..]);
                let job = |chunk| Upload { file: index, chunk, target, place: place() };
                jobs.extend(chunks::cut(spans, asked.chunk_len).into_iter().map(job));
            }
        }
    }
    // Storage needs several reads at once, even with few CPUs. A copy out of the page cache is
    // only slowed by more slots, which overflow the processor's cache.
    if options.readers == 0 && is_in_cache && mode != LoadMode::Direct {
        asked.readers = asked.readers.min(cpus());
    }
    let devices = targets.iter().map(|it| it.device).collect();
    share_out(targets.into_iter().map(|it| it.offloaded).collect(), &mut jobs);
    jobs.sort_by_key(|job| (job.file, job.chunk.spans()[0].source.start));
    let lens = || jobs.iter().map(|job| job.chunk.len());
    // `O_DIRECT` reads whole blocks, so up to one more at each end.
    let longest = lens().max().unwrap_or(0).next_multiple_of(PAGE) + 2 * PAGE;
    let ring =
        Ring { chunk_len: longest.min(asked.chunk_len), readers: asked.readers.min(jobs.len()) };
    let total_bytes = lens().sum::<usize>() as u64;
    let progress = Progress { done_bytes: 0, total_bytes };
    let queue = Mutex::new(Queue { jobs: jobs.into_iter(), progress, failure: None });
    let (stream, observer) = (&gpu.pool.stream, &options.observer);
    let sums = Vec::from_iter(files.iter().map(|it| it.is_unverified().then(boxcar::Vec::new)));
    Work { sources, sums: &sums, queue, stream, devices, slot_len: ring.chunk_len, observer }
        .run(ring.readers)?;
    for (file, sums) in files.iter().zip(sums) {
        file.verify(sums.into_iter().flatten().collect())?;
    }
    Ok(UploadReport {
        mode,
        bytes: total_bytes,
        duration: started.elapsed(),
        readers: ring.readers,
        chunk_bytes: asked.chunk_len as u64,
        pinned_bytes: ring.pinned_bytes(),
    })
}

/// What goes from one file to the device's slab, and to the offloaded one.
fn spans(parts: &Sources, homes: &BTreeMap<usize, Home>, file: &Arc<MappedFile>) -> [Vec<Span>; 2] {
    let mut slabs = [Vec::new(), Vec::new()];
    for (part, home) in homes.iter().filter_map(|(&at, home)| Some((parts[at].as_ref()?, home))) {
        let (slab, target) = match *home {
            Home::Device(offset) => (0, offset),
            Home::Offloaded(offset) => (1, offset),
            Home::Mapped => continue,
        };
        if Arc::ptr_eq(&part.file, file) && !part.range.is_empty() {
            slabs[slab].push(Span { source: part.range.clone(), target });
        }
    }
    slabs
}

/// Gives each offloaded job its own part of its target's slab.
fn share_out<'a>(mut slabs: Vec<&'a mut [u8]>, jobs: &mut [Upload<'a>]) {
    jobs.sort_by_key(|job| Reverse(job.chunk.target()));
    for job in jobs.iter_mut().filter(|job| job.place.is_some()) {
        job.place = Some(slabs[job.target].split_off_mut(job.chunk.target()..).unwrap_or_default());
    }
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
        let mut uploader = Uploader::new(self.stream, self.slot_len)?;
        let reads_directly = self.sources.iter().any(|it| it.mode() == LoadMode::Direct);
        let needs_bounce = reads_directly && !uploader.takes_direct_reads();
        let bounce = needs_bounce.then(|| MmapMut::map_anon(self.slot_len));
        let mut bounce = bounce.transpose().map_err(ErrorKind::Io)?;
        let next = || self.queue().jobs.next();
        while let Some(Upload { file, chunk, target, place }) = next() {
            let slot = uploader.next_slot()?;
            let buffer = bounce.as_deref_mut().unwrap_or(slot);
            let part = self.sources[file].fill(&chunk, buffer).map_err(ErrorKind::Io)?;
            if let Some(sums) = &self.sums[file] {
                for Span { source, target } in chunk.spans() {
                    let bytes = &buffer[part.start + target - chunk.target()..][..source.len()];
                    sums.push(Summed::of(source.start, bytes));
                }
            }
            if let Some(bounce) = &bounce {
                slot[part.clone()].copy_from_slice(&bounce[part.clone()]);
            }
            match place {
                Some(place) => place[..part.len()].copy_from_slice(&slot[part]),
                None => uploader.send(part, self.devices[target], chunk.target())?,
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
