//! Picks the next token from logits: penalties, top-k, temperature, top-p and then min-p.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{Error, Result};

/// How tokens are to be picked. What is `None` comes from the model's `generation_config.json`. An
/// artifact that has none gets a temperature of 0.8 and a top-k of 200.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: Option<f64>,
    /// Keeps so many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest likeliest tokens whose probabilities reach this.
    pub top_p: Option<f64>,
    /// Keeps the tokens that are at least this many times as likely as the likeliest.
    pub min_p: Option<f64>,
    /// Above 1, makes every token of the text so far less likely.
    pub repetition_penalty: Option<f64>,
    /// Taken from a logit if its token has been generated.
    pub presence_penalty: f64,
    /// Taken from a logit for each time that its token has been generated.
    pub frequency_penalty: f64,
    /// Added to the logits of these tokens.
    pub biases: BTreeMap<u32, f32>,
    /// `None` draws one.
    pub seed: Option<u64>,
}

impl Sampling {
    /// The settings that are optional numbers, each with its name and the values that it can have.
    #[doc(hidden)]
    pub fn numbers(&mut self) -> [(&'static str, &mut Option<f64>, RangeInclusive<f64>); 4] {
        [
            ("temperature", &mut self.temperature, 0.0..=f64::MAX),
            ("top_p", &mut self.top_p, 0.0..=1.0),
            ("min_p", &mut self.min_p, 0.0..=1.0),
            ("repetition_penalty", &mut self.repetition_penalty, 0.01..=100.0),
        ]
    }

    /// With the settings of `other` for those that are `None`.
    pub fn or(mut self, other: &Self) -> Self {
        for ((_, own, _), (_, usual, _)) in self.numbers().into_iter().zip(other.clone().numbers())
        {
            *own = own.or(*usual);
        }
        Self { top_k: self.top_k.or(other.top_k), seed: self.seed.or(other.seed), ..self }
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        let numbers = self.numbers().map(|(name, value, range)| (name, *value, range));
        let penalties = [
            ("presence_penalty", Some(self.presence_penalty), -100.0..=100.0),
            ("frequency_penalty", Some(self.frequency_penalty), -100.0..=100.0),
        ];
        let biases = self
            .biases
            .values()
            .map(|&it| ("a bias", Some(it.into()), f64::NEG_INFINITY..=f64::MAX));
        match numbers
            .into_iter()
            .chain(penalties)
            .chain(biases)
            .find(|(_, it, range)| it.is_some_and(|it| !range.contains(&it)))
        {
            Some((name, Some(value), _)) => {
                Err(Error::InvalidRequest(format!("{name} cannot be {value}")))
            }
            _ => Ok(()),
        }
    }
}

/// 32 bits are short to type, and survive any JSON reader.
pub(crate) fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}

/// A [`Sampling`] with its random numbers. A setting that is `None` changes nothing.
pub(crate) struct Sampler {
    sampling: Sampling,
    /// A named algorithm, so that a seed means the same in later releases.
    random: Xoshiro256PlusPlus,
    /// Tokens with their logits. Kept between steps for its allocation.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(sampling: &Sampling, seed: u64) -> Self {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { sampling: sampling.clone(), random, candidates: Vec::new() }
    }

    /// `tokens` is the text so far, which starts with the prompt.
    pub fn penalize(&self, logits: &mut [f32], tokens: &[u32], prompt_len: usize) {
        let mut change = |token: u32, how: &dyn Fn(f32) -> f32| {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = how(*logit);
            }
        };
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.sampling;
        if let Some(factor) = repetition_penalty.filter(|&it| it != 1.0).map(|it| it as f32) {
            for &token in BTreeSet::from_iter(tokens) {
                change(token, &|logit| if logit < 0.0 { logit * factor } else { logit / factor });
            }
        }
        if (presence_penalty, frequency_penalty) != (0.0, 0.0) {
            let mut seen = BTreeSet::new();
            for &token in &tokens[prompt_len..] {
                let once = if seen.insert(token) { presence_penalty } else { 0.0 };
                change(token, &|logit| logit - (once + frequency_penalty) as f32);
            }
        }
        for (&token, bias) in &self.sampling.biases {
            change(token, &|logit| logit + bias);
        }
    }

    pub fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let (temperature, top_p) = (temperature.unwrap_or(1.0), top_p.unwrap_or(1.0));
        let best = largest(logits);
        if !best.is_finite() {
            return Err(Error::LogitsNotFinite);
        }
        if temperature == 0.0 {
            // The first of equals, like `torch.argmax`.
            return Ok(logits.iter().take_while(|&&logit| logit != best).count() as u32);
        }
        keep_likeliest(logits, top_k.unwrap_or(0), &mut self.candidates);
        let weight = |&(_, logit): &(u32, f32)| (f64::from(logit - best) / temperature).exp();
        let running_totals: Vec<f64> = (self.candidates.iter().map(weight))
            .scan(0.0, |total, weight| {
                *total += weight;
                Some(*total)
            })
            .collect();
        let needed = top_p * running_totals[running_totals.len() - 1];
        let likely = self.candidates.partition_point(|it| weight(it) >= min_p.unwrap_or(0.0));
        let last = running_totals.partition_point(|&total| total < needed).min(likely - 1);
        let drawn = self.random.random::<f64>() * running_totals[last];
        Ok(self.candidates[running_totals[..last].partition_point(|&total| total <= drawn)].0)
    }
}

