//! A model's working memory. What is freed is kept, so a repeated call allocates nothing.
//!
//! A block can be reused at once, while work on it is still queued, because all work is on one
//! stream and so happens in order. The exception is a block that was lent to another library, which
//! frees it without waiting for its own streams.

use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use range_alloc::RangeAllocator;

use crate::Error;
use crate::{DEVICE_ALIGNMENT, DeviceMemory, Stream};

/// The driver's own unit.
const SEGMENT_UNIT: usize = 2 << 20;

/// Device memory for the tensors of one stream.
pub struct MemoryPool {
    /// Where all work on its blocks is queued.
    pub stream: Arc<Stream>,
    /// The most that the segments may add up to.
    pub(crate) limit: AtomicUsize,
    /// Smallest first, so that small tensors stay out of the room for large ones.
    segments: Mutex<Vec<Segment>>,
    /// The lent blocks that have come back, and that other streams may still be using.
    returned: Mutex<Vec<Range<usize>>>,
}

struct Segment {
    memory: DeviceMemory,
    addresses: RangeAllocator<usize>,
}

/// A part of the pool, which goes back to it when dropped.
pub struct Block {
    pool: Arc<MemoryPool>,
    addresses: Range<usize>,
    is_lent: AtomicBool,
}

impl MemoryPool {
    pub(crate) fn new(stream: Arc<Stream>) -> Arc<Self> {
        let (segments, returned) = Default::default();
        Arc::new(Self { stream, limit: usize::MAX.into(), segments, returned })
    }

    /// At least `len` bytes, aligned to [`DEVICE_ALIGNMENT`].
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Block, Error> {
        let round =
            |unit| len.max(1).checked_next_multiple_of(unit).ok_or(Error::out_of_memory(len));
        let block_len = round(DEVICE_ALIGNMENT)?;
        loop {
            let fit = |segment: &mut Segment| segment.addresses.allocate_range(block_len).ok();
            if let Some(addresses) = self.segments().iter_mut().find_map(fit) {
                return Ok(Block { pool: Arc::clone(self), addresses, is_lent: false.into() });
            }
            if self.reclaim()? {
                continue;
            }
            let segment_len = round(SEGMENT_UNIT)?;
            self.making_room(|| self.grow(block_len, segment_len), Error::is_out_of_memory)?;
        }
    }

    /// Repeats a call that ran out of memory, if there were idle segments to give back. The call
    /// must be one that can be repeated.
    pub fn making_room<T, E: From<Error>>(
        &self,
        call: impl Fn() -> Result<T, E>,
        is_shortage: fn(&E) -> bool,
    ) -> Result<T, E> {
        match call() {
            Err(error) if is_shortage(&error) && self.reclaim().map(|_| self.trim())? => call(),
            outcome => outcome,
        }
    }

    /// Adds a segment of `wanted` bytes, or as near as the limit allows.
    fn grow(&self, least: usize, wanted: usize) -> Result<(), Error> {
        let taken = self.segments().iter().map(|segment| segment.memory.len).sum();
        let allowed = self.limit.load(Ordering::Relaxed).saturating_sub(taken);
        if allowed < least {
            return Err(Error::out_of_device_memory(least, allowed));
        }
        let len = wanted.min(allowed);
        let memory = DeviceMemory::allocate(&self.stream, len)?;
        let start = memory.start().addr();
        let mut segments = self.segments();
        let position = segments.partition_point(|segment| segment.memory.len <= len);
        let addresses = RangeAllocator::new(start..start + len);
        segments.insert(position, Segment { memory, addresses });
        Ok(())
    }

    /// Frees the lent blocks that have come back, and tells if there were any. That waits for the
    /// whole device, since we are not told which streams have used them.
    pub(crate) fn reclaim(&self) -> Result<bool, Error> {
        let returned = mem::take(&mut *self.returned());
        if returned.is_empty() {
            return Ok(false);
        }
        let outcome = self.stream.finish_all_streams();
        returned.into_iter().for_each(|addresses| self.free(addresses));
        outcome.map(|()| true)
    }

    fn free(&self, addresses: Range<usize>) {
        let mut segments = self.segments();
        let mut allocators = segments.iter_mut().map(|segment| &mut segment.addresses);
        if let Some(home) = allocators.find(|it| it.initial_range().contains(&addresses.start)) {
            home.free_range(addresses);
        }
    }

    /// Gives the segments that hold no block back to the driver, and tells if there were any.
    pub(crate) fn trim(&self) -> bool {
        let mut segments = self.segments();
        let before = segments.len();
        segments.retain(|segment| !segment.addresses.is_empty());
        segments.len() < before
    }

    fn segments(&self) -> MutexGuard<'_, Vec<Segment>> {
        self.segments.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn returned(&self) -> MutexGuard<'_, Vec<Range<usize>>> {
        self.returned.lock().unwrap_or_else(PoisonError::into_inner)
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
        std::ptr::without_provenance_mut(self.addresses.start)
    }

    /// Notes that work on other streams may use it.
    pub fn lend(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if *self.is_lent.get_mut() {
            self.pool.returned().push(self.addresses.clone());
        } else {
            self.pool.free(self.addresses.clone());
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
