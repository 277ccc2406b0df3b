//! Causal attention for tokens of many sequences, over a KV cache in pages.
//!
//! A query's keys are cut into segments at fixed positions. Each segment has a softmax of its
//! own, and they are merged in order. So a result has the same bits whatever else is in the call,
//! and a long context can still be shared among threads.

mod cache;
mod segment;

use std::ops::Range;

use cache::Pages;
pub use cache::{PAGE_TOKENS, PagedCache};
use segment::{SEGMENT, attend};

use crate::pool::{for_each, sized_for};
use crate::rows::SharedOutput;
use crate::scratch::Scratch;
use crate::{Cpu, Error, Heads};

/// The queries of one task, which share each segment of keys while it is cached.
const MOST_QUERIES: usize = 96;

/// One layer's attention for a flat batch of tokens.
#[derive(Clone, Copy)]
pub struct PagedAttention<'a> {
    /// Neighbouring heads share a head of keys and values.
    pub queries: Heads<'a>,
    /// The new ones, which are stored first.
    pub keys: Heads<'a>,
    /// Likewise.
    pub values: Heads<'a>,
    /// For each head, one more logit in the softmax, which has no value.
    pub sinks: Option<&'a [f32]>,
    /// Of each token, in its sequence.
    pub positions: &'a [u32],
    /// Each token's row of the page table.
    pub sequences: &'a [u32],
    /// The pages of each sequence, in order.
    pub page_table: &'a [u32],
    /// The length of the page table's rows.
    pub table_width: usize,
    /// Of the scores.
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// The bound that a `tanh` puts on the scores.
    pub soft_cap: Option<f32>,
}

impl<'a> PagedAttention<'a> {
    /// The heads of queries for each head of keys.
    fn group(&self) -> usize {
        self.queries.heads / self.keys.heads
    }

    fn pages_of(&self, token: usize) -> &'a [u32] {
        &self.page_table[self.sequences[token] as usize * self.table_width..][..self.table_width]
    }

    fn seen_by(&self, token: usize) -> Range<usize> {
        let end = self.positions[token] as usize + 1;
        self.window.map_or(0, |window| end.saturating_sub(window))..end
    }

    fn check(&self, pages: usize, output: &[f32]) -> Result<(), Error> {
        let Self { queries, keys, values, .. } = *self;
        let counts = [keys.tokens, values.tokens, self.positions.len(), self.sequences.len()];
        let fit = counts == [queries.tokens; 4]
            && (keys.heads, keys.width) == (values.heads, queries.width)
            && queries.heads.is_multiple_of(keys.heads)
            && output.len()
                == queries.tokens.saturating_mul(queries.heads).saturating_mul(values.width)
            && self.sinks.is_none_or(|sinks| sinks.len() == queries.heads)
            && self.table_width > 0
            && self.window != Some(0);
        if !fit {
            let shapes = [queries, keys, values].map(|it| [1, it.tokens, it.heads, it.width]);
            return Err(Error::Shapes([&shapes[..], &[counts]].concat()));
        }
        for (&sequence, &position) in self.sequences.iter().zip(self.positions) {
            Error::check_index(
                "sequence",
                sequence as usize,
                self.page_table.len() / self.table_width,
            )?;
            Error::check_index("position", position as usize, self.table_width * PAGE_TOKENS)?;
        }
        let highest = self.page_table.iter().max();
        highest.map_or(Ok(()), |&page| Error::check_index("page", page as usize, pages))
    }

    /// Runs of tokens that follow each other in one sequence, for each head of keys.
    fn blocks(&self) -> Vec<Block> {
        let (most, mut blocks, mut start) = ((MOST_QUERIES / self.group()).max(1), Vec::new(), 0);
        for end in 1..=self.queries.tokens {
            let goes_on = end < self.queries.tokens
                && self.sequences[end] == self.sequences[start]
                && self.positions[end].checked_sub(1) == Some(self.positions[end - 1]);
            if !goes_on || end - start == most {
                let seen = self.seen_by(start).start..self.seen_by(end - 1).end;
                let segments = seen.start / SEGMENT..seen.end.div_ceil(SEGMENT);
                let block =
                    |kv_head| Block { tokens: start..end, kv_head, segments: segments.clone() };
                blocks.extend((0..self.keys.heads).map(block));
                start = end;
            }
        }
        blocks
    }

    /// The elements of a block's [`Partial`]s.
    fn partials_len(&self, block: &Block) -> usize {
        block.tokens.len() * self.group() * (self.values.width + 2)
    }
}