/// Leaves the `top_k` likeliest in `candidates`, in order. Of equals, the lower id comes first.
pub(crate) fn keep_likeliest(logits: &[f32], top_k: usize, candidates: &mut Vec<(u32, f32)>) {
    let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    candidates.clear();
    // Each of `top_k` stretches has a logit this large, so no smaller one can be among them.
    let floor =
        logits.len().checked_div(top_k).filter(|&len| len > 0).map(|len| {
            logits.chunks_exact(len).take(top_k).map(largest).fold(f32::INFINITY, f32::min)
        });
    let floor = floor.unwrap_or(f32::NEG_INFINITY);
    candidates.extend((0..).zip(logits.iter().copied()).filter(|it| it.1 >= floor));
    if (1..candidates.len()).contains(&top_k) {
        candidates.select_nth_unstable_by(top_k, likelier);
        candidates.truncate(top_k);
    }
    candidates.sort_unstable_by(likelier);
}

/// NaN if one of them is. It works in lanes, which the compiler can vectorize.
pub(crate) fn largest(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a || b.is_nan() { b } else { a };
    let (vectors, tail) = values.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for vector in vectors {
        lanes = std::array::from_fn(|lane| larger(lanes[lane], vector[lane]));
    }
    lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(temperature: f64, top_k: usize, top_p: f64) -> Sampler {
        let (temperature, top_k, top_p) = (Some(temperature), Some(top_k), Some(top_p));
        Sampler::new(&Sampling { temperature, top_k, top_p, ..Sampling::default() }, 7)
    }

    #[track_caller]
    fn assert_draws(mut sampler: Sampler, weights: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0.0; 4];
        for _ in 0..DRAWS {
            counts[sampler.draw(&logits).unwrap() as usize] += 1.0 / DRAWS as f64;
        }
        let expected = weights.map(|weight| weight / weights.iter().sum::<f64>());
        for (found, expected) in counts.into_iter().zip(expected) {
            let allowed = if expected == 0.0 { 0.0 } else { 0.012 };
            assert!((found - expected).abs() <= allowed, "{counts:?} for {weights:?}");
        }
    }

    #[test]
    fn tokens_are_drawn_by_their_probabilities() {
        assert_draws(sampler(1.0, 0, 1.0), [1.0, 4.0, 2.0, 3.0]);
        assert_draws(sampler(1.0, 200, 1.0), [1.0, 4.0, 2.0, 3.0]);
    }

    #[test]
    fn half_the_temperature_squares_the_odds() {
        assert_draws(sampler(0.5, 0, 1.0), [1.0, 16.0, 4.0, 9.0]);
        assert_draws(sampler(1e-300, 0, 1.0), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_k_keeps_the_likeliest() {
        assert_draws(sampler(1.0, 2, 1.0), [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn top_p_keeps_the_token_that_crosses_it() {
        assert_draws(sampler(1.0, 0, 0.75), [0.0, 4.0, 2.0, 3.0]);
        assert_draws(sampler(1.0, 0, 0.0), [0.0, 1.0, 0.0, 0.0]);
        // It applies to what top-k leaves: 4 of 7 is past 0.55, and 4 of 10 is not.
        assert_draws(sampler(1.0, 2, 0.55), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn min_p_is_a_share_of_the_likeliest_after_the_temperature() {
        for (temperature, weights) in [(1.0, [0.0, 4.0, 2.0, 3.0]), (0.5, [0.0, 16.0, 0.0, 9.0])] {
            let mut sampler = sampler(temperature, 0, 1.0);
            sampler.sampling.min_p = Some(0.3);
            assert_draws(sampler, weights);
        }
    }

    #[test]
    fn repetition_counts_the_prompt_once_and_the_others_only_what_is_new() {
        let sampler = Sampler::new(
            &Sampling {
                repetition_penalty: Some(2.0),
                presence_penalty: 0.5,
                frequency_penalty: 0.25,
                biases: [(3, 9.0), (99, 1.0)].into(),
                ..Sampling::default()
            },
            0,
        );
        let mut logits = [4.0, -4.0, 4.0, 4.0];
        sampler.penalize(&mut logits, &[0, 0, 1, 2, 2], 3);
        assert_eq!(logits, [2.0, -8.0, 1.0, 13.0]);
    }

    #[test]
    fn ties_go_to_the_lower_id() {
        let logits = [f32::NEG_INFINITY, 2.0, 2.0];
        assert_eq!(sampler(0.0, 0, 1.0).draw(&logits).unwrap(), 1);
        assert_eq!(sampler(1.0, 1, 1.0).draw(&logits).unwrap(), 1);
    }

    #[test]
    fn broken_logits_are_an_error() {
        for logits in [[1.0, f32::NAN], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            assert!(sampler(0.0, 0, 1.0).draw(&logits).is_err());
        }
    }
}
