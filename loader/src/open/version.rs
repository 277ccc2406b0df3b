//! Which torch exported an artifact. No file says so, but most versions add to what it exports.

use std::fmt;

use super::Elf;

/// Each minor version of torch 2, with the first function that it added.
const ADDITIONS: [(u32, &str); 8] = [
    (6, "AOTInductorModelContainerGetConstantType"),
    (7, "AOTInductorModelContainerRunSingleThreaded"),
    (8, "AOTInductorModelContainerGetConstantDataSize"),
    (10, "AOTInductorModelContainerGetConstantsBlobSize"),
    (13, "AOTInductorGetLastError"),
    (14, "AOTInductorModelContainerCreateWithExternalConstants"),
    (15, "AOTInductorModelContainerSetUseStreamAffinity"),
    (16, "AOTInductorModelContainerRunWithLazyCudaGraphs"),
];
/// 2.4 exports the same functions, and has not been tried.
const OLDEST: u32 = 5;

/// Minor versions of torch 2.
#[derive(Clone, Copy)]
pub(crate) struct TorchVersions {
    pub first: u32,
    pub last: Option<u32>,
}

impl TorchVersions {
    pub(super) fn of(elf: &Elf) -> Self {
        let known = ADDITIONS.iter().rposition(|(_, function)| elf.defines(function));
        let next = ADDITIONS.get(known.map_or(0, |at| at + 1));
        Self { first: known.map_or(OLDEST, |at| ADDITIONS[at].0), last: next.map(|it| it.0 - 1) }
    }
}

impl fmt::Display for TorchVersions {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "2.{}", self.first)?;
        match self.last {
            Some(last) if last == self.first => Ok(()),
            Some(last) => write!(formatter, " to 2.{last}"),
            None => write!(formatter, " or later"),
        }
    }
}
