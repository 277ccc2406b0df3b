//! Memory and its peaks, as the kernel reports them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aotload_abi::{DeviceWatch, ProcessMemory, device_bytes, fork_count};

use crate::LoadOptions;
use crate::ring::Ring;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(5);

/// The most memory that the whole process has held. A figure that Linux does not give is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryPeaks {
    /// The kernel's `VmHWM`: the most that was ever resident, since the process began. It counts
    /// the pages of mapped weights that were read, which the kernel can share and reclaim.
    pub host_bytes: u64,
    /// The most of `RssAnon + RssShmem`, the memory that no file backs, since the monitor began.
    /// It is sampled every 5 ms, so a shorter spike can be missed.
    pub host_private_bytes: u64,
    /// The most that aotload had allocated on GPUs at once, since the monitor began: weights and
    /// working memory, by its own exact ledger. The driver's context and cuBLAS are not in it.
    pub device_bytes: u64,
}

/// The memory that a process holds at one moment. A figure that Linux does not give is 0.
///
/// ```
/// let now = aotload::MemoryUse::now();
/// assert!(now.host_private_bytes <= now.host_bytes && now.host_bytes > 0);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The kernel's `VmRSS`.
    pub host_bytes: u64,
    /// The kernel's `VmHWM`: the most that has ever been.
    pub peak_host_bytes: u64,
    /// `RssAnon + RssShmem`, the memory that no file backs.
    pub host_private_bytes: u64,
    /// What aotload has allocated on GPUs. It is 0 for another process.
    pub device_bytes: u64,
}

impl MemoryUse {
    /// Of this process.
    pub fn now() -> Self {
        Self { device_bytes: device_bytes(), ..Self::on_host(None) }
    }

    /// Of the process with this id.
    pub fn of_process(id: u32) -> Self {
        Self::on_host(Some(id))
    }

    fn on_host(process: Option<u32>) -> Self {
        let ProcessMemory { resident, resident_peak, private } = ProcessMemory::read(process);
        Self {
            host_bytes: resident,
            peak_host_bytes: resident_peak,
            host_private_bytes: private,
            device_bytes: 0,
        }
    }
}

impl LoadOptions {
    /// The most host memory that a load to a GPU pins while it streams the weights.
    #[doc(hidden)]
    pub fn ring_bytes(&self) -> u64 {
        Ring::of(self).map_or(0, |ring| ring.pinned_bytes())
    }
}

/// Watches the process's memory from a thread of its own, until it is dropped.
///
/// ```
/// let monitor = aotload::MemoryMonitor::start();
/// let held = std::hint::black_box(vec![1u8; 32 << 20]);
/// assert!(monitor.peaks().host_private_bytes >= held.len() as u64);
/// ```
#[derive(Debug)]
pub struct MemoryMonitor {
    private_peak: Arc<AtomicU64>,
    device: DeviceWatch,
    fork_count: usize,
    sampler: Option<(Sender<()>, JoinHandle<()>)>,
}

impl MemoryMonitor {
    /// Starts watching.
    pub fn start() -> Self {
        let private_peak = Arc::new(AtomicU64::new(0));
        let (stop, stopped) = mpsc::channel();
        let peak = Arc::clone(&private_peak);
        let sampler = thread::Builder::new().name("aotload-memory".into()).spawn(move || {
            sample(&peak);
            while stopped.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                sample(&peak);
            }
        });
        // Without a thread, the samples that `peaks` takes are still true.
        let sampler = sampler.ok().map(|sampler| (stop, sampler));
        Self { private_peak, device: DeviceWatch::start(), sampler, fork_count: fork_count() }
    }

    /// The peaks so far, this moment included.
    pub fn peaks(&self) -> MemoryPeaks {
        MemoryPeaks { device_bytes: self.device.peak(), ..sample(&self.private_peak) }
    }
}

impl Drop for MemoryMonitor {
    fn drop(&mut self) {
        if self.fork_count != fork_count() {
            // The thread does not exist in this process.
            std::mem::forget(self.sampler.take());
        } else if let Some((stop, sampler)) = self.sampler.take() {
            drop(stop);
            let _ = sampler.join();
        }
    }
}

fn sample(private_peak: &AtomicU64) -> MemoryPeaks {
    let ProcessMemory { resident_peak, private, .. } = ProcessMemory::read(None);
    let host_private_bytes = private_peak.fetch_max(private, Ordering::Relaxed).max(private);
    MemoryPeaks { host_bytes: resident_peak, host_private_bytes, device_bytes: 0 }
}
