//! Streams. Work is carried out as late as CUDA allows: only when something waits for it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::capture::Capture;
use crate::state::{CAPTURE_UNSUPPORTED, Handle, ILLEGAL_ADDRESS, Outcome, Owned, State};

/// The point in a stream after this many of its operations.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: Handle,
    count: u64,
}

type Action = Arc<dyn Fn(&mut State) -> Outcome + Send + Sync>;

#[derive(Clone)]
pub struct Operation {
    after: Vec<Mark>,
    /// The device memory that must still be allocated when its turn comes.
    uses: Vec<Range<usize>>,
    action: Action,
}

#[derive(Default)]
pub struct Stream {
    pub is_legacy: bool,
    /// Whether it and the default stream wait for each other.
    pub is_blocking: bool,
    pub capture: Option<Capture>,
    queue: VecDeque<Operation>,
    done: u64,
}

impl Stream {
    pub fn new(is_blocking: bool) -> Self {
        Self { is_blocking, ..Self::default() }
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The default stream of a device, whose key no handle can equal.
    pub fn legacy(device: usize) -> (Handle, Owned<Self>) {
        (usize::MAX - device, Owned { device, value: Self { is_legacy: true, ..Self::default() } })
    }
}

impl State {
    /// The key of a stream of the current context. 0 and `CU_STREAM_LEGACY` are its default one.
    pub fn stream(&mut self, handle: Handle) -> Outcome<Handle> {
        let key = if handle <= 1 { Stream::legacy(self.current()?).0 } else { handle };
        self.own(|state| &mut state.streams, key).map(|_| key)
    }

    /// Queues `action`, and gives the point after it. A stream that is being captured only notes it.
    pub fn enqueue(
        &mut self,
        handle: Handle,
        uses: Vec<Range<usize>>,
        action: impl Fn(&mut State) -> Outcome + Send + Sync + 'static,
    ) -> Outcome<Mark> {
        self.push(handle, Operation { after: Vec::new(), uses, action: Arc::new(action) })
    }

    pub fn push(&mut self, handle: Handle, operation: Operation) -> Outcome<Mark> {
        let key = self.stream(handle)?;
        if let Some(captured) = self.captured_operations(key)? {
            captured.push(operation);
            return Ok(self.end_of(key));
        }
        let Owned { device, value: own } = &self.streams[&key];
        let linked = self.streams.iter().filter(|(_, other)| {
            let (same_device, other) = (other.device == *device, &other.value);
            same_device
                && (own.is_legacy && other.is_blocking || own.is_blocking && other.is_legacy)
        });
        let after = linked.map(|(&other, _)| self.end_of(other)).collect();
        let stream = self.own(|state| &mut state.streams, key)?;
        stream.queue.push_back(Operation { after, ..operation });
        Ok(self.end_of(key))
    }

    fn end_of(&self, key: Handle) -> Mark {
        let stream = &self.streams[&key].value;
        Mark { stream: key, count: stream.done + stream.queue.len() as u64 }
    }

    pub fn has_passed(&self, mark: Mark) -> bool {
        self.streams.get(&mark.stream).is_none_or(|stream| stream.value.done >= mark.count)
    }

    /// Carries out what comes before `mark`, and nothing more.
    pub fn run_until(&mut self, mark: Mark) -> Outcome {
        while !self.has_passed(mark) {
            self.step(mark)?;
        }
        Ok(())
    }

    /// Carries out the next operation in the stream of `mark`. Its failure poisons the context.
    pub fn step(&mut self, mark: Mark) -> Outcome {
        let Some(Owned { device, value: stream }) = self.streams.get_mut(&mark.stream) else {
            return Ok(());
        };
        let Some(Operation { after, uses, action }) = stream.queue.pop_front() else {
            return Ok(());
        };
        let device = *device;
        stream.done += 1;
        let outcome = self.devices[device].poison.map_or(Ok(()), Err).and_then(|()| {
            after.into_iter().try_for_each(|mark| self.run_until(mark))?;
            let is_live = uses.iter().all(|range| self.memory.holds(device, range));
            self.require(
                is_live,
                ILLEGAL_ADDRESS,
                "queued work used memory that is not allocated",
            )?;
            action(self)
        });
        self.devices[device].poison = outcome.err();
        outcome
    }

    pub fn synchronize(&mut self, handle: Handle) -> Outcome {
        self.forbid_in_capture(
            handle,
            CAPTURE_UNSUPPORTED,
            "it waits for a stream that is being captured",
        )?;
        let end = self.enqueue(handle, Vec::new(), |_| Ok(()))?;
        self.run_until(end)
    }
}
