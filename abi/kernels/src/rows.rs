//! Rows of `f32`: those that a kernel reads, and an output that its threads share.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use crate::Error;

/// Rows of equal length that start a fixed distance apart.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    values: &'a [f32],
    pub(crate) count: usize,
    pub(crate) width: usize,
    pitch: usize,
}

impl<'a> Rows<'a> {
    /// Checks that they lie in `values`.
    pub fn new(values: &'a [f32], [count, width]: [usize; 2], pitch: usize) -> Result<Self, Error> {
        let last_start = count.saturating_sub(1).saturating_mul(pitch);
        if count > 0 && last_start.saturating_add(width) > values.len() {
            return Err(Error::Shapes(vec![[count, width, pitch, values.len()]]));
        }
        Ok(Self { values, count, width, pitch })
    }

    #[inline(always)]
    pub(crate) fn row(self, at: usize) -> &'a [f32] {
        &self.values[at * self.pitch..][..self.width]
    }
}

/// The heads of some tokens, each of which is dense.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    values: &'a [f32],
    pub(crate) tokens: usize,
    pub(crate) heads: usize,
    pub(crate) width: usize,
    pitches: [usize; 2],
}

impl<'a> Heads<'a> {
    /// Checks that `[tokens, heads, width]` lie in `values`. The pitches are those of the first two.
    pub fn new(values: &'a [f32], shape: [usize; 3], pitches: [usize; 2]) -> Result<Self, Error> {
        let [tokens, heads, width] = shape;
        let last = |at: usize| shape[at].saturating_sub(1).saturating_mul(pitches[at]);
        if shape.contains(&0)
            || last(0).saturating_add(last(1)).saturating_add(width) > values.len()
        {
            return Err(Error::Shapes(vec![[tokens, heads, width, values.len()]]));
        }
        Ok(Self { values, tokens, heads, width, pitches })
    }

    #[inline(always)]
    pub(crate) fn head(self, token: usize, head: usize) -> &'a [f32] {
        &self.values[token * self.pitches[0] + head * self.pitches[1]..][..self.width]
    }
}

/// An output whose parts are written by different threads.
pub(crate) struct SharedOutput<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the contract of `part` gives each element to one thread.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is alive may overlap it.
    #[expect(clippy::mut_from_ref, reason = "that is what the contract is for")]
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [f32] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the borrowed slice, and the caller vouches that it is ours.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No part that is alive may overlap it.
    pub unsafe fn read(&self, range: Range<usize>) -> &[f32] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the borrowed slice, and the caller vouches that nobody writes it.
        unsafe { slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}
