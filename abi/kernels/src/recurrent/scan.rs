//! The linear recurrence of the gated delta rule, Mamba and Mamba-2, whose state is a matrix for
//! each head. Its columns never meet, so a strip of them is a task, and stays in the first-level cache.

use super::States;
use crate::pool::{for_each, sized_for};
use crate::rows::SharedOutput;
use crate::simd::{MAX_LANES, Simd, dispatch};
use crate::{Cpu, Error, Heads};

/// The vectors in a row of a strip.
const VECTORS: usize = 4;

/// For each token: `S *= decay; S += k ⊗ u; output = Sᵀq`. With `rates`, `u` is `rate × (v − Sᵀk)`,
/// and otherwise `v`.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    /// `[tokens, groups, K]`. Neighbouring heads share a group.
    pub queries: Heads<'a>,
    /// The same.
    pub keys: Heads<'a>,
    /// `[tokens, heads, V]`
    pub values: Heads<'a>,
    /// `[tokens, heads, 1]`, or one for each of the K rows, or for each of the K × V elements.
    pub decays: Heads<'a>,
    /// `[tokens, heads, 1]`
    pub rates: Option<Heads<'a>>,
}

/// `output` is `[tokens, heads, V]`. The state has `heads × K` rows of V elements, padded to 16.
pub fn scan(cpu: Cpu, operands: Scan, states: States, output: &mut [f32]) -> Result<(), Error> {
    let Scan { queries, keys, values, decays, rates } = operands;
    let shape = |it: Heads| [it.tokens, it.heads, it.width, 1];
    let ([tokens, heads, width, _], depth) = (shape(values), keys.width);
    let is_by_head = |it: Heads, widths: &[usize]| {
        widths.iter().any(|&width| shape(it) == [tokens, heads, width, 1])
    };
    if shape(queries) != shape(keys)
        || keys.tokens != tokens
        || !heads.is_multiple_of(keys.heads)
        || !is_by_head(decays, &[1, depth, depth.saturating_mul(width)])
        || !rates.is_none_or(|it| is_by_head(it, &[1]))
        || output.len() != tokens.saturating_mul(heads).saturating_mul(width)
    {
        return Err(Error::Shapes([queries, keys, values, decays].map(shape).into()));
    }
    let padded = width.next_multiple_of(MAX_LANES);
    let (runs, states) =
        states.into_runs(tokens, heads.saturating_mul(depth).saturating_mul(padded))?;
    let (pool, output) =
        (sized_for(cpu.pool, output.len().saturating_mul(depth)), SharedOutput::new(output));
    let (lanes, wide) = (cpu.isa.lanes(), VECTORS * cpu.isa.lanes());
    let wide_strips = (0..padded / wide).map(move |at| at * wide..(at + 1) * wide);
    let strips = wide_strips
        .chain((padded / wide * wide..width).step_by(lanes).map(move |at| at..at + lanes));
    let heads_of = |run| (0..heads).map(move |head| (run, head));
    let tasks = runs
        .iter()
        .flat_map(heads_of)
        .flat_map(|(run, head)| strips.clone().map(move |it| (run, head, it)));
    for_each(pool, tasks.filter(|it| it.2.start < width), |(), (run, head, strip)| {
        let [start, end] = [strip.start, strip.end].map(|column| (head * padded + column) * depth);
        // SAFETY: tasks differ in their runs, their heads or their columns.
        unsafe {
            let state = run.resume(&states, start..end);
            for &token in &run.tokens {
                let first = (token * heads + head) * width;
                let results = output.part(first + strip.start..first + strip.end.min(width));
                advance(cpu.isa, &operands, [token, head, strip.start], state, results);
            }
        }
        Ok(())
    })
}

dispatch! {
    fn advance<S>(simd, operands: &Scan, place: [usize; 3], state: &mut [f32], results: &mut [f32]) {
        match state.len() / operands.keys.width / S::LANES {
            1 => advance_strip::<S, 1>(simd, operands, place, state, results),
            _ => advance_strip::<S, VECTORS>(simd, operands, place, state, results),
        }
    }
}

/// `state` has K rows of `N` vectors, and `results` a place for each of those columns that is no padding.
#[inline(always)]
fn advance_strip<S: Simd, const N: usize>(
    simd: S,
    Scan { queries, keys, values, decays, rates }: &Scan,
    [token, head, column]: [usize; 3],
    state: &mut [f32],
    results: &mut [f32],
) {
    let (group, len) = (head / (values.heads / keys.heads), N * S::LANES);
    let (query, key, mut decay) =
        (queries.head(token, group), keys.head(token, group), decays.head(token, head));
    if decay.len() > key.len() {
        for (row, own) in state.chunks_exact_mut(len).zip(decay.chunks_exact(values.width)) {
            row.iter_mut().zip(&own[column..]).for_each(|(element, decay)| *element *= decay);
        }
        decay = &[1.0];
    }
    let (step, mut padded) = (usize::from(decay.len() > 1), [0.0; VECTORS * MAX_LANES]);
    padded[..results.len()].copy_from_slice(&values.head(token, head)[column..][..results.len()]);
    let [mut update, mut recalled, mut sums] = [[simd.splat(0.0); N]; 3];
    for (at, vector) in update.iter_mut().enumerate() {
        *vector = simd.load(&padded[at * S::LANES..]);
    }
    if let Some(rates) = rates {
        for (at, row) in state.chunks_exact(len).enumerate() {
            let weight = simd.splat(key[at] * decay[at * step]);
            for (at, sum) in recalled.iter_mut().enumerate() {
                *sum = simd.mul_add(simd.load(&row[at * S::LANES..]), weight, *sum);
            }
        }
        let rate = simd.splat(rates.head(token, head)[0]);
        for (vector, recalled) in update.iter_mut().zip(recalled) {
            *vector = simd.mul(simd.sub(*vector, recalled), rate);
        }
    }
    for (at, (row, (&key, &query))) in
        state.chunks_exact_mut(len).zip(key.iter().zip(query)).enumerate()
    {
        let (decay, key, query) =
            (simd.splat(decay[at * step]), simd.splat(key), simd.splat(query));
        for (at, sum) in sums.iter_mut().enumerate() {
            let kept = simd.mul(simd.load(&row[at * S::LANES..]), decay);
            let element = simd.mul_add(key, update[at], kept);
            simd.store(element, &mut row[at * S::LANES..]);
            *sum = simd.mul_add(element, query, *sum);
        }
    }
    for (at, sum) in sums.into_iter().enumerate() {
        simd.store(sum, &mut padded[at * S::LANES..]);
    }
    results.copy_from_slice(&padded[..results.len()]);
}
