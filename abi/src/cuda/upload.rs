//! Fills device memory through pinned slots: one is filled while the one before is in flight.

use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags};
use memmap2::{Advice, MmapMut};

use super::context::Current;
use super::{Context, DeviceMemory};
use crate::Error;

/// One thread's share of the ring.
pub struct Uploader<'a> {
    /// The next to be filled comes first.
    slots: [Slot<'a>; Uploader::SLOTS],
    target: &'a DeviceMemory,
    _current: Current<'a>,
}

impl<'a> Uploader<'a> {
    /// How many slots each uploader pins.
    pub const SLOTS: usize = 2;

    /// Pins slots of `slot_len` bytes, each of which starts on a page.
    pub fn new(target: &'a DeviceMemory, slot_len: usize) -> Result<Self, Error> {
        let current = target.context.enter()?;
        let slot = || Slot::pin(&target.context, slot_len);
        Ok(Self { slots: [slot()?, slot()?], target, _current: current })
    }

    /// Lets `fill` write a slot, and queues a copy of the part that it returns to `offset` of the
    /// target. The copy is complete at the latest when the uploader has been dropped.
    pub fn send<E>(
        &mut self,
        offset: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<Range<usize>, E>,
    ) -> Result<Result<(), E>, Error> {
        let (Context { driver, stream, .. }, slot) = (&*self.target.context, &mut self.slots[0]);
        // SAFETY: the event is ours. One that was never recorded counts as complete.
        unsafe { driver.cuEventSynchronize(slot.copied) }?;
        let part = match fill(&mut slot.memory) {
            Ok(part) => part,
            Err(error) => return Ok(Err(error)),
        };
        let room = self.target.len.saturating_sub(offset);
        let Some(bytes) = slot.memory.get(part).filter(|bytes| bytes.len() <= room) else {
            return Err(Error::Invalid("an upload lies outside its slot or its target".into()));
        };
        let address = self.target.start + offset as u64;
        // SAFETY: both ranges were just checked, and the slot is neither filled again nor freed
        // before the stream has passed the copy.
        unsafe {
            driver.cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), *stream)?;
            driver.cuEventRecord(slot.copied, *stream)?;
        }
        self.slots.rotate_left(1);
        Ok(Ok(()))
    }
}

struct Slot<'a> {
    context: &'a Context,
    memory: MmapMut,
    /// Follows the last copy out of the slot.
    copied: CUevent,
}

impl<'a> Slot<'a> {
    /// The context must be current. The pages are our own and only registered with the driver,
    /// because some drivers allocate pinned memory that `O_DIRECT` cannot read into.
    fn pin(context: &'a Context, len: usize) -> Result<Self, Error> {
        let mut memory = MmapMut::map_anon(len).map_err(|_| Error::OutOfMemory(len))?;
        let _ = memory.advise(Advice::HugePage);
        // SAFETY: the mapping is ours, and is unregistered before it is unmapped.
        unsafe { context.driver.cuMemHostRegister_v2(memory.as_mut_ptr().cast(), len, 0) }?;
        let mut slot = Self { context, memory, copied: ptr::null_mut() };
        // A reader that waits must leave its core to the others.
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the context is current.
        unsafe { context.driver.cuEventCreate(&mut slot.copied, flags) }?;
        Ok(slot)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // SAFETY: the event and the registration are ours, and `release` waits for the copies.
        self.context.release(|driver| unsafe {
            let event = (!self.copied.is_null()).then(|| driver.cuEventDestroy_v2(self.copied));
            driver.cuMemHostUnregister(self.memory.as_mut_ptr().cast()).and(event.unwrap_or(Ok(())))
        });
    }
}
