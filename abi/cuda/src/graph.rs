//! CUDA graphs: work that is captured once, and then queued again by one call.
//!
//! A graph holds no memory between its launches. It remembers which parts of the pool its work
//! used, and can be launched whenever those are free.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUstreamCaptureMode};

use crate::capture::{CAPTURING, is_capturing};
use crate::pool::Place;
use crate::{Block, Error, MemoryPool, Stream};

/// Work that is ready to be launched on the stream of its pool.
pub struct Graph {
    pool: Arc<MemoryPool>,
    handle: CUgraphExec,
    /// First those of the results, and then those that the work only uses on the way.
    places: Vec<Place>,
    result_count: usize,
}

/// A capture that is under way. It ends when this is dropped, also in a panic.
struct Capture<'a>(&'a Stream);

impl<'a> Capture<'a> {
    /// The context must be current.
    fn begin(stream: &'a Stream) -> Result<Self, Error> {
        // Other threads, and the libraries on them, may go on allocating.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as _;
        // SAFETY: the stream is ours.
        unsafe { stream.driver().cuStreamBeginCapture_v2(stream.handle, mode) }?;
        CAPTURING.set(Some(stream.handle));
        Ok(Self(stream))
    }

    /// Gives what has been captured to `use_graph`, and then destroys it.
    fn end<T>(&self, use_graph: impl FnOnce(CUgraph) -> Result<T, Error>) -> Result<T, Error> {
        let (driver, mut graph) = (self.0.driver(), ptr::null_mut());
        CAPTURING.set(None);
        // SAFETY: this thread began the capture.
        unsafe { driver.cuStreamEndCapture(self.0.handle, &mut graph) }?;
        let outcome = use_graph(graph);
        // SAFETY: it is ours, and what has been made of it does not need it.
        unsafe { driver.cuGraphDestroy(graph) }.and(outcome)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if is_capturing() {
            let _ = self.end(|_| Ok(()));
        }
    }
}

impl Graph {
    /// Captures `work` on the stream `aside`. It gives the places of its results, whose blocks it
    /// has dropped. `workspace` is a block that it uses without allocating it.
    pub(crate) fn capture<E: From<Error>>(
        pool: &Arc<MemoryPool>,
        aside: &Stream,
        workspace: Option<&Block>,
        work: impl FnOnce() -> Result<Vec<Place>, E>,
    ) -> Result<Self, E> {
        let _current = aside.enter()?;
        let _alone = aside.device.exclude_captures();
        let capture = Capture::begin(aside)?;
        let (results, mut used) = pool.recording(work);
        let mut places = results?;
        for Place { addresses, .. } in &places {
            if used.gaps(addresses).next().is_some() {
                return Err(Error::Invalid("an output is a view of an input").into());
            }
            used.remove(addresses.clone());
        }
        let result_count = places.len();
        places.extend(used.into_iter().map(|(addresses, segment)| Place { segment, addresses }));
        places.extend(workspace.map(Block::place));
        let instantiate = |graph| {
            let mut handle = ptr::null_mut();
            // SAFETY: the graph is live.
            unsafe { aside.driver().cuGraphInstantiateWithFlags(&mut handle, graph, 0) }?;
            Ok(Self { pool: Arc::clone(pool), handle, places, result_count })
        };
        Ok(capture.end(instantiate)?)
    }

    /// Whether some of its memory has gone back to the driver, so that it can never run again.
    pub fn is_stale(&self) -> bool {
        !self.places.iter().all(|place| self.pool.has(place))
    }

    /// Queues the work, and gives the blocks of its results. `None` if some of its memory is in use.
    ///
    /// # Safety
    /// All that it uses beyond the pool's free blocks must be where it was during the capture.
    pub unsafe fn launch(&self) -> Result<Option<Vec<Block>>, Error> {
        let claimed = self.places.iter().map(|place| self.pool.claim(place));
        let Some(mut blocks) = claimed.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let stream = &self.pool.stream;
        let _current = stream.enter()?;
        // SAFETY: its blocks are ours until it is queued, and the caller vouches for the rest.
        unsafe { stream.driver().cuGraphLaunch(self.handle, stream.handle) }?;
        blocks.truncate(self.result_count);
        Ok(Some(blocks))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not used again.
        self.pool.stream.release(|driver| unsafe { driver.cuGraphExecDestroy(self.handle) });
    }
}
