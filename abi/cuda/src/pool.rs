//! A model's working memory. What is freed is kept, so a repeated call allocates nothing.
//!
//! A block can be reused at once, while work on it is still queued, because all work is on one
//! stream and so happens in order. The exception is a block that was lent to another library, which
//! frees it without waiting for its own streams.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, mem};

use rangemap::{RangeMap, RangeSet};

use crate::{DEVICE_ALIGNMENT, DeviceMemory, Error, Stream, is_capturing};

/// The driver's own unit.
const SEGMENT_UNIT: usize = 2 << 20;

/// Device memory for the tensors of one stream.
pub struct MemoryPool {
    /// Where all work on its blocks is queued.
    pub stream: Arc<Stream>,
    /// The most that the segments may add up to.
    pub(crate) limit: AtomicUsize,
    /// Makes each block an allocation of its exact length, whose bounds a sanitizer then knows.
    keeps_nothing: bool,
    /// Smallest first, so that small tensors stay out of the room for large ones.
    segments: Mutex<Vec<Segment>>,
    segments_made: AtomicUsize,
    /// The lent blocks that have come back, and that other streams may still be using.
    returned: Mutex<Vec<Place>>,
    /// What the present capture has allocated, with the numbers of the segments.
    captured: Mutex<RangeMap<usize, usize>>,
    /// Whether the latest capture was refused a block, since nothing may grow during one.
    pub(crate) ran_short: AtomicBool,
}

struct Segment {
    /// Unlike its addresses, this is never used again.
    number: usize,
    memory: DeviceMemory,
    free: RangeSet<usize>,
}

/// Where a block lies.
#[derive(Clone, PartialEq, Eq)]
pub struct Place {
    pub(crate) segment: usize,
    pub(crate) addresses: Range<usize>,
}

/// A part of the pool, which goes back to it when dropped.
pub struct Block {
    pool: Arc<MemoryPool>,
    place: Place,
    is_lent: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Segment {
    /// From the shortest gap that has room.
    fn take(&mut self, len: usize) -> Option<Place> {
        let start =
            self.free.iter().filter(|gap| gap.len() >= len).min_by_key(|gap| gap.len())?.start;
        self.free.remove(start..start + len);
        Some(Place { segment: self.number, addresses: start..start + len })
    }

    fn is_idle(&self) -> bool {
        self.free.first().is_some_and(|gap| gap.len() == self.memory.len)
    }
}

impl MemoryPool {
    pub(crate) fn new(stream: Arc<Stream>) -> Arc<Self> {
        let (segments, segments_made, returned, captured, ran_short) = Default::default();
        let keeps_nothing =
            env::var_os("AOTLOAD_NO_CUDA_MEMORY_CACHING").is_some_and(|it| it == "1");
        let limit = usize::MAX.into();
        Arc::new(Self {
            stream,
            limit,
            keeps_nothing,
            segments,
            segments_made,
            returned,
            captured,
            ran_short,
        })
    }

    /// At least `len` bytes, aligned to [`DEVICE_ALIGNMENT`].
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Block, Error> {
        let round = |unit| {
            let unit = if self.keeps_nothing { 1 } else { unit };
            len.max(1).checked_next_multiple_of(unit).ok_or(Error::out_of_memory(len))
        };
        let block_len = round(DEVICE_ALIGNMENT)?;
        loop {
            if let Some(place) = lock(&self.segments).iter_mut().find_map(|it| it.take(block_len)) {
                if is_capturing() {
                    lock(&self.captured).insert(place.addresses.clone(), place.segment);
                }
                return Ok(self.block(place));
            }
            if is_capturing() {
                self.ran_short.store(true, Ordering::Relaxed);
                return Err(Error::Invalid("its working memory has not stopped growing"));
            } else if self.reclaim()? {
                continue;
            }
            let segment_len = round(SEGMENT_UNIT)?;
            self.making_room(|| self.grow(block_len, segment_len), Error::is_out_of_memory)?;
        }
    }

    fn block(self: &Arc<Self>, place: Place) -> Block {
        Block { pool: Arc::clone(self), place, is_lent: false.into() }
    }

    /// The block at this very place, if that is free.
    pub(crate) fn claim(self: &Arc<Self>, place: &Place) -> Option<Block> {
        let mut segments = lock(&self.segments);
        let free = &mut segments.iter_mut().find(|it| it.number == place.segment)?.free;
        free.get(&place.addresses.start).filter(|gap| gap.end >= place.addresses.end)?;
        free.remove(place.addresses.clone());
        Some(self.block(place.clone()))
    }

    pub(crate) fn has(&self, place: &Place) -> bool {
        lock(&self.segments).iter().any(|segment| segment.number == place.segment)
    }

