//! Sharing tasks among threads that belong to the caller.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Error;

/// Threads that kernels may borrow.
pub trait ThreadPool: Sync {
    /// How many threads [`ThreadPool::run`] uses at most.
    fn threads(&self) -> usize;

    /// Calls `worker` on this thread and on any others that are free, and returns when every call has.
    fn run(&self, worker: &(dyn Fn() + Sync));
}

/// The calling thread alone.
pub struct Serial;

impl ThreadPool for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, worker: &(dyn Fn() + Sync)) {
        worker();
    }
}

/// Below this many multiply-adds, waking other threads costs more than it saves.
const LEAST_SHARED_WORK: usize = 32 * 1024;

/// `pool`, or the calling thread if there is too little to share.
pub(crate) fn sized_for(pool: &dyn ThreadPool, multiply_adds: usize) -> &dyn ThreadPool {
    if multiply_adds < LEAST_SHARED_WORK { &Serial } else { pool }
}

/// The threads to use across tasks, and those to use within each. Whole tasks are the better
/// share, if there are enough to go round.
pub(crate) fn split(pool: &dyn ThreadPool, tasks: usize) -> (&dyn ThreadPool, &dyn ThreadPool) {
    if tasks >= 2 * pool.threads() { (pool, &Serial) } else { (&Serial, pool) }
}

/// Runs `work` on every task, giving each thread a state of its own.
///
/// Threads take the next task when they are free, so one that the system delays holds up little.
pub(crate) fn for_each<Task, State: Default>(
    pool: &dyn ThreadPool,
    tasks: impl Iterator<Item = Task> + Send,
    work: impl Fn(&mut State, Task) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let pool = if tasks.size_hint().1.is_some_and(|most| most < 2) { &Serial } else { pool };
    let tasks = Mutex::new(tasks);
    let outcome = Mutex::new(Ok(()));
    let next_task = || lock(&tasks).next();
    pool.run(&|| {
        let mut state = State::default();
        while let Some(task) = next_task() {
            if let Err(error) = work(&mut state, task) {
                *lock(&outcome) = Err(error);
                break;
            }
        }
    });
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
