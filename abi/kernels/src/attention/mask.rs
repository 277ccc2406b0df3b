//! Which keys a block of queries sees. Heads usually share a mask, so this is found beforehand.

use std::ops::Range;

use crate::matrix::{Matrix, blocks};
use crate::scratch::Scratch;
use crate::simd::dispatch;
use crate::{Batch, Cpu, Error, pool};

/// The mask of some queries.
pub(super) struct Mask<'a> {
    pub biases: Option<Matrix<'a>>,
    /// The index of the first query, if the attention is causal.
    pub causal_start: Option<usize>,
    /// The shortest range that holds every key that any of the queries sees. Most of a KV cache
    /// is still unfilled, and lies outside.
    pub seen: Range<usize>,
    /// The first key of those that has a bias for any of the queries.
    pub first_biased: usize,
}

pub(super) struct Masks<'a> {
    biases: Option<Batch<'a>>,
    causal: bool,
    key_count: usize,
    part_len: usize,
    /// How many batches, heads and blocks of queries differ.
    counts: [usize; 3],
    /// For each of them: the first key seen, the first with a bias, and the end of those seen.
    bounds: Vec<[usize; 3]>,
}

impl<'a> Masks<'a> {
    pub fn survey(
        cpu: Cpu,
        biases: Option<Batch<'a>>,
        causal: bool,
        [.., query_count, key_count]: [usize; 4],
        part_len: usize,
    ) -> Result<Self, Error> {
        let mut masks =
            Self { biases, causal, key_count, part_len, counts: [1; 3], bounds: Vec::new() };
        let Some(biases) = biases else { return Ok(masks) };
        let [batches, heads, rows, _] = biases.distinct();
        let parts = rows.div_ceil(part_len);
        masks.counts = [batches, heads, parts];
        masks.bounds.resize(batches * heads * parts, [0; 3]);
        let tasks = masks.bounds.iter_mut().enumerate();
        pool::for_each(cpu.pool, tasks, |scratch: &mut Scratch, (at, bounds)| {
            let (matrix, first) = (at / parts, at % parts * part_len);
            let some = biases.matrix([matrix / heads, matrix % heads]);
            let some = some.rows(first..rows.min(query_count).min(first + part_len));
            *bounds = find_bounds(cpu.isa, some, scratch.take_parts([CHUNK; 3])?);
            Ok(())
        })?;
        Ok(masks)
    }

    pub fn of(&self, index @ [batch, head]: [usize; 2], rows: Range<usize>) -> Mask<'a> {
        let [batches, heads, parts] = self.counts;
        let at =
            (batch % batches * heads + head % heads) * parts + rows.start / self.part_len % parts;
        let [start, first_biased, end] =
            *self.bounds.get(at).unwrap_or(&[0, usize::MAX, self.key_count]);
        let end = if self.causal { end.min(rows.end) } else { end };
        Mask {
            causal_start: self.causal.then_some(rows.start),
            biases: self.biases.map(|it| it.matrix(index).rows(rows)),
            seen: start.min(end)..end,
            first_biased,
        }
    }
}

const CHUNK: usize = 512;

dispatch! {
    fn find_bounds<S>(simd, biases: Matrix, space: [&mut [f32]; 3]) -> [usize; 3] {
        let [row, visible, biased] = space;
        let [visible, biased] = [visible, biased].map(bytemuck::cast_slice_mut::<_, u32>);
        let (mut start, mut first_biased, mut end) = (None, None, 0);
        for keys in blocks(biases.grid.cols, CHUNK) {
            let (visible, biased) = (&mut visible[..keys.len()], &mut biased[..keys.len()]);
            visible.fill(0);
            biased.fill(0);
            for at in 0..biases.grid.rows {
                biases.cols(keys.clone()).widen_row(simd, at, row);
                for ((visible, biased), bias) in visible.iter_mut().zip(&mut *biased).zip(&*row) {
                    *visible |= bias.to_bits() ^ f32::NEG_INFINITY.to_bits();
                    *biased |= bias.to_bits() << 1;
                }
            }
            let is_set = |flag: &u32| *flag != 0;
            if visible.iter().fold(0, |any, flag| any | flag) != 0 {
                start = start.or_else(|| Some(keys.start + visible.iter().position(is_set)?));
                end = keys.start + visible.iter().rposition(is_set).map_or(0, |last| last + 1);
            }
            if let (Some(start), None) = (start, first_biased) {
                first_biased = (start.max(keys.start)..keys.end).find(|key| biased[key - keys.start] != 0);
            }
        }
        [start.unwrap_or(0), first_biased.unwrap_or(usize::MAX), end]
    }
}
