//! The threads of one model, on which both our kernels and the artifact's run.
//!
//! The calling thread never waits for a helper that has not begun. libgomp waits for all of its
//! threads at each of the hundreds of regions in a token, which on a busy machine costs a time
//! slice each. This crate is internal to aotload and promises no stable interface.

mod region;
mod signal;

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::{mem, process};

pub use aotload_kernels::{Serial, ThreadPool};
pub use region::{
    barrier, fail_region, is_in_region, member_count, member_number, run_region, single_start,
};
use signal::Signal;

/// The bit of [`Shared::gate`] that lets helpers in. The others count those inside.
const OPEN: usize = 1 << 32;

type Job<'a> = &'a (dyn Fn() + Sync);

/// A thread pool that the calling thread is a part of.
pub struct Team {
    size: usize,
    shared: Arc<Shared>,
    /// They start with the first job, in the process with this id.
    helpers: OnceLock<(u32, Vec<JoinHandle<()>>)>,
    is_busy: AtomicBool,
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
        Self { size, shared: Arc::default(), helpers: OnceLock::new(), is_busy: false.into() }
    }

    /// If the system refuses a thread, the others do its share.
    fn start_helpers(&self) -> (u32, Vec<JoinHandle<()>>) {
        let start = |_| {
            let shared = Arc::clone(&self.shared);
            thread::Builder::new().name("aotload-helper".into()).spawn(move || shared.help()).ok()
        };
        (process::id(), (1..self.size).map_while(start).collect())
    }
}

impl ThreadPool for Team {
    fn threads(&self) -> usize {
        self.size
    }

    fn run(&self, job: Job) {
        if self.size == 1 || self.is_busy.swap(true, SeqCst) {
            return job();
        }
        self.helpers.get_or_init(|| self.start_helpers());
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.gate.store(OPEN, SeqCst);
        shared.jobs_posted.fetch_add(1, SeqCst);
        shared.posted.notify();
        let outcome = panic::catch_unwind(AssertUnwindSafe(job));
        shared.gate.fetch_and(!OPEN, SeqCst);
        shared.emptied.wait_until(|| shared.gate.load(SeqCst) == 0);
        let helpers_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.is_busy.store(false, SeqCst);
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

impl Drop for Team {
    fn drop(&mut self) {
        match self.helpers.take() {
            Some((process, helpers)) if process == process::id() => {
                self.shared.is_dismissed.store(true, SeqCst);
                self.shared.posted.notify();
                helpers.into_iter().for_each(|helper| drop(helper.join()));
            }
            // After a fork, they do not exist.
            inherited => mem::forget(inherited),
        }
        region::release_stacks();
        aotload_kernels::release_scratch();
    }
}

#[cfg(test)]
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
