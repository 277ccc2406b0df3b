//! The team's claiming and waking under a model checker, which picks the order of every atomic
//! step and reports a deadlock. It is shuttle, since loom does not model `SeqCst`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use shuttle::scheduler::{DfsScheduler, PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};

use crate::signal::Signal;
use crate::{RegionFailure, Team, ThreadPool, barrier, fail_region, member_number, sync};

fn check(scenario: fn()) {
    Runner::new(RandomScheduler::new_from_seed(1, 5000), Config::new()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(1, 3, 5000), Config::new()).run(scenario);
}

#[test]
fn no_order_at_all_loses_a_wakeup() {
    Runner::new(DfsScheduler::new(None, false), Config::new()).run(|| {
        let shared = std::sync::Arc::new((Signal::default(), sync::AtomicBool::new(false)));
        let theirs = shared.clone();
        let waiter = sync::thread::spawn(move || theirs.0.wait_until(|| theirs.1.load(SeqCst)));
        shared.1.store(true, SeqCst);
        shared.0.notify();
        waiter.join().unwrap();
    });
}

#[test]
fn no_helper_is_in_a_job_that_has_returned() {
    check(|| {
        let (team, inside, over) = (Team::new(3), AtomicUsize::new(0), AtomicUsize::new(0));
        for round in 0..2 {
            team.run(&|| {
                inside.fetch_add(1, SeqCst);
                sync::thread::yield_now();
                assert_eq!(over.load(SeqCst), round);
                inside.fetch_sub(1, SeqCst);
            });
            assert_eq!(inside.load(SeqCst), 0);
            over.fetch_add(1, SeqCst);
        }
    });
}

#[test]
fn each_member_is_claimed_once_and_none_passes_a_barrier_early() {
    check(|| {
        let (team, [arrived, early]) = (Team::new(3), [0; 2].map(AtomicUsize::new));
        let member = || {
            for round in 1..=2 {
                arrived.fetch_add(1 << (4 * member_number()), SeqCst);
                barrier();
                early.fetch_add((arrived.load(SeqCst) != round * 0x111).into(), SeqCst);
                barrier();
            }
        };
        team.run_test_region(3, &member).unwrap();
        assert_eq!([arrived, early].map(AtomicUsize::into_inner), [0x222, 0]);
    });
}

#[test]
fn a_failure_wakes_those_at_a_barrier() {
    check(|| {
        let wrong = || RegionFailure::Failed("wrong".into());
        let member = || if member_number() == 1 { fail_region(wrong()) } else { barrier() };
        assert_eq!(Team::new(3).run_test_region(3, &member), Err(wrong()));
    });
}
