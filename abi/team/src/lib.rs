//! The threads of one model, on which both our kernels and the artifact's run.
//!
//! The calling thread never waits for a helper that has not begun. libgomp waits for all of its
//! threads at each of the hundreds of regions in a token, which on a busy machine costs a time
//! slice each. This crate is internal to aotload and promises no stable interface.

#[cfg(all(test, feature = "model-check"))]
mod checked;
mod fork;
mod region;
mod signal;
mod sync;

use std::any::Any;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError};

pub use aotload_kernels::{Serial, ThreadPool};
pub use fork::{ForkDelay, fork_count, fork_unnoticed};
use region::Stacks;
pub use region::{
    RegionFailure, barrier, fail_region, is_in_region, member_count, member_number, single_start,
};
use signal::Signal;
use sync::{AtomicBool, AtomicPtr, AtomicUsize, Mutex, thread};

/// The bit of [`Shared::gate`] that lets helpers in. The others count those inside.
const OPEN: usize = 1 << 32;

type Job<'a> = &'a (dyn Fn() + Sync);

/// A thread pool that the calling thread is a part of.
pub struct Team {
    size: usize,
    /// They start with the first job, and again in a forked child. A job holds the lock.
    helpers: std::sync::Mutex<Option<Helpers>>,
    stacks: Stacks,
}

struct Helpers {
    shared: Arc<Shared>,
    threads: Vec<thread::JoinHandle<()>>,
    /// When they were started.
    fork_count: usize,
}

#[derive(Default)]
struct Shared {
    /// A `Job`, for those who have passed the gate.
    job: AtomicPtr<()>,
    gate: AtomicUsize,
    jobs_posted: AtomicUsize,
    is_dismissed: AtomicBool,
    posted: Signal,
    emptied: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Team {
    /// `size` counts the calling thread.
    pub fn new(size: usize) -> Self {
        Self { size, helpers: None.into(), stacks: Stacks::default() }
    }
}

impl Helpers {
    /// If the system refuses a thread, the others do its share.
    fn start(count: usize) -> Self {
        let shared = Arc::<Shared>::default();
        let start = |_| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name("aotload-helper".into()).spawn(move || shared.help()).ok()
        };
        Self { threads: (0..count).map_while(start).collect(), shared, fork_count: fork_count() }
    }
}

impl ThreadPool for Team {
    fn threads(&self) -> usize {
        self.size
    }

    fn run(&self, job: Job) {
        let Some(mut helpers) = self.helpers.try_lock().ok().filter(|_| self.size > 1) else {
            return job();
        };
        helpers.take_if(|it| it.fork_count != fork_count());
        let shared = &*helpers.get_or_insert_with(|| Helpers::start(self.size - 1)).shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.gate.store(OPEN, SeqCst);
        shared.jobs_posted.fetch_add(1, SeqCst);
        shared.posted.notify();
        let outcome = panic::catch_unwind(AssertUnwindSafe(job));
        shared.gate.fetch_and(!OPEN, SeqCst);
        shared.emptied.wait_until(|| shared.gate.load(SeqCst) == 0);
        let helpers_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(helpers);
        if let Some(payload) = outcome.err().or(helpers_panic) {
            panic::resume_unwind(payload);
        }
    }
}

impl Shared {
    fn help(&self) {
        let mut seen = 0;
        while !self.is_dismissed.load(SeqCst) {
            self.posted.wait_until(|| {
                self.jobs_posted.load(SeqCst) != seen || self.is_dismissed.load(SeqCst)
            });
            seen = self.jobs_posted.load(SeqCst);
            if self
                .gate
                .fetch_update(SeqCst, SeqCst, |it| (it & OPEN != 0).then_some(it + 1))
                .is_ok()
            {
                // SAFETY: `run` stores the job before it opens the gate, and keeps it until all
                // who have passed have left.
                let job = unsafe { *self.job.load(SeqCst).cast::<Job>() };
                if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(job)) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
                if self.gate.fetch_sub(1, SeqCst) == 1 {
                    self.emptied.notify();
                }
            }
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        let threads = mem::take(&mut self.threads);
        if self.fork_count != fork_count() {
            // They do not exist in this process, and may have held a lock.
            return mem::forget(threads);
        }
        self.shared.is_dismissed.store(true, SeqCst);
        self.shared.posted.notify();
        threads.into_iter().for_each(|helper| drop(helper.join()));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        aotload_kernels::release_scratch();
    }
}

#[cfg(all(test, not(feature = "model-check")))]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;

    #[test]
    fn helpers_join_a_job_even_after_they_have_slept() {
        let (team, all_three) = (Team::new(3), Barrier::new(3));
        for _ in 0..3 {
            let arrivals = AtomicUsize::new(0);
            team.run(&|| {
                if arrivals.fetch_add(1, SeqCst) < 3 {
                    all_three.wait();
                }
            });
            assert!(arrivals.into_inner() >= 3);
            thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_team_goes_on() {
        let (team, both, caller) = (Team::new(2), Barrier::new(2), thread::current().id());
        let arrivals = AtomicUsize::new(0);
        let job = || {
            if arrivals.fetch_add(1, SeqCst) < 2 {
                both.wait();
                assert_eq!(thread::current().id(), caller);
            }
        };
        assert!(panic::catch_unwind(AssertUnwindSafe(|| team.run(&job))).is_err());
        team.run(&job);
    }
}
