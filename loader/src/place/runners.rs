//! The containers of one model, each of which runs one call at a time.

use std::sync::{Condvar, Mutex, PoisonError};

use aotload_abi::Container;

/// There is at least one.
pub(crate) struct Runners {
    idle: Mutex<Vec<Container>>,
    returned: Condvar,
}

/// Puts a container back, also in a panic.
struct Turn<'a>(&'a Runners, Option<Container>);

impl Runners {
    pub fn new(containers: Vec<Container>) -> Self {
        Self { idle: containers.into(), returned: Condvar::new() }
    }

    pub fn all(&mut self) -> &mut [Container] {
        self.idle.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn first(&mut self) -> &mut Container {
        &mut self.all()[0]
    }

    /// Waits until one is idle.
    pub fn with_one<T>(&self, work: impl FnOnce(&mut Container) -> T) -> T {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let container = loop {
            match idle.pop() {
                Some(container) => break container,
                None => idle = self.returned.wait(idle).unwrap_or_else(PoisonError::into_inner),
            }
        };
        drop(idle);
        work(Turn(self, None).1.insert(container))
    }

    /// Of those that are not running a call.
    pub fn map_idle<T>(&self, read: impl Fn(&Container) -> T) -> Vec<T> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).iter().map(read).collect()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.idle.lock().unwrap_or_else(PoisonError::into_inner).extend(self.1.take());
        self.0.returned.notify_one();
    }
}
