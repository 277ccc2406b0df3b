//! Fetches the next weights from memory while a tile works on its own.

use std::ptr;

use crate::simd::{CACHE_LINE, prefetch_far};

/// A block of floats is fetched in steps of so many inputs, since a long burst would stall the tile.
pub(super) const FLOATS_PER_FETCH: usize = 8;

/// Runs of weights to fetch, a few cache lines at a time. They need not be readable.
pub(super) struct Ahead {
    pub next: *const u8,
    pub lines_per_fetch: usize,
    /// Where this run ends.
    pub end: *const u8,
    /// How many more runs there are, and the distance between their ends.
    pub runs: usize,
    pub pitch: usize,
    pub run_bytes: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self {
        next: ptr::null(),
        lines_per_fetch: 0,
        end: ptr::null(),
        runs: 0,
        pitch: 0,
        run_bytes: 0,
    };

    #[inline(always)]
    pub fn fetch(&mut self) {
        if self.next < self.end {
            for line in 0..self.lines_per_fetch {
                prefetch_far(self.next.wrapping_add(line * CACHE_LINE));
            }
            self.next = self.next.wrapping_add(self.lines_per_fetch * CACHE_LINE);
        } else if self.runs > 0 {
            (self.runs, self.end) = (self.runs - 1, self.end.wrapping_add(self.pitch));
            self.next = self.end.wrapping_sub(self.run_bytes);
        }
    }
}
