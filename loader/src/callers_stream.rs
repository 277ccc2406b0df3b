//! Orders a model's work after what another library has queued on the GPU.

use std::ffi::c_void;

use crate::{Error, ErrorKind, Model};

impl Model {
    /// Waits for all that is queued on a stream of this model's GPU. Null is the default stream.
    ///
    /// # Safety
    /// `stream` must be null or a live `CUstream`.
    #[doc(hidden)]
    pub unsafe fn wait_for_stream(&self, stream: *mut c_void) -> Result<(), Error> {
        let Some(pool) = &self.instance.pool else {
            let problem = "runs on the CPU, and takes no stream";
            return self.with_path(Err(ErrorKind::InvalidInput(problem.into())));
        };
        let wait = || {
            let _current = pool.stream.enter()?;
            // SAFETY: the caller's promise, and the context is current.
            Ok(unsafe { pool.stream.driver().cuStreamSynchronize(stream.cast()) }?)
        };
        self.with_path(wait())
    }
}
