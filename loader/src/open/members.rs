//! What an archive and a folder have in common.

use super::Part;
use crate::ErrorKind;

/// The files of a package, by their paths.
pub(super) trait Members {
    fn names(&self) -> Vec<String>;
    fn len(&mut self, name: &str) -> Result<u64, ErrorKind>;
    fn read(&mut self, name: &str) -> Result<Vec<u8>, ErrorKind>;
    fn map(&mut self, name: &str) -> Result<Part, ErrorKind>;
}
