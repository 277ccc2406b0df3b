//! Sizes as people read them.

use std::fmt;

/// Shows a number of bytes as aotload's messages do.
///
/// ```
/// assert_eq!(aotload::ByteSize(3 << 29).to_string(), "1.5 GiB");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (unit, shift) = match self.0 {
            ..0x10_0000 => ("KiB", 10),
            0x10_0000..0x4000_0000 => ("MiB", 20),
            _ => ("GiB", 30),
        };
        write!(out, "{:.1} {unit}", self.0 as f64 / f64::from(1 << shift))
    }
}
