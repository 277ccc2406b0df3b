//! A model that the host program's threads share. Where they would wait for ever, they get an error.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::{iter, mem, process, ptr};

/// A model, or an engine, behind a lock.
pub struct Shared<Model> {
    /// `None` once it has been closed.
    model: RwLock<Option<Model>>,
    /// A writer waits in it, so one that writes in a loop cannot keep the others out.
    turnstile: Mutex<()>,
    /// The threads that hold those locks or wait for them, and the process that they are in.
    visitors: AtomicUsize,
    process: AtomicU32,
}

/// Why a model cannot be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant is")]
pub enum Unavailable {
    #[error("the model has been closed")]
    Closed,
    #[error("this process was forked while another thread was using the model; load it again here")]
    Forked,
    #[error("the model cannot be used from within its own call")]
    Reentered,
}

thread_local! {
    /// A callback can call a model in turn. This has no destructor, since a C++ program may free
    /// its models after those of the main thread have run.
    static INNERMOST: Cell<*const Visit<'static>> = const { Cell::new(ptr::null()) };
}

/// One call on this thread, which is counted among its model's visitors.
struct Visit<'a> {
    visitors: &'a AtomicUsize,
    outer: *const Visit<'static>,
}

impl<Model> Shared<Model> {
    /// One that nobody is using yet.
    pub fn new(model: Model) -> Self {
        Self {
            model: Some(model).into(),
            turnstile: ().into(),
            visitors: 0.into(),
            process: process::id().into(),
        }
    }

    /// Beside other readers.
    pub fn read<T>(&self, work: impl FnOnce(&Model) -> T) -> Result<T, Unavailable> {
        let read = || self.model.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work);
        self.visit(read)?.ok_or(Unavailable::Closed)
    }

    /// Once the calls that are under way have ended.
    pub fn write<T>(&self, work: impl FnOnce(&mut Model) -> T) -> Result<T, Unavailable> {
        self.visit(|| self.in_turn().as_mut().map(work))?.ok_or(Unavailable::Closed)
    }

    /// Drops the model, once the calls that are under way have ended.
    pub fn close(&self) -> Result<(), Unavailable> {
        match self.visit(|| drop(self.in_turn().take())) {
            Err(Unavailable::Forked) => Ok(()),
            outcome => outcome,
        }
    }

    fn in_turn(&self) -> RwLockWriteGuard<'_, Option<Model>> {
        let _turn = self.turnstile.lock();
        self.model.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The visitor then does not exist in this process, and never leaves.
    fn was_in_use_at_a_fork(&self) -> bool {
        let own = process::id();
        if self.visitors.load(SeqCst) == 0 {
            self.process.store(own, SeqCst);
        }
        self.process.load(SeqCst) != own
    }

    fn visit<T>(&self, work: impl FnOnce() -> T) -> Result<T, Unavailable> {
        // SAFETY: each visit in the list lies further up this thread's stack.
        let at = |visit: *const Visit<'static>| unsafe { visit.as_ref() };
        let mut visits = iter::successors(at(INNERMOST.get()), |visit| at(visit.outer));
        if self.was_in_use_at_a_fork() {
            return Err(Unavailable::Forked);
        } else if visits.any(|visit| ptr::eq(visit.visitors, &self.visitors)) {
            return Err(Unavailable::Reentered);
        }
        self.visitors.fetch_add(1, SeqCst);
        let visit = Visit { visitors: &self.visitors, outer: INNERMOST.get() };
        INNERMOST.set(ptr::from_ref(&visit).cast());
        Ok(work())
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        INNERMOST.set(self.outer);
        self.visitors.fetch_sub(1, SeqCst);
    }
}

impl<Model> Drop for Shared<Model> {
    fn drop(&mut self) {
        // Only a thread that a fork has left behind can still be visiting, in the middle of a call.
        if *self.visitors.get_mut() > 0 {
            mem::forget(self.model.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}
