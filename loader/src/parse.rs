//! Devices and sizes as people write them.

use std::str::FromStr;

use crate::{ByteSize, Device, Error};

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            _ => Err(Error::of_argument(format!("a device is cpu, cuda or cuda:N, not {text:?}"))),
        }
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let decimal = parse_size::Config::new();
        let units = if text.ends_with(['b', 'B']) { decimal } else { decimal.with_binary() };
        units.parse_size(text).map(Self).map_err(|_| {
            Error::of_argument(format!("a size is like 512MiB, 24GB, 24g or 4096, not {text:?}"))
        })
    }
}
