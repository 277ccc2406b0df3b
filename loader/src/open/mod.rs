//! The open step: finds the code and the weights as byte ranges of the user's files.

mod archive;
mod artifact;
mod attachments;
mod checksum;
mod cubins;
mod elf;
mod file;
mod folder;
mod foreign;
mod limits;
mod members;
mod models;
mod package;
mod pickled;
mod scratch;
mod truncation;
mod verify;
mod version;

pub(crate) use artifact::Artifact;
pub use artifact::WeightLayout;
pub(crate) use checksum::{Summed, while_intact};
pub(crate) use cubins::cubins;
pub(crate) use elf::{Elf, Symbol, WEIGHTS_SYMBOL, defined_symbols};
pub(crate) use file::{FileIdentity, MappedFile, PAGE, Part, while_unchanged};
pub(crate) use models::Choice;
pub use models::Packaging;
pub(crate) use package::Package;
pub(crate) use pickled::Pickled;
pub use scratch::memory_file;
pub(crate) use scratch::{scratch_file, set_len};
pub(crate) use version::TorchVersions;
