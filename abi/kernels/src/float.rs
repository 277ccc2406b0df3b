//! The floating-point formats in which operands are stored.

use half::{bf16, f16};

/// How an operand's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Float {
    /// Bytes per element.
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// The element at the start of `bytes`.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> f32 {
        let low = [bytes[0], bytes[1]];
        match self {
            Self::F32 => f32::from_le_bytes([low[0], low[1], bytes[2], bytes[3]]),
            Self::Bf16 => f32::from_le_bytes([0, 0, low[0], low[1]]),
            Self::F16 => f16::from_le_bytes(low).to_f32(),
        }
    }

    /// Rounds `value` to nearest even and stores it at the start of `bytes`.
    #[inline(always)]
    pub fn write(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes[..4].copy_from_slice(&value.to_le_bytes()),
            Self::Bf16 => bytes[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Self::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        }
    }
}

/// Repeats `$body` for each format with `$float` a constant, so that no loop in it branches on
/// the format.
macro_rules! specialize {
    ($float:ident = $value:expr => $body:expr) => {
        match $value {
            Float::F32 => {
                let $float = Float::F32;
                $body
            }
            Float::Bf16 => {
                let $float = Float::Bf16;
                $body
            }
            Float::F16 => {
                let $float = Float::F16;
                $body
            }
        }
    };
}
pub(crate) use specialize;
