//! What the team's threads meet through. The model checker brings its own.

#[cfg(not(all(test, feature = "model-check")))]
use std as provider;

pub(crate) use provider::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub(crate) use provider::sync::{Condvar, Mutex};
pub(crate) use provider::thread;
#[cfg(all(test, feature = "model-check"))]
use shuttle as provider;
