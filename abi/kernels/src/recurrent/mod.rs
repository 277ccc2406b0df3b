//! Layers that keep a state for each sequence.
//!
//! They take a sequence's tokens one after another, so a token's result has the same bits however
//! the sequence is cut into calls.

mod convolution;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use convolution::causal_convolution;
pub use scan::{Scan, scan};

use crate::Error;
use crate::rows::SharedOutput;

/// Where a layer's state lies for each sequence.
pub struct States<'a> {
    /// All slots.
    pub values: &'a mut [f32],
    /// The elements of one.
    pub slot_len: usize,
    /// Those that earlier layers take of it.
    pub offset: usize,
    /// Each token's sequence. A sequence's tokens are in order.
    pub sequences: &'a [i32],
    /// Each sequence's slot before the call, or -1 for zeros, and its slot after the call.
    pub slots: &'a [[i32; 2]],
}

/// A sequence's tokens in this call, and where its layer's state starts.
struct Run {
    tokens: Vec<usize>,
    source: Option<usize>,
    target: usize,
}

impl<'a> States<'a> {
    /// For a layer of `len` elements. No run's target is another's source or target.
    fn into_runs(self, tokens: usize, len: usize) -> Result<(Vec<Run>, SharedOutput<'a>), Error> {
        let Self { values, slot_len, offset, sequences, slots } = self;
        let wrong = || Error::Shapes(vec![[sequences.len(), slot_len, offset, len]]);
        if sequences.len() != tokens || offset.saturating_add(len) > slot_len {
            return Err(wrong());
        }
        let mut by_sequence = BTreeMap::<_, Vec<_>>::new();
        for (token, &sequence) in sequences.iter().enumerate() {
            Error::check_index("sequence", sequence as usize, slots.len())?;
            by_sequence.entry(sequence as usize).or_default().push(token);
        }
        let start = |slot: i32| {
            Error::check_index("slot", slot as usize, values.len() / slot_len.max(1))?;
            Ok(slot as usize * slot_len + offset)
        };
        let run = |(sequence, tokens): (usize, _)| {
            let [source, target] = slots[sequence];
            Ok(Run {
                tokens,
                source: (source != -1).then(|| start(source)).transpose()?,
                target: start(target)?,
            })
        };
        let runs: Vec<Run> = by_sequence.into_iter().map(run).collect::<Result<_, Error>>()?;
        let targets = BTreeSet::from_iter(runs.iter().map(|it| it.target));
        let is_apart =
            |run: &Run| run.source.is_none_or(|it| it == run.target || !targets.contains(&it));
        if targets.len() < runs.len() || !runs.iter().all(is_apart) {
            return Err(wrong());
        }
        Ok((runs, SharedOutput::new(values)))
    }
}

impl Run {
    /// This part of its target, which now has the values of its source.
    ///
    /// # Safety
    /// `states` must have come with the run, and no other thread may use that part of its target.
    #[expect(clippy::mut_from_ref, reason = "that is what the contract is for")]
    unsafe fn resume<'a>(&self, states: &'a SharedOutput, part: Range<usize>) -> &'a mut [f32] {
        let at = |start: usize| start + part.start..start + part.end;
        // SAFETY: the caller's promise, and nobody writes a source that is not its own target.
        unsafe {
            let state = states.part(at(self.target));
            match self.source {
                None => state.fill(0.0),
                Some(source) if source == self.target => {}
                Some(source) => state.copy_from_slice(states.read(at(source))),
            }
            state
        }
    }
}
