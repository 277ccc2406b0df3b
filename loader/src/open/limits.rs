//! How large the parts of a package may be. Each limit is far above any real export's.

use crate::{ByteSize, ErrorKind};

/// A model has a few members, and one more for each GPU kernel.
pub(super) const MEMBERS: usize = 100_000;
/// What listing a package's members may read.
pub(super) const DIRECTORY_BYTES: u64 = 64 << 20;
/// Each of the JSON files: the metadata, and the list of operators.
pub(super) const JSON_BYTES: u64 = 16 << 20;
/// Those, the kernels' source and the GPU kernels of one model, together.
pub(super) const COMPANION_BYTES: u64 = 512 << 20;
/// The dynamic symbols of a library.
pub(super) const SYMBOLS: usize = 250_000;
/// The longest name of a symbol or a file.
pub(super) const NAME_BYTES: usize = 16 << 10;

pub(super) fn too_many(what: &str, limit: usize) -> ErrorKind {
    ErrorKind::OverLimit(format!("it has more than {limit} {what}"))
}

pub(super) fn too_large(what: &str, limit: u64) -> ErrorKind {
    ErrorKind::OverLimit(format!("{what} takes more than {}", ByteSize(limit)))
}
