//! Chooses the tokens of each step. It knows pages, slots and counts, and nothing of models or text.

use std::collections::{BTreeSet, VecDeque};
use std::mem::take;
use std::ops::Range;
use std::slice::ChunksExactMut;

use super::drafter::Drafter;
use super::pages::Pages;
use super::slots::Slots;
use super::state::State;
use crate::memory::PAGE_TOKENS;
use crate::sequence::{Outbox, Sequence};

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
    /// The last of those, which are only guessed.
    pub draft: Vec<u32>,
    pub drafter: Drafter,
    /// Set if the model's layers have one.
    pub state: Option<State>,
    pauses_left: usize,
}

impl Running {
    pub fn positions(&self) -> Range<usize> {
        self.cached..self.cached + self.planned
    }

    pub fn planned_tokens(&self) -> impl Iterator<Item = &u32> {
        let known = self.planned - self.draft.len();
        self.sequence.tokens[self.cached..][..known].iter().chain(&self.draft)
    }

    /// A state stops at the end of each page, where it may leave a snapshot.
    pub fn room_for_draft(&self) -> usize {
        let in_page = self.state.as_ref().map(|_| PAGE_TOKENS - 1 - self.cached % PAGE_TOKENS);
        self.sequence.tokens_to_come().saturating_sub(1).min(in_page.unwrap_or(usize::MAX))
    }

    /// Gives the sequence its rows for as long as it picks the drafted tokens. Only those stay planned.
    pub fn take_rows(&mut self, rows: &mut ChunksExactMut<f32>, outbox: &mut Outbox) {
        let (count, draft) =
            (self.sequence.rows_among(self.positions()).len(), take(&mut self.draft));
        let (mut guesses, mut accepted) = (draft.iter(), 0);
        let sure = count - draft.len();
        for (at, row) in rows.take(count).enumerate() {
            let is_accepted = at == sure + accepted
                && !self.sequence.has_ended()
                && guesses.next() == self.sequence.tokens.last();
            accepted += usize::from(is_accepted);
            if at < sure || is_accepted {
                self.sequence.take_logits(row, outbox);
            }
        }
        self.sequence.note_draft(draft.len(), accepted);
        let rejected = draft.len() - accepted;
        self.planned -= if rejected > 0 && self.state.is_some() { self.planned } else { rejected };
    }

    /// How many of its tokens no step has planned yet.
    fn left(&self) -> usize {
        self.sequence.tokens.len() - self.cached - self.planned
    }

    /// How many of those it may take in this step.
    fn reach(&self) -> usize {
        let stop = self.state.as_ref().map_or(usize::MAX, State::next_stop);
        self.left().min(stop - self.cached - self.planned)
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
    slots: Option<Slots>,
    parallel: usize,
    /// The oldest first.
    pub running: Vec<Running>,
}

impl Scheduler {
    pub fn new(page_count: usize, slot_count: usize, parallel: usize) -> Self {
        let slots = (slot_count > 0).then(|| Slots::new(slot_count));
        Self { pages: Pages::new(page_count), slots, parallel, running: Vec::new() }
    }

    /// How many pages and how many slots have ever been taken.
    pub fn touched(&self) -> [usize; 2] {
        [self.pages.touched(), self.slots.as_ref().map_or(0, Slots::touched)]
    }

    /// Each sequence that is decoding gets its token, and prompts share `chunk` more.
    pub fn plan(&mut self, waiting: &mut VecDeque<Sequence>, chunk: usize) {
        if self.extend_tables(waiting) {
            while self.admit(waiting) {}
        }
        self.running.iter_mut().for_each(|it| (it.planned, it.draft) = (0, Vec::new()));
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
        oldest.planned = oldest.reach().min(chunk.div_ceil(2));
        let mut rest = chunk - oldest.planned;
        prompts.sort_by_key(|it| it.left());
        for each in prompts {
            let share = each.reach().min(rest);
            (each.planned, rest) = (each.planned + share, rest - share);
        }
    }

    /// Whether the planned step only has the newest token of each text, and perhaps its draft.
    pub fn is_decoding(&self) -> bool {
        self.running.iter().all(|Running { sequence, cached, planned, .. }| {
            *planned > 0
                && *cached >= sequence.job.prompt.len()
                && cached + 1 == sequence.tokens.len()
        })
    }

