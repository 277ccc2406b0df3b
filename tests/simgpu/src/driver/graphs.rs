//! Capturing a stream, and launching what was captured.

use std::thread;

use super::{Out, export};
use crate::capture::{Capture, RELAXED};
use crate::state::*;

export! {
    cuStreamBeginCapture_v2(stream: Handle, mode: u32) = call |state| {
        state.require(mode <= RELAXED, INVALID_VALUE, "unknown mode")?;
        state.require(stream > 1, CAPTURE_UNSUPPORTED, "the default stream cannot be captured")?;
        state.require(!state.is_capturing(stream), ILLEGAL_STATE, "it is being captured already")?;
        let capture = Capture { mode, thread: thread::current().id(), operations: Some(Vec::new()) };
        state.own(|state| &mut state.streams, stream)?.capture = Some(capture);
        Ok(())
    };

    /// The capture ends even if it fails.
    cuStreamEndCapture(stream: Handle, graph: Out<Handle>) = ending_call |state, injected| {
        let Some(capture) = state.own(|state| &mut state.streams, stream)?.capture.take() else {
            return state.violation(ILLEGAL_STATE, "it is not being captured");
        };
        let is_allowed = capture.mode == RELAXED || capture.thread == thread::current().id();
        state.require(is_allowed, CAPTURE_WRONG_THREAD, "another thread began the capture")?;
        let value = injected.and(capture.operations.ok_or(CAPTURE_INVALIDATED))?;
        let (device, handle) = (state.current()?, state.new_handle());
        state.graphs.insert(handle, Owned { device, value });
        graph.set(handle)
    };

    cuGraphInstantiateWithFlags(ready: Out<Handle>, graph: Handle, flags: u64) = call |state| {
        state.require(flags == 0, INVALID_VALUE, "those flags are not simulated")?;
        let value = state.own(|state| &mut state.graphs, graph)?.clone();
        let (device, handle) = (state.current()?, state.new_handle());
        state.ready_graphs.insert(handle, Owned { device, value });
        ready.set(handle)
    };

    /// Its work has the arguments of the capture, and faults on memory that has been freed since.
    cuGraphLaunch(ready: Handle, stream: Handle) = call |state| {
        state.forbid_in_capture(stream, CAPTURE_UNSUPPORTED, "a graph is launched in a capture")?;
        let operations = state.own(|state| &mut state.ready_graphs, ready)?.clone();
        operations.into_iter().try_for_each(|operation| state.push(stream, operation).map(drop))
    };

    cuGraphDestroy(graph: Handle) = completing_call |state| {
        state.own(|state| &mut state.graphs, graph)?;
        state.graphs.remove(&graph);
        Ok(())
    };

    cuGraphExecDestroy(ready: Handle) = completing_call |state| {
        state.own(|state| &mut state.ready_graphs, ready)?;
        state.ready_graphs.remove(&ready);
        Ok(())
    };
}
