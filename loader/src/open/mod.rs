//! The open step: finds the code and the weights as byte ranges of the user's file.

mod cubins;
mod elf;
mod file;
mod foreign;
mod package;
mod truncation;

use std::ops::Range;

pub(crate) use cubins::cubins;
pub(crate) use elf::{Elf, WEIGHTS_SYMBOL};
pub(crate) use file::{MappedFile, PAGE};
use package::Members;

use crate::ErrorKind;

/// An artifact, understood but not yet run.
pub(crate) struct Artifact<'a> {
    pub elf: Elf<'a>,
    /// Where the weights lie in the user's file.
    pub weights: Range<usize>,
    /// The C++ that its kernels were compiled from, if it is a package that has it.
    pub kernel_source: Option<&'a [u8]>,
    /// The GPU code in a package, by file name.
    pub packaged_cubins: Vec<(String, &'a [u8])>,
}

pub(crate) fn artifact(file: &[u8]) -> Result<Artifact<'_>, ErrorKind> {
    let Members { library, kernel_source, cubins } = if file.starts_with(b"\x7fELF") {
        Members { library: 0..file.len(), kernel_source: None, cubins: Vec::new() }
    } else if file.starts_with(b"PK") {
        package::find_model(file)?
    } else {
        return Err(ErrorKind::NotAnArtifact(foreign::describe(file).into()));
    };
    let elf = Elf::parse(&file[library.clone()])?;
    let weights = library.start + elf.weights.start..library.start + elf.weights.end;
    let kernel_source = kernel_source.map(|range| &file[range]);
    let packaged_cubins = cubins.into_iter().map(|(name, range)| (name, &file[range])).collect();
    Ok(Artifact { elf, weights, kernel_source, packaged_cubins })
}