    /// As much of it as fits without taking a page or a slot that a text may soon need.
    pub fn add_draft(&mut self, at: usize, mut draft: Vec<u32>) {
        let (count, each) = (self.running.len(), &mut self.running[at]);
        let len = each.sequence.tokens.len();
        while each.table.len() * PAGE_TOKENS < len + draft.len() && self.pages.available() > count {
            each.table.extend(self.pages.take());
        }
        draft.truncate(each.table.len() * PAGE_TOKENS - len);
        let mut state = each.state.iter_mut().zip(&mut self.slots);
        if !draft.is_empty() && state.all(|(state, slots)| state.keep_source(slots)) {
            (each.planned, each.draft) = (1 + draft.len(), draft);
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
        let running = self.running.remove(at);
        let sequence = self.release(running);
        waiting.insert(waiting.partition_point(|it| it.rank() < sequence.rank()), sequence);
    }

    fn release(&mut self, Running { sequence, table, state, .. }: Running) -> Sequence {
        self.pages.release(&table);
        state.into_iter().zip(&mut self.slots).for_each(|(state, slots)| state.release(slots));
        sequence
    }

    /// After a call that has failed and is to be repeated. It may have changed some layers' states,
    /// so those texts go back to their snapshots.
    pub fn undo_states(&mut self, waiting: &mut VecDeque<Sequence>) {
        while let Some(at) = self.running.iter().position(|it| it.planned > 0 && it.state.is_some())
        {
            self.preempt(at, waiting);
        }
    }

    /// Cuts the pages that were found back to the last that has a snapshot, and gives that.
    fn resumable(&self, table: &mut Vec<u32>) -> Option<u32> {
        let slots = self.slots.as_ref()?;
        while let Some(&last) = table.last() {
            if let Some(snapshot) = slots.find(self.pages.serial(last)) {
                return Some(snapshot);
            }
            table.pop();
        }
        None
    }

    fn share_of(&self, client: u64) -> usize {
        self.running.iter().filter(|it| it.client() == client).count()
    }

    /// Starts the next sequence of the client that has the fewest running, if there is room for
    /// all of its tokens. A client with two more gives up a slot for it.
    fn admit(&mut self, waiting: &mut VecDeque<Sequence>) -> bool {
        let richest =
            (0..self.running.len()).max_by_key(|&at| self.share_of(self.running[at].client()));
        let donor = richest.filter(|_| self.running.len() >= self.parallel);
        let most_slots =
            donor.map_or(usize::MAX, |at| self.share_of(self.running[at].client()) - 1);
        let mut clients = BTreeSet::new();
        let firsts =
            (0..waiting.len()).filter(|&at| clients.insert(waiting[at].job.request.client));
        let mut firsts =
            Vec::from_iter(firsts.map(|at| (self.share_of(waiting[at].job.request.client), at)));
        firsts.sort_unstable();
        for (_, at) in firsts.into_iter().filter(|&(slots, _)| slots < most_slots) {
            let (next, salt) = (&waiting[at], waiting[at].job.cache_salt);
            let mut table = self.pages.find(salt, next.reusable());
            let (shared, snapshot) = (table.len() * PAGE_TOKENS, self.resumable(&mut table));
            let (cached, pages) =
                (table.len() * PAGE_TOKENS, next.tokens.len().div_ceil(PAGE_TOKENS));
            // It can soon share that page.
            let is_early = |start| self.running.iter().any(|it| it.will_fill(salt, start));
            if next.reusable().get(..shared + PAGE_TOKENS).is_some_and(is_early) {
                continue;
            } else if pages - table.len() + self.pages.idle_among(&table) > self.pages.available() {
                return false;
            }
            let state = match self
                .slots
                .as_mut()
                .map(|it| State::begin(it, next, snapshot, [cached, shared]))
            {
                Some(None) => return false,
                state => state.flatten(),
            };
            let Some(mut sequence) = waiting.remove(at) else { return false };
            table.iter().for_each(|&page| self.pages.share(page));
            table.extend((table.len()..pages).filter_map(|_| self.pages.take()));
            donor.into_iter().for_each(|donor| self.preempt(donor, waiting));
            sequence.begin(cached);
            let pauses_left = (sequence.tokens.len() - cached) / TOKENS_PER_PAUSE;
            let (draft, drafter) = Default::default();
            self.running.push(Running {
                sequence,
                table,
                cached,
                planned: 0,
                draft,
                drafter,
                state,
                pauses_left,
            });
            return true;
        }
        false
    }

    /// Notes that the planned tokens have been computed.
    pub fn advance(&mut self) {
        for Running { sequence, table, cached, planned, state, .. } in
            self.running.iter_mut().filter(|it| it.planned > 0)
        {
            let filled = *cached / PAGE_TOKENS..(*cached + *planned) / PAGE_TOKENS;
            for page in filled {
                let (salt, tokens) = (sequence.job.cache_salt, sequence.tokens.as_chunks().0[page]);
                self.pages.publish(salt, &mut table[..=page], tokens);
            }
            *cached += take(planned);
            if let Some((state, slots)) = state.as_mut().zip(self.slots.as_mut()) {
                let last =
                    cached.is_multiple_of(PAGE_TOKENS).then(|| table[*cached / PAGE_TOKENS - 1]);
                state.advance(slots, sequence, *cached, last.map(|it| self.pages.serial(it)));
            }
        }
    }

    /// Takes these sequences out. Their full pages stay cached.
    pub fn remove(&mut self, is_chosen: impl Fn(&Sequence) -> bool) -> Vec<Sequence> {
        let removed = Vec::from_iter(self.running.extract_if(.., |it| is_chosen(&it.sequence)));
        removed.into_iter().map(|it| self.release(it)).collect()
    }
}
