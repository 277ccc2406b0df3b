//! Streams and events.

use super::{Out, export};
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

    cuStreamSynchronize(stream: Handle) = completing_call |state| state.synchronize(stream);

    cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) = call |state| {
        let mark = *state.own(|state| &mut state.events, event)?;
        let wait = move |state: &mut State| mark.map_or(Ok(()), |mark| state.run_until(mark));
        state.enqueue(stream, Vec::new(), wait).map(drop)
    };

    cuEventCreate(event: Out<Handle>, flags: u32) = call |state| {
        let (device, handle) = (state.current()?, state.new_handle());
        state.require(flags < 8, INVALID_VALUE, "unknown flags")?;
        state.events.insert(handle, Owned { device, value: None });
        event.set(handle)
    };

    cuEventDestroy_v2(event: Handle) = completing_call |state| {
        state.own(|state| &mut state.events, event)?;
        state.events.remove(&event);
        Ok(())
    };

    cuEventRecord(event: Handle, stream: Handle) = call |state| {
        let mark = state.enqueue(stream, Vec::new(), |_| Ok(()))?;
        *state.own(|state| &mut state.events, event)? = Some(mark);
        Ok(())
    };

    /// Each query lets one operation through, so that polling ends.
    cuEventQuery(event: Handle) = call |state| {
        let mark = *state.own(|state| &mut state.events, event)?;
        match mark {
            Some(mark) if !state.has_passed(mark) => state.step(mark).and(Err(NOT_READY)),
            _ => Ok(()),
        }
    };

    cuEventSynchronize(event: Handle) = completing_call |state| {
        let mark = *state.own(|state| &mut state.events, event)?;
        mark.map_or(Ok(()), |mark| state.run_until(mark))
    };
}
