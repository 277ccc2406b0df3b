//! Working space whose allocation can fail without ending the process. Each thread keeps what it
//! has used, so that steady decoding allocates none.

use std::cell::RefCell;
use std::mem;

use crate::Error;
use crate::simd::CACHE_LINE;

/// In elements. Beside a matmul that needs more, allocating costs little.
const MOST_KEPT: usize = 1 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Frees what this thread has kept.
pub fn release_scratch() {
    let _ = SPARE.try_with(RefCell::take);
}

pub(crate) struct Scratch(Vec<f32>);

impl Default for Scratch {
    fn default() -> Self {
        Self(SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.0.len() <= MOST_KEPT {
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(mem::take(&mut self.0)));
        }
    }
}

impl Scratch {
    /// `len` elements that start on a cache line and hold leftovers.
    pub(crate) fn take(&mut self, len: usize) -> Result<&mut [f32], Error> {
        let padded = len.saturating_add(CACHE_LINE / 4);
        if self.0.len() < padded {
            self.0.clear();
            // Growing in few steps, since a context grows by a token at a time.
            let padded = if padded < MOST_KEPT { padded.next_power_of_two() } else { padded };
            let refused = |_| Error::OutOfMemory(padded.saturating_mul(4));
            self.0.try_reserve_exact(padded).map_err(refused)?;
            self.0.resize(padded, 0.0);
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        Ok(&mut self.0[start..start + len])
    }

    /// Several such slices.
    pub(crate) fn take_parts<const N: usize>(
        &mut self,
        lens: [usize; N],
    ) -> Result<[&mut [f32]; N], Error> {
        let padded =
            |len: usize| len.checked_next_multiple_of(CACHE_LINE / 4).unwrap_or(usize::MAX);
        let mut rest = self.take(lens.map(padded).into_iter().fold(0, usize::saturating_add))?;
        Ok(lens.map(|len| {
            let part;
            (part, rest) = mem::take(&mut rest).split_at_mut(padded(len));
            &mut part[..len]
        }))
    }
}
