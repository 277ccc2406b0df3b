//! The count of the device memory that this process has allocated through aotload.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

struct Ledger {
    held: u64,
    peaks: Vec<Weak<AtomicU64>>,
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { held: 0, peaks: Vec::new() });
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn allocated(bytes: usize) {
    let mut ledger = ledger();
    ledger.held += bytes as u64;
    for peak in ledger.peaks.iter().filter_map(Weak::upgrade) {
        peak.fetch_max(ledger.held, Ordering::Relaxed);
    }
}

pub(crate) fn freed(bytes: usize) {
    ledger().held -= bytes as u64;
}

/// Follows the ledger's peak, over all devices, from when it is started.
#[derive(Debug)]
pub struct DeviceWatch(Arc<AtomicU64>);

impl DeviceWatch {
    /// Starts from what is held now.
    pub fn start() -> Self {
        let mut ledger = ledger();
        let peak = Arc::new(AtomicU64::new(ledger.held));
        ledger.peaks.retain(|peak| peak.strong_count() > 0);
        ledger.peaks.push(Arc::downgrade(&peak));
        Self(peak)
    }

    /// The most bytes that were held at once.
    pub fn peak(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What this process holds now, over all devices.
pub fn device_bytes() -> u64 {
    ledger().held
}
