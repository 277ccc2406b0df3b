//! The formats in which operands are stored. All are computed on as `f32`.

use half::f16;

/// How an operand's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
    /// Int numbers from -128 to 127, as quantized weights are.
    I8,
}

impl Float {
    /// Bytes per element.
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::I8 => 1,
        }
    }

    /// The element at the start of `bytes`.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::Bf16 => f32::from_le_bytes([0, 0, bytes[0], bytes[1]]),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::I8 => bytes[0].cast_signed().into(),
        }
    }

    /// Rounds `value` to nearest even and stores it at the start of `bytes`.
    #[inline(always)]
    pub fn write(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes[..4].copy_from_slice(&value.to_le_bytes()),
            Self::Bf16 => {
                let bits = value.to_bits();
                let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
                let kept = if value.is_nan() { bits | 0x40_0000 } else { rounded };
                bytes[..2].copy_from_slice(&((kept >> 16) as u16).to_le_bytes());
            }
            Self::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::I8 => bytes[0] = (value.round_ties_even() as i8).cast_unsigned(),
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
            Float::I8 => {
                let $float = Float::I8;
                $body
            }
        }
    };
}
pub(crate) use specialize;
