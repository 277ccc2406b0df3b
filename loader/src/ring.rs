//! How weights are read: by how many threads, and in what chunks. For a GPU those are pinned.

use aotload_abi::Uploader;

use crate::open::PAGE;
use crate::threads::cpus;
use crate::{ErrorKind, LoadOptions};

#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub chunk_len: usize,
    pub readers: usize,
}

impl Ring {
    pub fn of(options: &LoadOptions) -> Result<Self, ErrorKind> {
        let chunk_len = match options.chunk_bytes {
            0 => 4 << 20,
            len @ PAGE..=0x4000_0000 => len.next_multiple_of(PAGE),
            len => return Err(refuse("in chunks of 4 KiB to 1 GiB", format!("{len} bytes"))),
        };
        let readers = match options.readers {
            0 => cpus().clamp(4, 12),
            readers @ ..=256 => readers,
            readers => return Err(refuse("by up to 256 readers", readers.to_string())),
        };
        Ok(Self { chunk_len, readers })
    }

    pub fn pinned_bytes(&self) -> u64 {
        (self.readers * Uploader::SLOTS * self.chunk_len) as u64
    }
}

fn refuse(allowed: &str, given: String) -> ErrorKind {
    ErrorKind::InvalidInput(format!("can be read {allowed}, not {given}"))
}
