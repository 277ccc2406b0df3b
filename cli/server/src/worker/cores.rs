//! Lets models take turns on the CPU. Each has a thread for every core, so two at once would only
//! evict each other's weights from the caches, and spin for each other's threads.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::lock;

/// A model with short steps keeps the cores for so long, or one with long calls would get them
/// nearly all of the time.
const SLICE: Duration = Duration::from_millis(25);

pub struct Cores {
    count: u64,
    counts: Mutex<Counts>,
    changed: Condvar,
}

/// In threads.
#[derive(Default)]
struct Counts {
    asked: u64,
    ended: u64,
}

pub struct Turn<'a> {
    cores: &'a Cores,
    threads: u64,
    began: Instant,
}

impl Cores {
    pub fn new(count: usize) -> Self {
        Self { count: count as u64, counts: Mutex::default(), changed: Condvar::new() }
    }

    /// Goes on with `turn` if it has time left, and otherwise waits behind those who wait already.
    pub fn turn<'a>(&'a self, turn: Option<Turn<'a>>, threads: usize) -> Turn<'a> {
        let threads = self.count.min(threads as u64);
        turn.filter(|it| it.began.elapsed() < SLICE).unwrap_or_else(|| {
            let mut counts = lock(&self.counts);
            counts.asked += threads;
            let number = counts.asked;
            let waited = self.changed.wait_while(counts, |it| number > it.ended + self.count);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
            Turn { cores: self, threads, began: Instant::now() }
        })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.cores.counts).ended += self.threads;
        self.cores.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use std::thread;

    use super::*;

    #[test]
    fn no_more_compute_at_once_than_the_cores_have_room_for() {
        let (cores, computing) = (Cores::new(5), AtomicU64::new(0));
        let compute = || {
            for _ in 0..200 {
                let _turn = cores.turn(None, 2);
                assert!(computing.fetch_add(1, SeqCst) < 2);
                thread::yield_now();
                computing.fetch_sub(1, SeqCst);
            }
        };
        thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(compute))));
    }
}
