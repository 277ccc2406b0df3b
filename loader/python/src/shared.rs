//! A model that Python's threads share. No thread waits for it while it holds the GIL.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::{process, ptr};

use pyo3::prelude::*;

use crate::errors::{Error, exception};

pub struct Shared<Model> {
    /// `None` once it has been closed.
    model: RwLock<Option<Model>>,
    /// A writer waits in it, so one that writes in a loop cannot keep the others out.
    turnstile: Mutex<()>,
    /// The threads that hold those locks or wait for them, and the process that they are in.
    visitors: AtomicUsize,
    process: AtomicU32,
}

thread_local! {
    /// An operator that is written in Python can call a model in turn.
    static VISITED: RefCell<Vec<*const AtomicUsize>> = const { RefCell::new(Vec::new()) };
}

/// Holds the count of a model's visitors.
struct Visit<'a>(&'a AtomicUsize);

impl<Model: Send + Sync> Shared<Model> {
    pub fn new(model: Model) -> Self {
        Self {
            model: Some(model).into(),
            turnstile: ().into(),
            visitors: 0.into(),
            process: process::id().into(),
        }
    }

    /// Beside other readers.
    pub fn read<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Model) -> Result<T, aotload::Error> + Send,
    ) -> PyResult<T> {
        let _visit = self.visit()?;
        settle(py.detach(|| {
            self.model.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work)
        }))
    }

    /// Once the calls that are under way have ended.
    pub fn write<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Model) -> Result<T, aotload::Error> + Send,
    ) -> PyResult<T> {
        let _visit = self.visit()?;
        settle(py.detach(|| self.in_turn().as_mut().map(work)))
    }

    pub fn close(&self, py: Python) -> PyResult<()> {
        if !self.was_in_use_at_a_fork() {
            let _visit = self.visit()?;
            py.detach(|| drop(self.in_turn().take()));
        }
        Ok(())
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

    fn visit(&self) -> PyResult<Visit<'_>> {
        if self.was_in_use_at_a_fork() {
            return Err(Error::new_err(
                "this process was forked while another thread was using the model; load it again here",
            ));
        } else if VISITED.with_borrow(|all| all.contains(&ptr::from_ref(&self.visitors))) {
            return Err(Error::new_err("the model cannot be used from within its own call"));
        }
        self.visitors.fetch_add(1, SeqCst);
        VISITED.with_borrow_mut(|all| all.push(&self.visitors));
        Ok(Visit(&self.visitors))
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        VISITED.with_borrow_mut(Vec::pop);
        self.0.fetch_sub(1, SeqCst);
    }
}

fn settle<T>(outcome: Option<Result<T, aotload::Error>>) -> PyResult<T> {
    outcome.ok_or_else(|| Error::new_err("the model has been closed"))?.map_err(exception)
}
