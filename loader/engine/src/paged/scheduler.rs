//! Chooses the tokens of each step. It knows pages and counts, and nothing of models or text.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use super::pages::Pages;
use crate::memory::PAGE_TOKENS;
use crate::sequence::Sequence;

/// A long prompt sits out one step for so many of its tokens, to let a newer and shorter text end.
/// On a CPU, a step of decoding takes about as long as six tokens of a prompt.
const TOKENS_PER_PAUSE: usize = 128;

/// A sequence that holds pages.
pub(super) struct Running {
    pub sequence: Sequence,
    pub table: Vec<u32>,
    /// How many of its tokens the pages hold.
    pub cached: usize,
    /// How many more this step computes.
    pub planned: usize,
    pauses_left: usize,
}

impl Running {
    pub fn positions(&self) -> Range<usize> {
        self.cached..self.cached + self.planned
    }

    /// How many of its tokens no step has planned yet.
    fn left(&self) -> usize {
        self.sequence.tokens.len() - self.cached - self.planned
    }

    fn client(&self) -> u64 {
        self.sequence.job.request.client
    }

    /// Whether it is yet to fill the page that ends with `start`.
    fn will_fill(&self, salt: u64, start: &[u32]) -> bool {
        let Self { sequence, cached, .. } = self;
        *cached < start.len()
            && sequence.job.cache_salt == salt
            && sequence.tokens.starts_with(start)
    }
}

/// The cache has room for any one sequence, so the oldest always goes on.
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

    pub fn touched_pages(&self) -> usize {
        self.pages.touched()
    }

    /// Each sequence that is decoding gets its token, and prompts share `chunk` more.
    pub fn plan(&mut self, waiting: &mut VecDeque<Sequence>, chunk: usize) {
        if self.extend_tables(waiting) {
            while self.admit(waiting) {}
        }
        self.running.iter_mut().for_each(|it| it.planned = 0);
        let newest_short = self.running.iter().rposition(|it| it.left() <= chunk).unwrap_or(0);
        let mut prompts = Vec::new();
        for (at, each) in self.running.iter_mut().enumerate() {
            match each.left() {
                1 => each.planned = 1,
                left if left > chunk && at < newest_short && each.pauses_left > 0 => {
                    each.pauses_left -= 1;
                }
                _ => prompts.push(each),
            }
        }
        // The oldest is sure of half, and the rest goes to those that are nearest their end.
        let Some(oldest) = prompts.first_mut() else { return };
        oldest.planned = oldest.left().min(chunk.div_ceil(2));
        let mut rest = chunk - oldest.planned;
        prompts.sort_by_key(|it| it.left());
        for each in prompts {
            let share = each.left().min(rest);
            (each.planned, rest) = (each.planned + share, rest - share);
        }
    }

    /// Gives each sequence a page for its newest token. False if the youngest had to make room.
    fn extend_tables(&mut self, waiting: &mut VecDeque<Sequence>) -> bool {
        let (mut at, count) = (0, self.running.len());
        while let Some(Running { sequence, table, .. }) = self.running.get_mut(at) {
            if table.len() * PAGE_TOKENS >= sequence.tokens.len() {
                at += 1;
            } else if let Some(page) = self.pages.take() {
                table.push(page);
            } else {
                self.preempt(self.running.len() - 1, waiting);
            }
        }
        self.running.len() == count
    }

    /// It is computed again later, as far as its pages have been evicted by then.
    fn preempt(&mut self, at: usize, waiting: &mut VecDeque<Sequence>) {
        let Running { sequence, table, .. } = self.running.remove(at);
        self.pages.release(&table);
        waiting.insert(waiting.partition_point(|it| it.rank() < sequence.rank()), sequence);
    }

    fn slots_of(&self, client: u64) -> usize {
        self.running.iter().filter(|it| it.client() == client).count()
    }

    /// Starts the next sequence of the client that has the fewest running, if there is room for
    /// all of its tokens. A client with two more gives up a slot for it.
    fn admit(&mut self, waiting: &mut VecDeque<Sequence>) -> bool {
        let richest =
            (0..self.running.len()).max_by_key(|&at| self.slots_of(self.running[at].client()));
        let donor = richest.filter(|_| self.running.len() >= self.parallel);
        let most_slots =
            donor.map_or(usize::MAX, |at| self.slots_of(self.running[at].client()) - 1);
        let mut clients = BTreeSet::new();
        let firsts =
            (0..waiting.len()).filter(|&at| clients.insert(waiting[at].job.request.client));
        let mut firsts =
            Vec::from_iter(firsts.map(|at| (self.slots_of(waiting[at].job.request.client), at)));
        firsts.sort_unstable();
        for (_, at) in firsts.into_iter().filter(|&(slots, _)| slots < most_slots) {
            let (next, salt) = (&waiting[at], waiting[at].job.cache_salt);
            let (mut table, idle) = self.pages.find(salt, next.reusable());
            let (cached, pages) =
                (table.len() * PAGE_TOKENS, next.tokens.len().div_ceil(PAGE_TOKENS));
            // It can soon share that page.
            let is_early = |start| self.running.iter().any(|it| it.will_fill(salt, start));
            if next.reusable().get(..cached + PAGE_TOKENS).is_some_and(is_early) {
                continue;
            } else if pages - table.len() + idle > self.pages.available() {
                return false;
            }
            let Some(mut sequence) = waiting.remove(at) else { return false };
            table.iter().for_each(|&page| self.pages.share(page));
            table.extend((table.len()..pages).filter_map(|_| self.pages.take()));
            donor.into_iter().for_each(|donor| self.preempt(donor, waiting));
            sequence.begin(cached);
            let pauses_left = (sequence.tokens.len() - cached) / TOKENS_PER_PAUSE;
            self.running.push(Running { sequence, table, cached, planned: 0, pauses_left });
            return true;
        }
        false
    }

    /// Notes that the planned tokens have been computed.
    pub fn advance(&mut self) {
        for Running { sequence, table, cached, planned, .. } in &mut self.running {
            let filled = *cached / PAGE_TOKENS..(*cached + *planned) / PAGE_TOKENS;
            for page in filled {
                let (salt, tokens) = (sequence.job.cache_salt, sequence.tokens.as_chunks().0[page]);
                self.pages.publish(salt, &mut table[..=page], tokens);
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
