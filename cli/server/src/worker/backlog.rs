//! The texts that wait for an encoder, and which of them run next. It knows only their lengths.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

/// In a batch of several texts. With more, its tensors leave the caches.
const MOST_TOKENS: usize = 512;
/// A call costs about as much as this many tokens, so less padding is the cheaper choice.
const MOST_PADDING: usize = 24;

#[derive(Clone, Copy)]
pub struct Pending {
    pub len: usize,
    pub job: u64,
    /// Among its job's texts.
    pub index: usize,
}

pub struct Backlog {
    /// The longest first.
    texts: Vec<Pending>,
    /// Jobs take turns, so that neither a short one nor a long one waits for the others to end.
    turns: VecDeque<u64>,
    most_tokens: usize,
}

impl Backlog {
    pub fn new() -> Self {
        Self { texts: Vec::new(), turns: VecDeque::new(), most_tokens: MOST_TOKENS }
    }

    pub fn add(&mut self, job: u64, lens: impl Iterator<Item = usize>) {
        self.turns.push_back(job);
        self.put(lens.enumerate().map(|(index, len)| Pending { len, job, index }));
    }

    /// For a batch that had too little memory. Later ones are half as large, until no job is left.
    pub fn put_back(&mut self, batch: Vec<Pending>) {
        self.most_tokens = batch.iter().map(|it| it.len).sum::<usize>() / 2;
        self.put(batch);
    }

    fn put(&mut self, texts: impl IntoIterator<Item = Pending>) {
        self.texts.extend(texts);
        self.texts.sort_by_key(|it| Reverse(it.len));
    }

    /// Every job must be removed, once it has ended in any way.
    pub fn remove(&mut self, job: u64) {
        self.texts.retain(|it| it.job != job);
        self.turns.retain(|&it| it != job);
        if self.turns.is_empty() {
            self.most_tokens = MOST_TOKENS;
        }
    }

    pub fn take_batch(&mut self) -> Vec<Pending> {
        let Some(job) = self.turns.pop_front() else { return Vec::new() };
        self.turns.push_back(job);
        self.texts.drain(self.batch_with(job)).collect()
    }

    /// Cuts the texts into batches, and gives the first with a text of `job`.
    fn batch_with(&self, job: u64) -> Range<usize> {
        let (mut start, mut padding, mut has_job) = (0, 0, false);
        for (at, text) in self.texts.iter().enumerate() {
            let longest = self.texts[start].len;
            padding += longest - text.len;
            if at > start
                && (padding > MOST_PADDING || (at + 1 - start) * longest > self.most_tokens)
            {
                if has_job {
                    return start..at;
                }
                (start, padding) = (at, 0);
            }
            has_job |= text.job == job;
        }
        start..self.texts.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lens(backlog: &mut Backlog) -> Vec<usize> {
        backlog.take_batch().iter().map(|it| it.len).collect()
    }

    #[test]
    fn a_batch_has_a_text_of_the_next_job_and_little_padding() {
        let mut backlog = Backlog::new();
        for (job, lens) in (0..).zip([&[28, 100, 600, 40, 100][..], &[100], &[30], &[9]]) {
            backlog.add(job, lens.iter().copied());
        }
        assert_eq!(
            [(); 4].map(|()| lens(&mut backlog)),
            [&[600][..], &[100, 100, 100], &[40, 30, 28], &[9]]
        );
    }

    #[test]
    fn a_long_job_has_its_turns_while_short_ones_keep_coming() {
        let mut backlog = Backlog::new();
        backlog.add(0, [400; 5].into_iter());
        let step = |job| {
            backlog.add(job, [8].into_iter());
            let batch = backlog.take_batch();
            batch.iter().filter(|it| it.job > 0).for_each(|it| backlog.remove(it.job));
            batch.iter().filter(|it| it.job == 0).count()
        };
        assert_eq!((1..=15).map(step).sum::<usize>(), 5);
    }

    #[test]
    fn a_batch_that_is_put_back_comes_again_in_halves_until_no_job_is_left() {
        let mut backlog = Backlog::new();
        backlog.add(0, [50; 4].into_iter());
        let batch = backlog.take_batch();
        backlog.put_back(batch);
        assert_eq!([(); 2].map(|()| lens(&mut backlog)), [[50, 50]; 2]);
        backlog.remove(0);
        backlog.add(1, [50; 4].into_iter());
        assert_eq!(lens(&mut backlog), [50; 4]);
    }
}
