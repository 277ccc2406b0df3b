//! libtorch computes on libgomp, whose default of 300,000 spins starves its own threads on a busy
//! machine.

#![expect(unsafe_code, reason = "libgomp takes its settings only from the environment")]

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

const VARIABLE: &str = "GOMP_SPINCOUNT";
static IS_OURS: AtomicBool = AtomicBool::new(false);

/// Does nothing if the user has said how threads wait.
///
/// # Safety
/// No other thread may exist, since it could be reading the environment.
pub unsafe fn lower() {
    if [VARIABLE, "OMP_WAIT_POLICY"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(VARIABLE, "10000") };
        IS_OURS.store(true, Ordering::Relaxed);
    }
}

/// Lets another program run as the user has set it up.
pub fn withhold_from(command: &mut Command) {
    if IS_OURS.load(Ordering::Relaxed) {
        command.env_remove(VARIABLE);
    }
}
