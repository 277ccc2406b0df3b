//! The rules of stream capture, from `cuda.h` and the programming guide's "Prohibited and Unhandled
//! Operations". A broken rule invalidates the capture. Forks to other streams are not simulated.

use std::thread::{self, ThreadId};

use crate::queues::{Mark, Operation};
use crate::state::*;

pub const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

pub struct Capture {
    pub mode: u32,
    pub thread: ThreadId,
    /// `None` once it has been invalidated.
    pub operations: Option<Vec<Operation>>,
}

/// Where an event was last recorded.
#[derive(Clone, Copy)]
pub enum Recorded {
    Never,
    At(Mark),
    /// In a capture of this stream.
    Captured(Handle),
}

impl State {
    /// Invalidates the chosen captures. If there are any, that is a violation.
    fn invalidate(
        &mut self,
        is_chosen: impl Fn(Handle, &Owned<crate::queues::Stream>, &Capture) -> bool,
        code: Code,
        what: &str,
    ) -> Outcome {
        let mut is_allowed = true;
        for (&key, stream) in &mut self.streams {
            if stream.value.capture.as_ref().is_some_and(|it| is_chosen(key, stream, it)) {
                stream.value.capture.iter_mut().for_each(|it| it.operations = None);
                is_allowed = false;
            }
        }
        self.require(is_allowed, code, what)
    }

    pub fn forbid_in_capture(&mut self, stream: Handle, code: Code, what: &str) -> Outcome {
        self.invalidate(|key, _, _| key == stream, code, what)
    }

    /// For a call that waits for the whole device.
    pub fn forbid_in_any_capture(&mut self) -> Outcome {
        let (device, what) =
            (self.current()?, "it waits for a device on which a stream is being captured");
        self.invalidate(|_, stream, _| stream.device == device, CAPTURE_UNSUPPORTED, what)
    }

    /// For what `cuda.h` calls potentially unsafe, such as allocating: a graph would not repeat it.
    pub fn forbid_unless_relaxed(&mut self) -> Outcome {
        let thread = thread::current().id();
        let binds = |it: &Capture| it.mode == GLOBAL || (it.mode != RELAXED && it.thread == thread);
        self.invalidate(
            |_, _, it| binds(it),
            CAPTURE_UNSUPPORTED,
            "that is unsafe during a capture",
        )
    }

    /// Where work on this stream goes, if it is being captured.
    pub fn captured_operations(&mut self, key: Handle) -> Outcome<Option<&mut Vec<Operation>>> {
        let Owned { device, value: stream } = &self.streams[&key];
        if let (true, &device) = (stream.is_legacy, device) {
            let what = "the default stream would wait for a stream that is being captured";
            self.invalidate(
                |_, it, _| it.device == device && it.value.is_blocking,
                CAPTURE_IMPLICIT,
                what,
            )?;
        }
        let capture = self.own(|state| &mut state.streams, key)?.capture.as_mut();
        capture.map(|it| it.operations.as_mut().ok_or(CAPTURE_INVALIDATED)).transpose()
    }

    pub fn is_capturing(&self, stream: Handle) -> bool {
        self.streams.get(&stream).is_some_and(|it| it.value.capture.is_some())
    }

    /// For a query or a wait: the point that the event stands for, if it has been recorded.
    pub fn mark_of(&mut self, event: Handle) -> Outcome<Option<Mark>> {
        match *self.own(|state| &mut state.events, event)? {
            Recorded::Never => Ok(None),
            Recorded::At(mark) => Ok(Some(mark)),
            Recorded::Captured(stream) => {
                let what = "the event was recorded in a capture";
                self.forbid_in_capture(stream, CAPTURED_EVENT, what)?;
                self.violation(CAPTURED_EVENT, what)
            }
        }
    }
}
