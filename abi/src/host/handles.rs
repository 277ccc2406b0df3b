//! The tensor handles that an artifact holds. Those that it leaks are freed with the host.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::Tensor;

#[derive(Default)]
pub(crate) struct Handles(RefCell<HashSet<*mut Tensor>>);

impl Handles {
    /// A handle for the artifact to own.
    pub(crate) fn give(&self, tensor: Tensor) -> *mut Tensor {
        let handle = Box::into_raw(Box::new(tensor));
        self.0.borrow_mut().insert(handle);
        handle
    }

    /// The tensor behind a handle that the artifact gives up, unless that is null.
    pub(crate) fn take(&self, handle: *mut Tensor) -> Option<Tensor> {
        let was_given = self.0.borrow_mut().remove(&handle);
        // SAFETY: `give` made it from a box, and it has just left the set for good.
        was_given.then(|| *unsafe { Box::from_raw(handle) })
    }

    pub(crate) fn count(&self) -> usize {
        self.0.borrow().len()
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        let leaked = Vec::from_iter(self.0.get_mut().iter().copied());
        leaked.into_iter().for_each(|handle| drop(self.take(handle)));
    }
}
