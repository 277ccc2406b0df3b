//! The one stream on which a model does all its work.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{CUstream, CUstream_flags};

use crate::capture::CAPTURING;
use crate::{Device, Driver, Error, is_capturing};

/// A queue of work on a device.
pub struct Stream {
    pub(crate) device: Arc<Device>,
    pub(crate) handle: CUstream,
    /// A failure where none could be returned, as in a destructor.
    deferred: Mutex<Option<Error>>,
    /// The calls that have pinned host memory.
    pub(crate) pinned_by: Mutex<BTreeSet<&'static str>>,
    /// Whether copies may launch a kernel of ours.
    pub(crate) uses_own_kernels: AtomicBool,
}

// SAFETY: the driver lets any thread use a stream, also at the same time.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

/// Keeps a context current on this thread. Afterwards, the one before is current again.
pub struct Current<'a>(&'a Stream, PhantomData<*const ()>);

impl Stream {
    pub(crate) fn create(device: Arc<Device>) -> Result<Self, Error> {
        let (mut handle, (deferred, pinned_by)) = (ptr::null_mut(), Default::default());
        let mut stream =
            Self { device, handle, deferred, pinned_by, uses_own_kernels: true.into() };
        let current = stream.enter()?;
        // Non-blocking, so that it never waits for another user of the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as _;
        // SAFETY: the context is current.
        unsafe { stream.driver().cuStreamCreate(&mut handle, flags) }?;
        drop(current);
        stream.handle = handle;
        Ok(stream)
    }

    /// The device that it is on.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The driver's calls.
    pub fn driver(&self) -> &'static Driver {
        self.device.driver
    }

    /// Where this thread is to queue the stream's work, which is elsewhere while it captures.
    pub fn handle(&self) -> CUstream {
        CAPTURING.get().unwrap_or(self.handle)
    }

    /// From now on, copies use only the driver's own calls.
    pub fn avoid_own_kernels(&self) {
        self.uses_own_kernels.store(false, Relaxed);
    }

    /// Makes the device's context current.
    pub fn enter(&self) -> Result<Current<'_>, Error> {
        // SAFETY: the device has retained the context.
        unsafe { self.driver().cuCtxPushCurrent_v2(self.device.context) }?;
        Ok(Current(self, PhantomData))
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _current = self.enter()?;
        // SAFETY: the stream is ours, and its context is current.
        unsafe { self.driver().cuStreamSynchronize(self.handle) }
    }

    /// Waits for all that is queued, and reports any failure that has not been reported yet.
    pub fn finish(&self) -> Result<(), Error> {
        if is_capturing() {
            return Ok(());
        }
        self.synchronize()?;
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    /// Waits for what anyone has queued on this device, on any stream.
    pub(crate) fn finish_all_streams(&self) -> Result<(), Error> {
        let (_current, _no_capture) = (self.enter()?, self.device.exclude_captures());
        // SAFETY: the context is current.
        unsafe { self.driver().cuCtxSynchronize() }
    }

    /// Gives something back once the stream has stopped using it. It goes on past any failure on
    /// the way, so that nothing leaks.
    pub fn release(&self, release: impl FnOnce(&Driver) -> Result<(), Error>) {
        let _current = self.enter().or_else(|error| {
            self.defer(Err(error));
            self.enter()
        });
        // SAFETY: the stream is ours.
        self.defer(unsafe { self.driver().cuStreamSynchronize(self.handle) });
        self.defer(release(self.driver()));
    }

    /// Keeps a failure for [`Stream::finish`].
    pub fn defer(&self, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            self.deferred.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }
    }

    /// The free and the total bytes of the device.
    pub(crate) fn memory(&self) -> Result<(usize, usize), Error> {
        let _current = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current.
        unsafe { self.driver().cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok((free, total))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and guards end in reverse order.
        self.0.defer(unsafe { self.0.driver().cuCtxPopCurrent_v2(&mut ptr::null_mut()) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the stream is ours, and all that used it held it.
            self.release(|driver| unsafe { driver.cuStreamDestroy_v2(self.handle) });
        }
    }
}
