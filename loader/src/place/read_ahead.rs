//! Reads mapped weights before a run gets to them. Its own faults would read them a little at a
//! time, and never while it computes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use aotload_abi::fork_count;

use crate::open::Part;

const PIECE_BYTES: usize = 8 << 20;
/// Storage is fastest with several reads under way. Cached pages only have to be mapped.
const STORAGE_READERS: usize = 4;
/// Views of one tensor, and padding, leave small gaps.
const LARGEST_GAP: usize = 64 << 10;

/// Dropping it stops the readers.
pub(crate) struct ReadAhead {
    next: Arc<AtomicUsize>,
    readers: Vec<JoinHandle<()>>,
    fork_count: usize,
}

impl ReadAhead {
    /// `parts` are in the order of their use.
    pub fn start<'a>(parts: impl Iterator<Item = &'a Part>) -> Self {
        let stretches = joined(parts);
        stretches.iter().for_each(|it| it.file.prefer_huge_pages(it.range.clone()));
        let is_cached = stretches
            .iter()
            .max_by_key(|it| it.range.len())
            .is_none_or(|it| it.file.is_mostly_cached(it.range.clone()));
        let pieces = stretches.iter().flat_map(|stretch| {
            let len = stretch.range.len();
            (0..len).step_by(PIECE_BYTES).map(move |at| stretch.part(at..len.min(at + PIECE_BYTES)))
        });
        let (pieces, next) = (Arc::<[Part]>::from_iter(pieces), Arc::new(AtomicUsize::new(0)));
        let start = |_| {
            let (pieces, next) = (Arc::clone(&pieces), Arc::clone(&next));
            let read = move || {
                while let Some(piece) = pieces.get(next.fetch_add(1, Relaxed)) {
                    piece.file.populate(piece.range.clone());
                }
            };
            thread::Builder::new().name("aotload-reader".into()).spawn(read).ok()
        };
        let readers = (0..if is_cached { 1 } else { STORAGE_READERS }).map_while(start).collect();
        Self { next, readers, fork_count: fork_count() }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        if self.fork_count != fork_count() {
            // They do not exist in this process.
            return std::mem::forget(std::mem::take(&mut self.readers));
        }
        self.next.store(usize::MAX / 2, Relaxed);
        self.readers.drain(..).for_each(|reader| drop(reader.join()));
    }
}

fn joined<'a>(parts: impl Iterator<Item = &'a Part>) -> Vec<Part> {
    let mut stretches: Vec<Part> = Vec::new();
    for part in parts {
        match stretches.last_mut() {
            Some(Part { file, range })
                if Arc::ptr_eq(file, &part.file)
                    && (range.start..=range.end + LARGEST_GAP).contains(&part.range.start) =>
            {
                range.end = range.end.max(part.range.end);
            }
            _ => stretches.push(part.clone()),
        }
    }
    stretches
}
