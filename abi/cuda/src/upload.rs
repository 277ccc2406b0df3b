//! Fills device memory through pinned slots: one is filled while the one before is in flight.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUevent_flags};

use crate::Error;
use crate::stream::Current;
use crate::{DeviceMemory, PinnedMemory, Stream};

/// One thread's share of the ring. Once it has been dropped, all its copies are complete.
pub struct Uploader<'a> {
    /// The next to be filled comes first.
    slots: [Slot<'a>; Uploader::SLOTS],
    _current: Current<'a>,
}

impl<'a> Uploader<'a> {
    /// How many slots each uploader pins.
    pub const SLOTS: usize = 2;

    /// Pins slots of `slot_len` bytes.
    pub fn new(stream: &'a Arc<Stream>, slot_len: usize) -> Result<Self, Error> {
        let current = stream.enter()?;
        let slot = || Slot::new(stream, slot_len);
        Ok(Self { slots: [slot()?, slot()?], _current: current })
    }

    /// Whether `O_DIRECT` can read into every slot, which then starts on a page.
    pub fn takes_direct_reads(&self) -> bool {
        self.slots.iter().all(|slot| slot.memory.takes_direct_reads())
    }

    /// Waits until the next slot is free to be filled.
    pub fn next_slot(&mut self) -> Result<&mut [u8], Error> {
        let slot = &mut self.slots[0];
        // SAFETY: the event is ours. One that was never recorded counts as complete.
        unsafe { slot.stream.driver().cuEventSynchronize(slot.copied) }?;
        Ok(slot.memory.bytes_mut())
    }

    /// Queues a copy of a part of that slot to `offset` of `target`.
    pub fn send(
        &mut self,
        part: Range<usize>,
        target: &'a DeviceMemory,
        offset: usize,
    ) -> Result<(), Error> {
        let Slot { stream, memory, copied } = &mut self.slots[0];
        let (driver, stream) = (stream.driver(), stream.handle);
        let room = target.len.saturating_sub(offset);
        let Some(bytes) = memory.bytes_mut().get(part).filter(|bytes| bytes.len() <= room) else {
            return Err(Error::Invalid("an upload lies outside its slot or its target"));
        };
        let address = target.start + offset as u64;
        // SAFETY: both ranges were just checked, and the slot is neither filled again nor freed
        // before the stream has passed the copy.
        unsafe {
            driver.cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream)?;
            driver.cuEventRecord(*copied, stream)?;
        }
        self.slots.rotate_left(1);
        Ok(())
    }
}

struct Slot<'a> {
    stream: &'a Stream,
    memory: PinnedMemory,
    /// Follows the last copy out of the slot.
    copied: CUevent,
}

impl<'a> Slot<'a> {
    /// The context must be current.
    fn new(stream: &'a Arc<Stream>, len: usize) -> Result<Self, Error> {
        let (memory, mut copied) = (PinnedMemory::for_staging(stream, len)?, ptr::null_mut());
        // A reader that waits must leave its core to the others.
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the context is current.
        unsafe { stream.driver().cuEventCreate(&mut copied, flags) }?;
        Ok(Self { stream, memory, copied })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the uploader keeps its context current.
        self.stream.defer(unsafe { self.stream.driver().cuEventDestroy_v2(self.copied) });
    }
}
