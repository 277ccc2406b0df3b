//! Streams and events.

use super::{Out, export};
use crate::capture::Recorded;
use crate::queues::Stream;
use crate::state::*;

const NON_BLOCKING: u32 = 1;

export! {
    cuStreamCreate(stream: Out<Handle>, flags: u32) = call |state| {
        let (device, handle) = (state.current()?, state.new_handle());
        state.require(flags <= NON_BLOCKING, INVALID_VALUE, "unknown flags")?;
        state.streams.insert(handle, Owned { device, value: Stream::new(flags != NON_BLOCKING) });
        stream.set(handle)
    };

    /// What is queued still happens.
    cuStreamDestroy_v2(stream: Handle) = completing_call |state| {
        state.own(|state| &mut state.streams, stream)?;
        state.synchronize(stream)?;
        state.streams.remove(&stream);
        Ok(())
    };

    cuStreamSynchronize(stream: Handle) = completing_call |state| {
        state.synchronize(stream).and_then(|()| state.forbid_unless_relaxed())
    };

    cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) = call |state| {
        let mark = state.mark_of(event)?;
        if mark.is_some() {
            state.forbid_in_capture(stream, CAPTURE_ISOLATION, "a capture waits for work outside it")?;
        }
        let wait = move |state: &mut State| mark.map_or(Ok(()), |mark| state.run_until(mark));
        state.enqueue(stream, Vec::new(), wait).map(drop)
    };

    cuEventCreate(event: Out<Handle>, flags: u32) = call |state| {
        let (device, handle) = (state.current()?, state.new_handle());
        state.require(flags < 8, INVALID_VALUE, "unknown flags")?;
        state.events.insert(handle, Owned { device, value: Recorded::Never });
        event.set(handle)
    };

    cuEventDestroy_v2(event: Handle) = completing_call |state| {
        state.own(|state| &mut state.events, event)?;
        state.events.remove(&event);
        Ok(())
    };

    cuEventRecord(event: Handle, stream: Handle) = call |state| {
        let mark = state.enqueue(stream, Vec::new(), |_| Ok(()))?;
        let recorded = if state.is_capturing(stream) { Recorded::Captured(stream) } else { Recorded::At(mark) };
        *state.own(|state| &mut state.events, event)? = recorded;
        Ok(())
    };

    /// Each query lets one operation through, so that polling ends.
    cuEventQuery(event: Handle) = call |state| {
        let mark = state.mark_of(event)?;
        state.forbid_unless_relaxed()?;
        match mark {
            Some(mark) if !state.has_passed(mark) => state.step(mark).and(Err(NOT_READY)),
            _ => Ok(()),
        }
    };

    cuEventSynchronize(event: Handle) = completing_call |state| {
        let mark = state.mark_of(event)?;
        state.forbid_unless_relaxed()?;
        mark.map_or(Ok(()), |mark| state.run_until(mark))
    };
}
