//! OpenMP's parallel regions, on a [`Team`](super::Team).
//!
//! Each member of a region is a coroutine, which any thread may claim. One that reaches a barrier
//! lets its thread claim another. So a region has as many members as it asks for, and the same
//! results, however many threads come to help.
//!
//! No exception can leave a region. A member that fails is instead never resumed, and neither are
//! the others once they stop.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock, PoisonError};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use smallvec::SmallVec;

use crate::signal::Signal;
use crate::sync::{AtomicBool, AtomicUsize};
use crate::{Team, ThreadPool};

/// As large as a thread's. Only what is used takes memory.
const STACK_BYTES: usize = 8 << 20;

/// Those that no member is using. They are the team's, since any thread may claim all the members.
#[derive(Default)]
pub(crate) struct Stacks(Mutex<Vec<DefaultStack>>);

// SAFETY: a stack that is not in use is plain memory.
unsafe impl Send for Stacks {}
// SAFETY: as above, and it is behind a lock.
unsafe impl Sync for Stacks {}

impl Stacks {
    fn spare(&self) -> std::sync::MutexGuard<'_, Vec<DefaultStack>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Why a region has ended early.
#[derive(Debug, PartialEq)]
pub enum RegionFailure {
    /// With a member's reason.
    Failed(String),
    /// There was no memory for a member's stack of so many bytes.
    NoStack(usize),
}

#[derive(Default)]
struct Region {
    size: usize,
    claimed: AtomicUsize,
    /// Over all of its barriers.
    arrivals: AtomicUsize,
    singles_taken: AtomicUsize,
    has_failed: AtomicBool,
    first_failure: OnceLock<RegionFailure>,
    /// Notified when a barrier is passed, or a member fails.
    passed: Signal,
}

struct Member<'a> {
    region: &'a Region,
    number: usize,
    singles_seen: Cell<usize>,
    yielder: &'a Yielder<(), ()>,
}

type Suspended = Coroutine<(), (), ()>;