/// The queries of some tokens that share one head of keys, token after token.
struct Block {
    tokens: Range<usize>,
    kv_head: usize,
    segments: Range<usize>,
}

/// A softmax over some of a query's keys: the weighted values, the largest score, and the sum of
/// the weights. A query that sees none of the keys has a sum of 0.
type Partial = [f32];

/// Stores the keys and the values in `cache`, and writes `[token, head, value]` to `output`.
pub fn paged_attention(
    cpu: Cpu,
    attention: PagedAttention,
    cache: PagedCache,
    output: &mut [f32],
) -> Result<(), Error> {
    attention.check(cache.page_count(), output)?;
    let pages = cache.store(cpu.isa, &attention)?;
    let (blocks, output) = (attention.blocks(), SharedOutput::new(output));
    let keys_seen: usize =
        (0..attention.queries.tokens).map(|it| attention.seen_by(it).len()).sum();
    let pool = sized_for(
        cpu.pool,
        keys_seen.saturating_mul(attention.queries.heads * attention.queries.width),
    );
    let job = AttentionCall { attention: &attention, output: &output };
    if blocks.len() >= 4 * pool.threads() {
        // The last see the most keys, so they start first.
        return for_each(pool, blocks.iter().rev(), |[sums, scratch]: &mut [Scratch; 2], block| {
            let [merged, partials] = sums.take_parts([attention.partials_len(block); 2])?;
            job.start(block, merged);
            for segment in block.segments.clone() {
                attend(cpu.isa, &attention, pages, (block, segment), partials, scratch)?;
                job.merge(partials, merged);
            }
            job.finish(block, merged);
            Ok(())
        });
    }
    // Too few to go round, as in decoding, so each segment is a task.
    let len = blocks.iter().map(|it| attention.partials_len(it)).max().unwrap_or(1);
    let segments =
        || blocks.iter().flat_map(|block| block.segments.clone().map(move |it| (block, it)));
    let mut scratch = Scratch::default();
    let [merged, all] = scratch.take_parts([len, segments().count().saturating_mul(len)])?;
    for_each(pool, segments().zip(all.chunks_exact_mut(len)), |scratch, (segment, partials)| {
        attend(cpu.isa, &attention, pages, segment, partials, scratch)
    })?;
    let mut each = all.chunks_exact(len);
    for block in &blocks {
        let merged = &mut merged[..attention.partials_len(block)];
        job.start(block, merged);
        each.by_ref().take(block.segments.len()).for_each(|partials| job.merge(partials, merged));
        job.finish(block, merged);
    }
    Ok(())
}

/// Merges the segments of a block into the output.
struct AttentionCall<'a> {
    attention: &'a PagedAttention<'a>,
    output: &'a SharedOutput<'a>,
}

impl AttentionCall<'_> {
    fn start(&self, block: &Block, merged: &mut [f32]) {
        let (width, group) = (self.attention.values.width, self.attention.group());
        merged.fill(0.0);
        for (query, partial) in merged.chunks_exact_mut(width + 2).enumerate() {
            let sink =
                self.attention.sinks.map(|sinks| sinks[block.kv_head * group + query % group]);
            partial[width..].copy_from_slice(&sink.map_or([f32::MIN, 0.0], |sink| [sink, 1.0]));
        }
    }

    fn merge(&self, partials: &[f32], merged: &mut [f32]) {
        let width = self.attention.values.width;
        for (old, new) in merged.chunks_exact_mut(width + 2).zip(partials.chunks_exact(width + 2)) {
            merge(old, new, width);
        }
    }

    fn finish(&self, block: &Block, merged: &[f32]) {
        let (width, group) = (self.attention.values.width, self.attention.group());
        for (query, partial) in merged.chunks_exact(width + 2).enumerate() {
            let token = block.tokens.start + query / group;
            let start =
                (token * self.attention.queries.heads + block.kv_head * group + query % group)
                    * width;
            // SAFETY: blocks differ in their tokens or in their heads.
            let target = unsafe { self.output.part(start..start + width) };
            let factor = 1.0 / partial[width + 1];
            target.iter_mut().zip(partial).for_each(|(result, sum)| *result = sum * factor);
        }
    }
}

fn merge(old: &mut Partial, new: &Partial, width: usize) {
    if new[width + 1] == 0.0 {
        return;
    }
    let (top, smaller) = (old[width].max(new[width]), libm::expf(-(old[width] - new[width]).abs()));
    let [keep, add] = if old[width] < new[width] { [smaller, 1.0] } else { [1.0, smaller] };
    old.iter_mut().zip(new).for_each(|(old, new)| *old = *old * keep + new * add);
    old[width] = top;
}
