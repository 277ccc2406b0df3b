//! What a package carries for those who use its model.

use std::collections::BTreeMap;
use std::path::Path;

use crate::open::{self, Choice};
use crate::{Error, LoadOptions};

impl LoadOptions {
    /// The files that `aotload export` has put in a package, such as `tokenizer.json`, by name.
    /// Other artifacts have none. No code of the artifact runs.
    pub fn attachments(&self, path: impl AsRef<Path>) -> Result<BTreeMap<String, Vec<u8>>, Error> {
        let path = path.as_ref();
        let found = open::attachments(path, self.choice(Choice::Obvious));
        found.map_err(|kind| Error::about(path, kind))
    }
}
