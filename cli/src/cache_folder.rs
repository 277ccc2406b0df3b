//! Where aotload keeps what it can make again: exported models, and the Python that exports them.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::{env, io};

use anyhow::{Context, Result};

use crate::logging::log;

pub fn path() -> Result<PathBuf> {
    let cache = variable("AOTLOAD_CACHE").or(of_all_programs().map(|it| it.join("aotload")));
    Ok(std::path::absolute(cache.context("there is no home folder; set AOTLOAD_CACHE")?)?)
}

/// `~/.cache`, unless the user has moved it.
pub fn of_all_programs() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from)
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
