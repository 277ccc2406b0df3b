//! Chooses how many guessed tokens a step checks, by what such rows have cost and are likely to gain.
//!
//! A row's bits do not depend on its batch, and each is sampled as it would be alone. So this
//! changes only how soon the tokens come.

use std::time::Duration;

use super::scheduler::Scheduler;

/// Of one step, beyond a row for each text.
const MOST_ROWS: usize = 31;
/// What a further row is taken to cost as a share of a step of one, until it has been measured.
const FIRST_ROW_SHARE: f64 = 0.2;
/// That guess counts like so many rows.
const FIRST_ROWS: f64 = 2.0;
const LEAST_PRICE: f64 = 0.02;
/// The chances and the prices are rough, so a row must promise this much more than it costs.
const MARGIN: f64 = 1.15;

/// Of steps with one number of texts.
#[derive(Clone, Copy, Default)]
struct Costs {
    /// The seconds of a step with no draft.
    plain: Option<f64>,
    /// Recent drafted rows, and what they took in tokens of plain steps.
    rows: f64,
    spent: f64,
}

#[derive(Default)]
pub(crate) struct Speculation {
    costs: Vec<Costs>,
    /// A step with drafts has failed, as for want of memory. That holds until no text is running.
    pub has_failed: bool,
}

impl Speculation {
    /// Adds drafts to a planned step in which every text is decoding, with at most `chunk` rows each.
    pub(super) fn draft(&mut self, scheduler: &mut Scheduler, chunk: usize) {
        let count = scheduler.running.len();
        let Some(Costs { plain: Some(_), rows, spent }) = self.costs.get(count) else { return };
        if self.has_failed || !scheduler.is_decoding() {
            return;
        }
        let first = FIRST_ROW_SHARE * count as f64 / (1.0 + FIRST_ROW_SHARE * (count as f64 - 1.0));
        let price = ((spent + first * FIRST_ROWS) / (rows + FIRST_ROWS)).max(LEAST_PRICE);
        let (mut gain, mut cost, mut left) = (count as f64, count as f64, MOST_ROWS.min(chunk - 1));
        for at in 0..count {
            let each = &mut scheduler.running[at];
            // A state cannot be rewound, so after a wrong guess the right ones are computed again.
            let (price, mut chance) = (if each.state.is_some() { 2.0 * price } else { price }, 1.0);
            let most = left.min(each.room_for_draft());
            let guesses = each.drafter.guesses(&each.sequence.tokens).take(most);
            let draft = Vec::from_iter(guesses.map_while(|(token, own_chance)| {
                chance *= own_chance;
                let pays = chance / price > MARGIN * gain / cost;
                pays.then(|| (gain, cost) = (gain + chance, cost + price)).map(|()| token)
            }));
            left -= draft.len();
            scheduler.add_draft(at, draft);
        }
    }

    /// Notes the time of a step in which `count` texts were decoding, with so many drafted rows.
    pub fn note(&mut self, count: usize, drafted: usize, time: Duration) {
        self.costs.resize(self.costs.len().max(count + 1), Costs::default());
        let (Costs { plain, rows, spent }, seconds) = (&mut self.costs[count], time.as_secs_f64());
        let usual = plain.get_or_insert(seconds);
        // A high price fades, or it would never be measured again.
        let retention = if drafted == 0 { 0.995 } else { 0.9 };
        (*rows, *spent) = (retention * *rows + drafted as f64, retention * *spent);
        if drafted == 0 {
            // One interrupted step says little.
            *usual += (seconds.min(1.5 * *usual) - *usual) / 4.0;
        } else {
            *spent += ((seconds / *usual - 1.0) * count as f64).clamp(0.0, drafted as f64);
        }
    }
}
