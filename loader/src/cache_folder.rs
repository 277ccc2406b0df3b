//! Where aotload keeps what it can make again.

use std::path::PathBuf;
use std::{env, fs};

/// aotload's own, unless there is no home folder.
pub fn cache_folder() -> Option<PathBuf> {
    variable("AOTLOAD_CACHE").or_else(|| Some(cache_of_all_programs()?.join("aotload")))
}

/// `~/.cache`, unless the user has moved it.
pub fn cache_of_all_programs() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// A file that says, in just these words, that a check has passed.
pub(crate) struct PassNote {
    path: PathBuf,
    text: String,
}

impl PassNote {
    pub fn new(file_name: &str, text: String) -> Option<Self> {
        Some(Self { path: cache_folder()?.join("checked").join(file_name), text })
    }

    pub fn exists(&self) -> bool {
        fs::read(&self.path).is_ok_and(|it| it == self.text.as_bytes())
    }

    /// Where it cannot be written, the next process checks again.
    pub fn write(&self) {
        let Self { path, text } = self;
        let _ = fs::create_dir_all(path.with_file_name("")).and(fs::write(path, text));
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from)
}
