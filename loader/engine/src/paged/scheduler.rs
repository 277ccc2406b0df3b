//! Chooses the tokens of each step. It knows pages and counts, and nothing of models or text.

use std::collections::VecDeque;
use std::ops::Range;

use super::pages::{PAGE_TOKENS, Pages};
use crate::sequence::Sequence;

/// A sequence that holds pages.
pub(super) struct Running {
    pub sequence: Sequence,
    pub table: Vec<u32>,
    /// How many of its tokens the pages hold.
    pub cached: usize,
    /// How many more this step computes.
    pub planned: usize,
}

impl Running {
    pub fn positions(&self) -> Range<usize> {
        self.cached..self.cached + self.planned
    }

    /// Whether this step fills the page that ends with `start`.
    fn is_filling(&self, start: &[u32]) -> bool {
        self.positions().contains(&(start.len() - 1)) && self.sequence.tokens.starts_with(start)
    }
}

/// First come, first served. The cache has room for any one sequence, so the oldest always goes on.
pub(super) struct Scheduler {
    pages: Pages,
    parallel: usize,
    /// The oldest first.
    pub running: Vec<Running>,
}

impl Scheduler {
    pub fn new(page_count: usize, parallel: usize) -> Self {
        Self { pages: Pages::new(page_count), parallel, running: Vec::new() }
    }

    /// Each sequence that is decoding gets its token, and prompts share `chunk` more.
    pub fn plan(&mut self, waiting: &mut VecDeque<Sequence>, mut chunk: usize) {
        let (mut at, mut has_preempted) = (0, false);
        while at < self.running.len() || (chunk > 0 && !has_preempted && self.admit(waiting)) {
            let Running { sequence, table, cached, planned } = &mut self.running[at];
            let left = sequence.tokens.len() - *cached;
            *planned = if left == 1 { 1 } else { left.min(chunk) };
            let missing = (*cached + *planned).div_ceil(PAGE_TOKENS).saturating_sub(table.len());
            if missing <= self.pages.available() {
                table.extend((0..missing).filter_map(|_| self.pages.take()));
                chunk -= if left == 1 { 0 } else { *planned };
                at += 1;
            } else if let Some(youngest) = self.running.pop() {
                // It is computed again later, as far as its pages have been evicted by then.
                self.pages.release(&youngest.table);
                waiting.push_front(youngest.sequence);
                has_preempted = true;
            }
        }
    }

    /// Starts the next sequence, if there is room for all the tokens that it has.
    fn admit(&mut self, waiting: &mut VecDeque<Sequence>) -> bool {
        let Some(next) = waiting.front().filter(|_| self.running.len() < self.parallel) else {
            return false;
        };
        let (table, idle) = self.pages.find(next.reusable());
        let cached = table.len() * PAGE_TOKENS;
        let needed = next.tokens.len().div_ceil(PAGE_TOKENS) - table.len() + idle;
        // After this step it can share that page.
        let is_early = |start| self.running.iter().any(|it| it.is_filling(start));
        if needed > self.pages.available()
            || next.reusable().get(..cached + PAGE_TOKENS).is_some_and(is_early)
        {
            return false;
        }
        let Some(mut sequence) = waiting.pop_front() else { return false };
        table.iter().for_each(|&page| self.pages.share(page));
        sequence.begin(cached);
        self.running.push(Running { sequence, table, cached, planned: 0 });
        true
    }

    /// Notes that the planned tokens have been computed.
    pub fn advance(&mut self) {
        for Running { sequence, table, cached, planned } in &mut self.running {
            let filled = *cached / PAGE_TOKENS..(*cached + *planned) / PAGE_TOKENS;
            for page in filled {
                self.pages.publish(&mut table[..=page], sequence.tokens.as_chunks().0[page]);
            }
            *cached += std::mem::take(planned);
        }
    }

    /// Takes these sequences out. Their full pages stay cached.
    pub fn remove(&mut self, is_chosen: impl Fn(&Sequence) -> bool) -> Vec<Sequence> {
        let removed = self.running.extract_if(.., |it| is_chosen(&it.sequence));
        removed.inspect(|it| self.pages.release(&it.table)).map(|it| it.sequence).collect()
    }
}
