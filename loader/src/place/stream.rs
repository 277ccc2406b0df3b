//! Streams weights to the GPU. Parallel readers take the chunks in turn, and each fills one
//! pinned slot while its other one is in flight.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;
use std::{thread, vec};

use aotload_abi::{DeviceMemory, Uploader};

use super::chunks::{self, Chunk};
use super::source::{SLOT_SLACK, Source};
use crate::open::{MappedFile, PAGE};
use crate::plan::Plan;
use crate::{ErrorKind, LoadOptions, Progress, UploadReport};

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
            // A cold disk needs several reads at once, even with few cores.
            0 => thread::available_parallelism().map_or(1, usize::from).clamp(4, 12),
            readers @ ..=256 => readers,
            readers => return Err(refuse("by up to 256 readers", readers.to_string())),
        };
        Ok(Self { chunk_len, readers })
    }

    pub fn pinned_bytes(&self) -> u64 {
        (self.readers * Uploader::SLOTS * (self.chunk_len + SLOT_SLACK)) as u64
    }
}

fn refuse(allowed: &str, given: String) -> ErrorKind {
    ErrorKind::InvalidInput(format!("can be read {allowed}, not {given}"))
}

/// A chunk, with its place in host memory if it is offloaded.
type Job<'a> = (Chunk, Option<&'a mut [u8]>);

struct Work<'a> {
    source: Source<'a>,
    jobs: Mutex<vec::IntoIter<Job<'a>>>,
    device: &'a DeviceMemory,
    slot_len: usize,
}

/// Fills both slabs. When it returns, with or without an error, no copy is in flight and the ring
/// is gone.
pub(super) fn stream(
    file: &MappedFile,
    plan: &Plan,
    (device, offloaded): (&DeviceMemory, &mut [u8]),
    options: &LoadOptions,
) -> Result<UploadReport, ErrorKind> {
    let (started, asked) = (Instant::now(), Ring::of(options)?);
    let sources = || plan.device.spans.iter().chain(&plan.offloaded.spans).map(|it| &it.source);
    let start = sources().map(|source| source.start).min().unwrap_or(0);
    let end = sources().map(|source| source.end).max().unwrap_or(0);
    let source = Source::open(file, options.load_mode, start..end)?;
    let jobs = jobs(plan, offloaded, asked.chunk_len);
    let lens = || jobs.iter().map(|(chunk, _)| chunk.len());
    let ring =
        Ring { chunk_len: lens().max().unwrap_or(0), readers: asked.readers.min(jobs.len()) };
    let total_bytes = lens().sum::<usize>() as u64;
    let (jobs, slot_len) = (Mutex::new(jobs.into_iter()), ring.chunk_len + SLOT_SLACK);
    let work = Work { source, jobs, device, slot_len };

    work.run(ring.readers, |done_bytes| {
        let flow = (options.observer.0)(Progress { done_bytes, total_bytes });
        if flow.is_break() { Err(ErrorKind::Cancelled) } else { Ok(()) }
    })?;
    Ok(UploadReport {
        mode: work.source.mode(),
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

impl Work<'_> {
    /// Runs the readers, and tells on this thread how many bytes they have done.
    fn run(
        &self,
        readers: usize,
        tell: impl Fn(u64) -> Result<(), ErrorKind>,
    ) -> Result<(), ErrorKind> {
        tell(0)?;
        thread::scope(|scope| {
            // Once the receiver is dropped, each reader stops after the chunk that it is on.
            let (sender, outcomes) = mpsc::sync_channel(readers);
            for sender in std::iter::repeat_n(sender, readers) {
                let reader = move || {
                    if let Err(error) = self.read(&sender) {
                        let _ = sender.send(Err(error));
                    }
                };
                let builder = thread::Builder::new().name("aotload-reader".into());
                builder.spawn_scoped(scope, reader).map_err(|error| {
                    ErrorKind::Execution(format!("a reader's thread did not start: {error}"))
                })?;
            }
            let mut done_bytes = 0;
            outcomes.into_iter().try_for_each(|outcome| {
                done_bytes += outcome?;
                tell(done_bytes)
            })
        })
    }

    /// One reader, which reports the length of each chunk that it has done.
    fn read(&self, done: &SyncSender<Result<u64, ErrorKind>>) -> Result<(), ErrorKind> {
        let mut uploader = Uploader::new(self.device, self.slot_len)?;
        let next = || self.jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        while let Some((chunk, host_place)) = next() {
            let slot = uploader.next_slot()?;
            let part = self.source.fill(&chunk, slot).map_err(ErrorKind::Io)?;
            match host_place {
                Some(place) => place[..part.len()].copy_from_slice(&slot[part]),
                None => uploader.send(part, chunk.target())?,
            }
            if done.send(Ok(chunk.len() as u64)).is_err() {
                break;
            }
        }
        Ok(())
    }
}
