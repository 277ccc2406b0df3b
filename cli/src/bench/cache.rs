//! Puts one file into the page cache or takes it out, and measures how much of it is there.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use clap::ValueEnum;
use memmap2::MmapOptions;
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

const PAGE: usize = 4096;

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    /// The file is read before each sample
    Warm,
    /// The file, and nothing else, is evicted before each sample
    Cold,
}

impl Cache {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warm => "warm",
            Self::Cold => "cold",
        }
    }

    /// Gives the share of the file that is cached afterwards.
    pub fn prepare(self, path: &Path) -> io::Result<f64> {
        let file = File::open(path)?;
        match self {
            Self::Warm => {
                io::copy(&mut BufReader::with_capacity(1 << 20, &file), &mut io::sink())?;
            }
            Self::Cold => {
                // Pages that are not written yet would stay. A read-only file system refuses this.
                let _ = file.sync_data();
                // Whether it worked shows in the share.
                let _ = fadvise(&file, 0, None, Advice::DontNeed);
            }
        }
        Ok(cached_bytes(path)? as f64 / file.metadata()?.len().max(1) as f64)
    }

    /// A warning, if the share that [`Cache::prepare`] gave does not suit this state.
    pub fn doubt(self, cached_share: f64) -> Option<&'static str> {
        match self {
            Self::Cold if cached_share > 0.05 => Some(
                "warning: it may not be cold: it is in use, on a file system in memory, or not yours to look into",
            ),
            Self::Warm if cached_share < 0.9 => {
                Some("warning: it does not stay in the page cache, so it is not warm")
            }
            _ => None,
        }
    }
}

/// Linux answers "all" for a file that this user neither owns nor may write.
#[expect(unsafe_code, reason = "rustix has no mincore")]
pub fn cached_bytes(path: &Path) -> io::Result<u64> {
    let mapping = MmapOptions::new().map_raw_read_only(&File::open(path)?)?;
    let mut pages = vec![0; mapping.len().div_ceil(PAGE)];
    // SAFETY: it writes a byte for each page of the mapping, and reads none of them.
    let status =
        unsafe { libc::mincore(mapping.as_mut_ptr().cast(), mapping.len(), pages.as_mut_ptr()) };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    let cached = pages.iter().filter(|&state| state & 1 == 1).count();
    Ok((cached * PAGE).min(mapping.len()) as u64)
}
