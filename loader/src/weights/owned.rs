//! Constants that no file holds as they must lie. They go into an unnamed one, to be read like the
//! rest.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::Sources;
use crate::open::{MappedFile, Part, scratch_file, set_len};
use crate::{Constant, ErrorKind};

#[derive(Default)]
pub(super) struct OwnedWeights {
    file: Option<File>,
    places: Vec<(usize, Range<usize>)>,
}

impl OwnedWeights {
    /// What `bytes` leaves out is zero.
    pub fn add(&mut self, at: usize, constant: &Constant, bytes: &[u8]) -> Result<(), ErrorKind> {
        let start = self.places.last().map_or(0, |(_, last)| last.end.next_multiple_of(64));
        let end = start.saturating_add(constant.bytes() as usize);
        self.places.push((at, start..end));
        let mut write = || -> io::Result<()> {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(scratch_file()?),
            };
            set_len(file, end.max(1) as u64)?;
            file.write_all_at(bytes, start as u64)
        };
        write().map_err(|error| {
            ErrorKind::WrongWeights(format!(
                "a temporary file for {} failed: {error}",
                constant.name()
            ))
        })
    }

    pub fn finish(self, sources: &mut Sources) -> Result<(), ErrorKind> {
        let Some(file) = self.file else { return Ok(()) };
        let whole = Part::whole(MappedFile::of_scratch(file)?);
        self.places.into_iter().for_each(|(at, range)| sources[at] = Some(whole.part(range)));
        Ok(())
    }
}
