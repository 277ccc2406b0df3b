//! Where aotload keeps what it can make again: exported models, and the Python that exports them.

use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::terminal::logging::log;

pub fn path() -> Result<PathBuf> {
    let cache = aotload::cache_folder();
    Ok(std::path::absolute(cache.context("there is no home folder; set AOTLOAD_CACHE")?)?)
}

/// Until the file is closed, or the process ends. `reason` is shown if there is a wait.
pub fn lock(file: &File, reason: &str) -> io::Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            log(format_args!("note: {reason}, so this one waits"));
            file.lock()
        }
        outcome => Ok(outcome?),
    }
}
