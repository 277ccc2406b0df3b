//! Waiting for another thread: by spinning at first, and then asleep.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::sync::{AtomicUsize, Condvar, Mutex};

/// Longer than most gaps between a model's operators. Waking a thread takes tens of microseconds.
const SPIN: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// `holds` must read, and whoever makes it true must write, with `SeqCst`.
    pub fn wait_until(&self, holds: impl Fn() -> bool) {
        let mut started = None;
        // A model checker would have to try every length of the spinning.
        while !cfg!(all(test, feature = "model-check")) {
            for _ in 0..32 {
                if holds() {
                    return;
                }
                std::hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
                break;
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.changed.wait_while(guard, |()| !holds()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
