//! Takes away the pages of weights that are not to be resident, once a call has brought them in.
//!
//! Nothing tells us when the artifact's own kernels or libtorch read a weight. So a thread watches
//! the kernel's count of mapped pages while they run.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::Meter;
use super::catalog::Weight;
use crate::open::PAGE;

const INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Sweeper {
    weights: Vec<Weight>,
    /// The rest of the slack is for what comes in while the thread sleeps.
    most_growth: u64,
    /// The process's mapped bytes after the last sweep, or since then if they were fewer.
    lowest: AtomicU64,
}

impl Sweeper {
    pub fn new(mut weights: Vec<Weight>, slack_bytes: u64) -> Self {
        weights.sort_by_key(|it| it.part.addresses().start);
        weights.dedup_by(|next, run| {
            let follows = Arc::ptr_eq(&next.part.file, &run.part.file)
                && next.part.range.start == run.part.range.end
                && next.may_differ == run.may_differ;
            if follows {
                run.part.range.end = next.part.range.end;
            }
            follows
        });
        let sweeper = Self { weights, most_growth: slack_bytes / 4, lowest: u64::MAX.into() };
        sweeper.sweep();
        sweeper
    }

    pub fn during<T>(&self, meter: &Meter, work: impl FnOnce() -> T) -> T {
        let counts = (!self.weights.is_empty()).then(|| File::open("/proc/self/statm").ok());
        let Some(counts) = counts.flatten() else { return work() };
        let look = || {
            let before = mapped_bytes(&counts);
            if before.saturating_sub(self.lowest.fetch_min(before, Relaxed)) > self.most_growth {
                self.sweep();
                let after = mapped_bytes(&counts);
                self.lowest.store(after, Relaxed);
                meter.bytes.fetch_add(before.saturating_sub(after), Relaxed);
            }
        };
        look();
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let watch = move || {
                while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    look();
                }
            };
            let _ =
                thread::Builder::new().name("aotload-sweeper".into()).spawn_scoped(scope, watch);
            work()
        })
    }

    fn sweep(&self) {
        for Weight { part, may_differ } in &self.weights {
            match may_differ {
                true => part.file.page_out(part.range.clone()),
                false => part.file.release(part.range.clone()),
            }
            part.file.uncache(part.range.clone());
        }
    }
}

/// It allocates nothing, since the calling thread may fork meanwhile.
fn mapped_bytes(counts: &File) -> u64 {
    let mut text = [0; 128];
    let len = counts.read_at(&mut text, 0).unwrap_or(0);
    let pages = str::from_utf8(&text[..len]).ok().and_then(|it| it.split(' ').nth(2)?.parse().ok());
    pages.unwrap_or(0u64) * PAGE as u64
}
