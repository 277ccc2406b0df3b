//! Who supplies an artifact's tensors and operators.

use std::fmt;

/// Who supplies an artifact's tensors and operators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// aotload's own, with no libtorch.
    Native,
    /// PyTorch's, from a libtorch that is found at run time.
    Libtorch,
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Native => "native",
            Self::Libtorch => "libtorch",
        })
    }
}
