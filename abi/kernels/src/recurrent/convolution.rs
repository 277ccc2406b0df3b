//! The causal depthwise convolution, whose state is its last few inputs.

use std::ops::Range;

use super::States;
use crate::pool::{for_each, sized_for};
use crate::rows::SharedOutput;
use crate::simd::dispatch;
use crate::{Cpu, Error, Rows};

/// The channels of a task.
const BLOCK: usize = 1024;

/// `input` is `[tokens, channels]` and `weights` is `[taps, channels]`. The last tap meets a token's
/// own input. The state has `(taps - 1) × channels` elements.
pub fn causal_convolution(
    cpu: Cpu,
    input: Rows,
    weights: Rows,
    states: States,
    output: &mut [f32],
) -> Result<(), Error> {
    let (channels, taps) = (input.width, weights.count);
    if taps == 0
        || weights.width != channels
        || Some(output.len()) != input.count.checked_mul(channels)
    {
        return Err(Error::Shapes(vec![[input.count, channels, taps, weights.width]]));
    }
    let (runs, states) = states.into_runs(input.count, (taps - 1).saturating_mul(channels))?;
    let (pool, output) = (sized_for(cpu.pool, output.len()), SharedOutput::new(output));
    let tasks =
        runs.iter().flat_map(|run| (0..channels).step_by(BLOCK).map(move |first| (run, first)));
    for_each(pool, tasks, |(), (run, first)| {
        let block = first..channels.min(first + BLOCK);
        // SAFETY: tasks differ in their runs or in their channels.
        unsafe {
            let history = run.resume(&states, (taps - 1) * block.start..(taps - 1) * block.end);
            let row = |token: usize| {
                output.part(token * channels + block.start..token * channels + block.end)
            };
            for &token in &run.tokens {
                advance(
                    cpu.isa,
                    &input.row(token)[block.clone()],
                    weights,
                    block.clone(),
                    history,
                    row(token),
                );
            }
        }
        Ok(())
    })
}

dispatch! {
    /// `history` has a row of the block's channels for each earlier tap, the oldest first.
    fn advance<S>(_simd, input: &[f32], weights: Rows, block: Range<usize>, history: &mut [f32], sums: &mut [f32]) {
        sums.fill(0.0);
        for (tap, values) in history.chunks_exact(input.len()).chain([input]).enumerate() {
            let terms = values.iter().zip(&weights.row(tap)[block.clone()]);
            sums.iter_mut().zip(terms).for_each(|(sum, (value, weight))| *sum += value * weight);
        }
        if let Some(newest) = history.len().checked_sub(input.len()) {
            history.copy_within(input.len().., 0);
            history[newest..].copy_from_slice(input);
        }
    }
}
