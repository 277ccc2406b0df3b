//! A device's primary context, and the one stream on which a model does all its work.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice, CUstream, CUstream_flags};

use super::Driver;
use crate::Error;

/// The primary context is the one that cuBLAS, and PyTorch in the same process, also use.
pub(crate) struct Context {
    pub driver: &'static Driver,
    pub stream: CUstream,
    /// Of the device, among those that this process sees.
    pub index: usize,
    device: CUdevice,
    handle: CUcontext,
    /// A failure where none could be returned, as in a destructor.
    deferred: Mutex<Option<Error>>,
    /// The calls that have pinned host memory.
    pub(super) pinned_by: Mutex<BTreeSet<&'static str>>,
}

// SAFETY: the driver lets any thread use a context and its streams, also at the same time.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread. Afterwards, the one before is current again.
pub(crate) struct Current<'a>(&'a Context, PhantomData<*const ()>);

impl Context {
    pub(super) fn retain(
        driver: &'static Driver,
        index: usize,
        device: CUdevice,
    ) -> Result<Self, Error> {
        let (mut handle, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the driver checks the device.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, device) }?;
        let (deferred, pinned_by) = Default::default();
        let mut context = Self { driver, stream, index, device, handle, deferred, pinned_by };
        let current = context.enter()?;
        // Non-blocking, so that it never waits for another user of the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as _;
        // SAFETY: the context is current.
        unsafe { driver.cuStreamCreate(&mut stream, flags) }?;
        drop(current);
        context.stream = stream;
        Ok(context)
    }

    pub(crate) fn enter(&self) -> Result<Current<'_>, Error> {
        // SAFETY: we have retained the context.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.handle) }?;
        Ok(Current(self, PhantomData))
    }

    /// Waits for all that is queued, and reports any failure that has not been reported yet.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        let current = self.enter()?;
        // SAFETY: the stream is ours, and its context is current.
        unsafe { self.driver.cuStreamSynchronize(self.stream) }?;
        drop(current);
        self.deferred.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    /// Waits for what anyone has queued on this device, on any stream.
    pub(super) fn finish_all_streams(&self) -> Result<(), Error> {
        let _current = self.enter()?;
        // SAFETY: the context is current.
        unsafe { self.driver.cuCtxSynchronize() }
    }

    /// Gives something back once the stream has stopped using it. It goes on past any failure on
    /// the way, so that nothing leaks.
    pub(crate) fn release(&self, release: impl FnOnce(&Driver) -> Result<(), Error>) {
        let _current = self.enter().or_else(|error| {
            self.defer(Err(error));
            self.enter()
        });
        // SAFETY: the stream is ours.
        self.defer(unsafe { self.driver.cuStreamSynchronize(self.stream) });
        self.defer(release(self.driver));
    }

    /// Keeps a failure for [`Context::finish`].
    pub(crate) fn defer(&self, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            self.deferred.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }
    }

    /// The free and the total bytes of the device.
    pub(super) fn memory(&self) -> Result<(usize, usize), Error> {
        let _current = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok((free, total))
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and guards end in reverse order.
        self.0.defer(unsafe { self.0.driver.cuCtxPopCurrent_v2(&mut ptr::null_mut()) });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.stream.is_null() {
            // SAFETY: the stream is ours, and all that used it held this context.
            self.release(|driver| unsafe { driver.cuStreamDestroy_v2(self.stream) });
        }
        // SAFETY: it pairs with the call in `retain`.
        let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