thread_local! {
    static MEMBER: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

fn with_member<T>(use_member: impl FnOnce(&Member) -> T) -> Option<T> {
    // SAFETY: the pointer is only set while that member runs on this thread.
    unsafe { MEMBER.get().cast::<Member>().as_ref() }.map(use_member)
}

impl Team {
    /// Calls `body` once for each of `size` members, unless one of them [fails](fail_region).
    ///
    /// # Safety
    /// A member's frames may be given up without unwinding, where it fails or waits at a barrier.
    /// They must hold nothing that relies on its destructor, such as a scope of threads or a pin.
    pub unsafe fn run_region(
        &self,
        size: usize,
        body: &(dyn Fn() + Sync),
    ) -> Result<(), RegionFailure> {
        // SAFETY: the caller's promise.
        unsafe { self.run_region_on(self, size, body) }
    }

    /// The same on other threads than the team's own.
    ///
    /// # Safety
    /// As for [`Team::run_region`].
    pub unsafe fn run_region_on(
        &self,
        threads: &dyn ThreadPool,
        size: usize,
        body: &(dyn Fn() + Sync),
    ) -> Result<(), RegionFailure> {
        // Like libgomp, we give a nested region one member.
        let region = Region { size: if is_in_region() { 1 } else { size }, ..Region::default() };
        let take_part = || region.take_part(&self.stacks, body);
        if region.size == 1 {
            take_part()
        } else {
            threads.run(&take_part)
        }
        region.first_failure.into_inner().map_or(Ok(()), Err)
    }
}

/// Ends the region that this thread is in. It returns only if there is none.
///
/// The frames of its members are given up without unwinding, so whatever they own leaks. They are
/// a kernel's loops, which own little or nothing.
pub fn fail_region(reason: RegionFailure) {
    with_member(|member| {
        let _ = member.region.first_failure.set(reason);
        loop {
            member.yielder.suspend(());
        }
    });
}

impl Region {
    fn take_part(&self, stacks: &Stacks, body: &(dyn Fn() + Sync)) {
        let mut waiting = SmallVec::<[_; 2]>::new();
        while let number = self.claimed.fetch_add(1, SeqCst)
            && number < self.size
        {
            waiting.extend(
                self.start(stacks, number, body).and_then(|member| self.resume(stacks, member)),
            );
        }
        let mut barriers = 0;
        while !waiting.is_empty() {
            barriers += 1;
            self.passed.wait_until(|| {
                self.arrivals.load(SeqCst) >= barriers * self.size || self.has_failed.load(SeqCst)
            });
            waiting =
                waiting.into_iter().filter_map(|member| self.resume(stacks, member)).collect();
        }
    }

    fn start(&self, stacks: &Stacks, number: usize, body: &(dyn Fn() + Sync)) -> Option<Suspended> {
        let spare = stacks.spare().pop();
        let stack = spare.map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
        let stack = stack.map_err(|_| self.fail(RegionFailure::NoStack(STACK_BYTES))).ok()?;
        let act = move |yielder: &Yielder<(), ()>, ()| {
            let member = Member { region: self, number, singles_seen: Cell::new(0), yielder };
            MEMBER.set((&raw const member).cast());
            body();
        };
        // SAFETY: `take_part` resumes it until it has ended or is given up, before what it borrows
        // can go.
        Some(unsafe { Coroutine::with_stack_unchecked(stack, act) })
    }

    /// Gives the member back if it has stopped at a barrier.
    fn resume(&self, stacks: &Stacks, mut member: Suspended) -> Option<Suspended> {
        if !self.has_failed.load(SeqCst) {
            let outer = MEMBER.get();
            member.resume(());
            MEMBER.set(outer);
        }
        if self.first_failure.get().is_some() {
            self.wake_to_fail();
            // SAFETY: its frames hold only a kernel's private variables, and references of ours.
            unsafe { member.force_reset() };
        }
        if member.done() {
            stacks.spare().push(member.into_stack());
            return None;
        }
        if (self.arrivals.fetch_add(1, SeqCst) + 1).is_multiple_of(self.size) {
            self.passed.notify();
        }
        Some(member)
    }

    fn fail(&self, reason: RegionFailure) {
        let _ = self.first_failure.set(reason);
        self.wake_to_fail();
    }

    fn wake_to_fail(&self) {
        self.has_failed.store(true, SeqCst);
        self.passed.notify();
    }
}

/// Whether this thread is running a member of a region.
pub fn is_in_region() -> bool {
    !MEMBER.get().is_null()
}

/// `GOMP_barrier`
pub extern "C" fn barrier() {
    with_member(|member| {
        member.yielder.suspend(());
        MEMBER.set(ptr::from_ref(member).cast());
    });
}

/// `GOMP_single_start`: whether this member is the first to get here.
pub extern "C" fn single_start() -> bool {
    let is_first = |member: &Member| {
        let seen = member.singles_seen.replace(member.singles_seen.get() + 1);
        member.region.singles_taken.compare_exchange(seen, seen + 1, SeqCst, SeqCst).is_ok()
    };
    with_member(is_first).unwrap_or(true)
}

/// `omp_get_thread_num`
pub extern "C" fn member_number() -> i32 {
    with_member(|member| member.number as i32).unwrap_or(0)
}

/// `omp_get_num_threads`
pub extern "C" fn member_count() -> i32 {
    with_member(|member| member.region.size as i32).unwrap_or(1)
}

#[cfg(test)]
impl Team {
    pub(crate) fn run_test_region(
        &self,
        size: usize,
        body: &(dyn Fn() + Sync),
    ) -> Result<(), RegionFailure> {
        // SAFETY: the tests' members only count.
        unsafe { self.run_region(size, body) }
    }
}

#[cfg(all(test, not(feature = "model-check")))]
mod tests {
    use super::*;

    #[test]
    fn barriers_and_singles_hold_for_any_number_of_members_and_threads() {
        for (threads, size) in [(1, 1), (1, 5), (2, 2), (3, 7), (6, 2)] {
            let team = Team::new(threads);
            for _ in 0..200 {
                let [sum, singles, faults] = [0; 3].map(AtomicUsize::new);
                team.run_test_region(size, &|| {
                    for round in 1..4 {
                        sum.fetch_add(1 << (4 * member_number()), SeqCst);
                        singles.fetch_add(single_start().into(), SeqCst);
                        barrier();
                        let expected: usize = (0..member_count()).map(|at| round << (4 * at)).sum();
                        faults.fetch_add((sum.load(SeqCst) != expected).into(), SeqCst);
                        barrier();
                    }
                })
                .unwrap();
                assert_eq!([singles, faults].map(AtomicUsize::into_inner), [3, 0]);
                assert_eq!(sum.into_inner().count_ones() as usize, 2 * size);
            }
        }
    }

    #[test]
    fn a_team_keeps_one_stack_for_each_member() {
        let team = Team::new(6);
        (0..300).for_each(|_| team.run_test_region(6, &|| barrier()).unwrap());
        assert_eq!(team.stacks.spare().len(), 6);
    }

    #[test]
    fn a_failure_ends_the_region_at_the_next_barrier_and_the_team_goes_on() {
        for (threads, size) in [(1, 1), (1, 5), (2, 2), (3, 7)] {
            let team = Team::new(threads);
            for culprit in (0..size as i32).cycle().take(100) {
                let beyond = AtomicUsize::new(0);
                let outcome = team.run_test_region(size, &|| {
                    barrier();
                    if member_number() == culprit {
                        fail_region(RegionFailure::Failed("wrong".into()));
                    }
                    barrier();
                    beyond.fetch_add(1, SeqCst);
                });
                assert_eq!(
                    (outcome, beyond.load(SeqCst)),
                    (Err(RegionFailure::Failed("wrong".into())), 0)
                );
                assert!(!is_in_region());
                team.run_test_region(size, &|| _ = beyond.fetch_add(1, SeqCst)).unwrap();
                assert_eq!(beyond.into_inner(), size);
            }
        }
    }
}
