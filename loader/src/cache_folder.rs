//! Where aotload keeps what it can make again.

use std::env;
use std::path::PathBuf;

/// aotload's own, unless there is no home folder.
pub fn cache_folder() -> Option<PathBuf> {
    variable("AOTLOAD_CACHE").or_else(|| Some(cache_of_all_programs()?.join("aotload")))
}

/// `~/.cache`, unless the user has moved it.
pub fn cache_of_all_programs() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from)
}
