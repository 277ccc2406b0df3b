//! The plan step: where each constant will live. It is a pure function.

use std::ops::Range;

use crate::Constant;

pub(crate) enum Home {
    /// These bytes of the file's mapping are the constant's storage.
    Mapped(Range<usize>),
}

pub(crate) struct Plan {
    /// One for each constant, in order.
    pub homes: Vec<Home>,
    pub misaligned_bytes: u64,
}

/// Misaligned constants stay in the mapping too. Our kernels take any address, Inductor's use
/// only unaligned loads, and a copy would be as large as the model.
pub(crate) fn plan(constants: &[Constant]) -> Plan {
    let home = |constant: &Constant| {
        Home::Mapped(constant.storage_offset..constant.storage_offset + constant.view.end)
    };
    // A mapping starts on a page, so offsets in the file are as aligned as addresses.
    let misaligned = constants
        .iter()
        .filter(|constant| !constant.storage_offset.is_multiple_of(constant.dtype().size()));
    Plan {
        homes: constants.iter().map(home).collect(),
        misaligned_bytes: misaligned.map(Constant::bytes).sum(),
    }
}
