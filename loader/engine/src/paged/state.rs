//! One running text's state, and where it leaves snapshots.
//!
//! A call reads one slot and writes another, or the same. So a snapshot is never copied: the text
//! leaves its slot as it is, and its next step writes to a new one.

use super::slots::Slots;
use crate::Reuse;
use crate::memory::PAGE_TOKENS;
use crate::sequence::Sequence;

/// A chat's next prompt may differ from this one in so many last tokens, such as the opening of
/// the reasoning that its template drops.
const UNSURE_TOKENS: usize = 8;
const SPARED_SLOTS: usize = 3;

pub(super) struct State {
    /// What the next step starts from. `None` is the start of a text.
    source: Option<u32>,
    target: u32,
    /// The lengths at which it is still to leave a snapshot, the next last.
    stops: Vec<usize>,
    /// The page after which it left one in its answer. Each of those replaces the one before.
    latest: Option<u64>,
}

impl State {
    /// For a text whose first `shared` tokens are some other text's too, and which goes on from the
    /// `snapshot` after `cached` tokens. `None` if there is no slot for it.
    pub fn begin(
        slots: &mut Slots,
        sequence: &Sequence,
        snapshot: Option<u32>,
        [cached, shared]: [usize; 2],
    ) -> Option<Self> {
        snapshot.inspect(|&it| slots.share(it));
        let Some(target) = slots.take() else {
            snapshot.inspect(|&it| slots.release(it));
            return None;
        };
        let near_end =
            sequence.job.prompt.len().saturating_sub(UNSURE_TOKENS) / PAGE_TOKENS * PAGE_TOKENS;
        let mut stops = vec![shared.max(near_end), shared.min(near_end)];
        stops.retain(|&it| it > cached && sequence.job.request.reuse != Reuse::Nothing);
        Some(Self { source: snapshot, target, stops, latest: None })
    }

    /// As the package takes them.
    pub fn slots(&self) -> [i32; 2] {
        [self.source.map_or(-1, u32::cast_signed), self.target.cast_signed()]
    }

    /// Makes the next step write to another slot than it reads, so that it can be thrown away.
    /// False if that would take the last of the slots, which hold the newest snapshots.
    pub fn keep_source(&mut self, slots: &mut Slots) -> bool {
        if self.source == Some(self.target) && slots.available() > SPARED_SLOTS {
            self.target = slots.take().unwrap_or(self.target);
        }
        self.source != Some(self.target)
    }

    /// The length that the next step may not pass.
    pub fn next_stop(&self) -> usize {
        self.stops.last().copied().unwrap_or(usize::MAX)
    }

    /// After a step that has brought it to `len` tokens. `page` is the last of them, if it is full.
    pub fn advance(
        &mut self,
        slots: &mut Slots,
        sequence: &Sequence,
        len: usize,
        page: Option<u64>,
    ) {
        if let Some(snapshot) = self.source.replace(self.target).filter(|&it| it != self.target) {
            slots.release(snapshot);
        }
        let is_stop = self.next_stop() == len;
        self.stops.retain(|&it| it > len);
        let is_answering =
            len >= sequence.job.prompt.len() && sequence.job.request.reuse != Reuse::Nothing;
        let Some(page) = page.filter(|&it| (is_stop || is_answering) && slots.find(it).is_none())
        else {
            return;
        };
        if !is_stop && let Some(earlier) = self.latest.replace(page) {
            slots.discard(earlier);
        }
        if let Some(next) = slots.take() {
            slots.publish(std::mem::replace(&mut self.target, next), page);
        }
    }

    pub fn release(self, slots: &mut Slots) {
        self.source
            .filter(|&it| it != self.target)
            .into_iter()
            .chain([self.target])
            .for_each(|it| slots.release(it));
    }
}
