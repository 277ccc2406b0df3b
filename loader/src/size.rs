//! Sizes as people read and type them.

use std::fmt;

/// A number of bytes, as aotload's messages show it and its options take it.
///
/// A unit with no `B` is binary, as it is for docker.
///
/// ```
/// use aotload::ByteSize;
///
/// assert_eq!(ByteSize(3 << 29).to_string(), "1.5 GiB");
/// assert_eq!("24GB".parse::<ByteSize>()?.0, 24_000_000_000);
/// assert_eq!("24g".parse::<ByteSize>()?.0, 24 << 30);
/// # Ok::<(), aotload::Error>(())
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
