//! The count of the device memory that this process has allocated through aotload.
//!
//! Every load reads it, also in a forked child, so it has no lock that a fork could leave taken.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

static HELD: AtomicU64 = AtomicU64::new(0);
/// It only grows, and its entries are reused.
static PEAKS: boxcar::Vec<Peak> = boxcar::Vec::new();

#[derive(Debug)]
struct Peak {
    is_taken: AtomicBool,
    bytes: AtomicU64,
}

pub(crate) fn allocated(bytes: usize) {
    let held = HELD.fetch_add(bytes as u64, SeqCst) + bytes as u64;
    for (_, peak) in &PEAKS {
        peak.bytes.fetch_max(held, SeqCst);
    }
}

pub(crate) fn freed(bytes: usize) {
    HELD.fetch_sub(bytes as u64, SeqCst);
}

/// Follows the ledger's peak, over all devices, from when it is started.
#[derive(Debug)]
pub struct DeviceWatch(&'static Peak);

impl DeviceWatch {
    /// Starts from what is held now.
    pub fn start() -> Self {
        let unused = PEAKS.iter().map(|(_, it)| it).find(|it| !it.is_taken.swap(true, SeqCst));
        let new = || &PEAKS[PEAKS.push(Peak { is_taken: true.into(), bytes: 0.into() })];
        let peak = unused.unwrap_or_else(new);
        peak.bytes.store(0, SeqCst);
        peak.bytes.fetch_max(device_bytes(), SeqCst);
        Self(peak)
    }

    /// The most bytes that were held at once.
    pub fn peak(&self) -> u64 {
        self.0.bytes.load(SeqCst)
    }
}

impl Drop for DeviceWatch {
    fn drop(&mut self) {
        self.0.is_taken.store(false, SeqCst);
    }
}

/// What this process holds now, over all devices.
pub fn device_bytes() -> u64 {
    HELD.load(SeqCst)
}
