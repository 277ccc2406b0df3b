//! Working space whose allocation can fail without ending the process.

use crate::Error;

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` elements that start on a cache line and hold leftovers.
    pub(crate) fn take(&mut self, len: usize) -> Result<&mut [f32], Error> {
        let padded = len.saturating_add(CACHE_LINE / 4);
        if self.0.len() < padded {
            self.0.clear();
            let refused = |_| Error::OutOfMemory(padded.saturating_mul(4));
            self.0.try_reserve_exact(padded).map_err(refused)?;
            self.0.resize(padded, 0.0);
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        Ok(&mut self.0[start..start + len])
    }
}
