//! What one model holds on a GPU, apart from its weights.

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::thread;

use crate::cublas::{self, Cublas};
use crate::{
    Device, DeviceMemory, Error, Gemm, GpuFacts, Graph, MemoryPool, Modules, PinnedMemory, Place,
    Stream,
};

/// One model's stream, working memory, GPU code and cuBLAS handle.
pub struct Gpu {
    free_at_first: usize,
    cublas: Option<Cublas>,
    /// The stream on which work is captured.
    aside: OnceCell<Stream>,
    /// The artifact's GPU code.
    pub modules: Modules,
    /// The model's working memory.
    pub pool: Arc<MemoryPool>,
}

impl Gpu {
    /// Starts a stream on device `index`.
    pub fn open(index: usize) -> Result<Self, Error> {
        let stream = Arc::new(Stream::create(Device::get(index)?)?);
        Ok(Self {
            free_at_first: stream.memory()?.0,
            cublas: None,
            aside: OnceCell::new(),
            modules: Modules::new(Arc::clone(&stream)),
            pool: MemoryPool::new(stream),
        })
    }

    /// Which device this is.
    pub fn facts(&self) -> &GpuFacts {
        &self.stream().device.facts
    }

    /// With a handle of a cuBLAS that suits the driver and the device. The last places to look in
    /// are pip's `site_packages`.
    pub fn open_with_cublas(index: usize, site_packages: &[PathBuf]) -> Result<Self, Error> {
        let facts = GpuFacts::of(index)?;
        let find = || cublas::library(&facts, site_packages);
        // Its libraries are large, and opening them needs no context.
        let (gpu, api) = thread::scope(|scope| {
            let finder = thread::Builder::new().spawn_scoped(scope, find);
            let gpu = Self::open(index);
            (
                gpu,
                finder
                    .map_or_else(|_| find(), |it| it.join().unwrap_or_else(|it| resume_unwind(it))),
            )
        });
        let mut gpu = gpu?;
        gpu.cublas = Some(Cublas::start(Arc::clone(&gpu.pool.stream), api?)?);
        Ok(gpu)
    }

    /// Queues a matmul.
    ///
    /// # Safety
    /// The matrices must lie in the memory of the device, and the sum must overlap neither operand.
    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<(), Error> {
        let cublas = self.cublas.as_ref().ok_or(Error::Invalid("cuBLAS is not started"))?;
        let _current = self.stream().enter()?;
        // SAFETY: the caller's promise.
        unsafe { cublas.gemm(gemm) }
    }

    /// Makes a graph of what `work` queues, none of which is carried out. `work` gives the places
    /// of its results, which each launch then allocates. It may be called twice.
    pub fn capture<E: From<Error>>(
        &self,
        mut work: impl FnMut() -> Result<Vec<Place>, E>,
    ) -> Result<Graph, E> {
        let aside = match self.aside.get() {
            Some(stream) => stream,
            None => {
                let new = Stream::create(Arc::clone(self.stream().device()))?;
                self.aside.get_or_init(|| new)
            }
        };
        let (pool, cublas) = (&self.pool, self.cublas.as_ref());
        let mut attempt = || {
            pool.ran_short.store(false, Ordering::Relaxed);
            let workspace = cublas.map(|it| it.workspace_for_capture(pool)).transpose()?;
            Graph::capture(pool, aside, workspace.as_ref(), &mut work)
        };
        let outcome = attempt();
        // The workspace may have taken room that the work needs. A usual call has no workspace, so
        // it would never grow the pool to hold both.
        let ran_short = outcome.is_err() && pool.ran_short.load(Ordering::Relaxed);
        match cublas.map(Cublas::workspace_len) {
            Some(len) if ran_short && pool.grow(len, len).is_ok() => attempt(),
            _ => outcome,
        }
    }

    /// How many more bytes the model may allocate: those that are free, within its limit.
    pub fn room(&self) -> Result<usize, Error> {
        Ok(self.memory()?.0.min(self.pool.allowance()))
    }

    /// The version of cuBLAS, if it has been started.
    pub fn cublas_version(&self) -> Option<String> {
        self.cublas.as_ref().map(Cublas::version)
    }

    /// Has the driver load a kernel's code. One with a file name is kept for when the artifact
    /// asks for that file. One without is embedded in the artifact, and is only tried.
    ///
    /// # Safety
    /// `image` must be a whole cubin or fatbin: the driver is not told its length.
    pub unsafe fn load_cubin(&mut self, name: Option<&[u8]>, image: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.modules.preload(name, image) }
    }

    /// The free and the total bytes of the device.
    pub fn memory(&self) -> Result<(usize, usize), Error> {
        self.stream().memory()
    }

    /// How far the device's free memory has fallen since the context was ready.
    pub fn free_memory_change(&self) -> Result<usize, Error> {
        Ok(self.free_at_first.saturating_sub(self.memory()?.0))
    }

    /// Memory straight from the driver, aligned to [`DEVICE_ALIGNMENT`](crate::DEVICE_ALIGNMENT).
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory, Error> {
        DeviceMemory::allocate(&self.pool.stream, len)
    }

    /// Pinned host memory that kernels can use as they use the device's own.
    pub fn map_host_memory(&self, len: usize) -> Result<PinnedMemory, Error> {
        PinnedMemory::mapped(&self.pool.stream, len)
    }

    /// The driver's calls that have pinned the model's host memory so far.
    pub fn pinned_by(&self) -> Vec<&'static str> {
        let calls = self.stream().pinned_by.lock().unwrap_or_else(PoisonError::into_inner);
        calls.iter().copied().collect()
    }

    /// Gives idle working memory back to the driver.
    pub fn trim(&self) -> Result<(), Error> {
        let outcome = self.pool.reclaim();
        self.pool.trim();
        outcome.map(drop)
    }

    /// The most that the model's calls may take from the driver.
    pub fn limit_working_memory(&self, bytes: usize) {
        self.pool.limit.store(bytes, Ordering::Relaxed);
    }

    /// Waits for all that is queued, and reports any failure that has not been reported yet.
    pub fn finish(&self) -> Result<(), Error> {
        self.stream().finish()
    }

    /// Where the model does all its work.
    pub fn stream(&self) -> &Stream {
        &self.pool.stream
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Outputs that are still alive keep the pool, and must keep only their own segments.
        self.stream().defer(self.trim());
    }
}
