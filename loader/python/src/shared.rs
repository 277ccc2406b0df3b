//! A model that Python's threads share. No thread waits for it while it holds the GIL.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{PoisonError, RwLock};
use std::{process, ptr};

use aotload::Model;
use pyo3::prelude::*;

use crate::errors::{Error, exception};

pub struct Shared {
    /// `None` once it has been closed.
    model: RwLock<Option<Model>>,
    /// The threads that hold that lock or wait for it, and the process that they are in.
    visitors: AtomicUsize,
    process: AtomicU32,
}

thread_local! {
    /// An operator that is written in Python can call a model in turn.
    static VISITED: RefCell<Vec<*const Shared>> = const { RefCell::new(Vec::new()) };
}

struct Visit<'a>(&'a Shared);

impl Shared {
    pub fn new(model: Model) -> Self {
        Self { model: Some(model).into(), visitors: 0.into(), process: process::id().into() }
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
        settle(py.detach(|| {
            self.model.write().unwrap_or_else(PoisonError::into_inner).as_mut().map(work)
        }))
    }

    pub fn close(&self, py: Python) -> PyResult<()> {
        if !self.was_in_use_at_a_fork() {
            let _visit = self.visit()?;
            py.detach(|| drop(self.model.write().unwrap_or_else(PoisonError::into_inner).take()));
        }
        Ok(())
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
        } else if VISITED.with_borrow(|all| all.contains(&ptr::from_ref(self))) {
            return Err(Error::new_err("the model cannot be used from within its own call"));
        }
        self.visitors.fetch_add(1, SeqCst);
        VISITED.with_borrow_mut(|all| all.push(self));
        Ok(Visit(self))
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        VISITED.with_borrow_mut(Vec::pop);
        self.0.visitors.fetch_sub(1, SeqCst);
    }
}

fn settle<T>(outcome: Option<Result<T, aotload::Error>>) -> PyResult<T> {
    outcome.ok_or_else(|| Error::new_err("the model has been closed"))?.map_err(exception)
}