    /// Also gives what `work`, which is being captured, has allocated.
    pub(crate) fn recording<T>(&self, work: impl FnOnce() -> T) -> (T, RangeMap<usize, usize>) {
        lock(&self.captured).clear();
        (work(), mem::take(&mut *lock(&self.captured)))
    }

    /// Repeats a call that ran out of memory, if there were idle segments to give back. The call
    /// must be one that can be repeated.
    pub fn making_room<T, E: From<Error>>(
        &self,
        call: impl Fn() -> Result<T, E>,
        is_shortage: fn(&E) -> bool,
    ) -> Result<T, E> {
        match call() {
            outcome if is_capturing() => outcome,
            Err(error) if is_shortage(&error) && self.reclaim().map(|_| self.trim())? => call(),
            outcome => outcome,
        }
    }

    /// By how much the limit lets it grow.
    pub(crate) fn allowance(&self) -> usize {
        let taken = lock(&self.segments).iter().map(|segment| segment.memory.len).sum();
        self.limit.load(Ordering::Relaxed).saturating_sub(taken)
    }

    /// Adds a segment of `wanted` bytes, or as near as the limit allows.
    pub(crate) fn grow(&self, least: usize, wanted: usize) -> Result<(), Error> {
        let allowed = self.allowance();
        if allowed < least {
            return Err(Error::out_of_device_memory(least, allowed));
        }
        let len = wanted.min(allowed);
        let memory = DeviceMemory::allocate(&self.stream, len)?;
        let (start, number) =
            (memory.start().addr(), self.segments_made.fetch_add(1, Ordering::Relaxed));
        let (mut segments, mut free) = (lock(&self.segments), RangeSet::new());
        free.insert(start..start + len);
        let position = segments.partition_point(|segment| segment.memory.len <= len);
        segments.insert(position, Segment { number, memory, free });
        Ok(())
    }

    /// Frees the lent blocks that have come back, and tells if there were any. That waits for the
    /// whole device, since we are not told which streams have used them.
    pub fn reclaim(&self) -> Result<bool, Error> {
        let returned = mem::take(&mut *lock(&self.returned));
        if returned.is_empty() {
            return Ok(false);
        }
        let outcome = self.stream.finish_all_streams();
        returned.iter().for_each(|place| self.free(place));
        outcome.map(|()| true)
    }

    fn free(&self, place: &Place) {
        if let Some(home) = lock(&self.segments).iter_mut().find(|it| it.number == place.segment) {
            home.free.insert(place.addresses.clone());
        }
        if self.keeps_nothing {
            self.trim();
        }
    }

    /// Gives the segments that hold no block back to the driver, and tells if there were any.
    pub(crate) fn trim(&self) -> bool {
        let mut segments = lock(&self.segments);
        let before = segments.len();
        segments.retain(|segment| !segment.is_idle());
        segments.len() < before
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        let _ = self.reclaim();
    }
}

impl Block {
    /// The address of the first byte. Only the device can dereference it.
    pub fn start(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.place.addresses.start)
    }

    /// The one that it goes back to.
    pub fn pool(&self) -> &Arc<MemoryPool> {
        &self.pool
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.place.addresses.len()
    }

    /// Where it lies in its pool.
    pub fn place(&self) -> Place {
        self.place.clone()
    }

    /// Notes that work on other streams may use it.
    pub fn lend(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if *self.is_lent.get_mut() {
            lock(&self.pool.returned).push(self.place());
        } else {
            self.pool.free(&self.place);
        }
    }
}

#[cfg(test)]
mod tests {
    use simgpu::harness::{inside, report};

    use crate::{Error, Gpu};

    #[test]
    fn the_pool_reuses_its_memory_and_gives_it_up_for_a_larger_block() {
        const MIB: usize = 1 << 20;
        // 100 MiB beyond the context.
        inside("--memory 500MiB", || {
            let gpu = Gpu::open(1).unwrap();
            for _ in 0..3 {
                let blocks = [10, 300, 60 * MIB].map(|len| gpu.pool.allocate(len).unwrap());
                assert!(blocks.iter().all(|block| block.start().addr() % 256 == 0));
            }
            assert_eq!(report().count("cuMemAlloc_v2"), 2);
            let large = gpu.pool.allocate(90 * MIB).unwrap();
            let error = gpu.pool.allocate(20 * MIB).err().unwrap();
            let Error::OutOfMemory(shortage) = error else { panic!("{error}") };
            assert_eq!((shortage.asked, shortage.free_on_device), (20 * MIB, Some(10 * MIB)));
            drop(large);
            drop(gpu);
            report().assert_clean();
        });
    }
}
