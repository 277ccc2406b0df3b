//! Picks the next token from logits: top-k, then temperature, then top-p.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, bail};
use clap::Args;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

/// The defaults are torchchat's.
#[derive(Args, Clone)]
#[command(next_help_heading = "Sampling")]
pub struct Sampling {
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8, value_parser = temperature, allow_negative_numbers = true)]
    temperature: f64,

    /// Sample among the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 200)]
    top_k: usize,

    /// Sample among the fewest likeliest tokens whose probabilities reach P
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = probability, allow_negative_numbers = true)]
    top_p: f64,

    /// Makes sampling repeatable [default: random, and reported]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("expected a number of 0 or more")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("expected a number from 0 to 1")
}

pub struct Sampler {
    sampling: Sampling,
    seed: u64,
    /// A named algorithm, so that a seed means the same in later releases.
    random: Xoshiro256PlusPlus,
    /// Tokens with their logits. Kept between steps for its allocation.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(sampling: &Sampling) -> Self {
        // 32 bits are short to type, and survive any JSON reader.
        let seed = sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { sampling: sampling.clone(), seed, random, candidates: Vec::new() }
    }

    pub fn greedy() -> Self {
        Self::new(&Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, seed: Some(0) })
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !best.is_finite() || logits.iter().fold(false, |found, logit| found | logit.is_nan()) {
            bail!(
                "the model's logits are not finite numbers; its weights may be damaged, or overflow their type"
            );
        }
        if temperature == 0.0 {
            // The first of equals, like `torch.argmax`.
            return Ok(logits.iter().take_while(|&&logit| logit != best).count() as u32);
        }
        self.keep_likeliest(logits, top_k);
        let weight = |&(_, logit): &(u32, f32)| (f64::from(logit - best) / temperature).exp();
        let running_totals: Vec<f64> = (self.candidates.iter().map(weight))
            .scan(0.0, |total, weight| {
                *total += weight;
                Some(*total)
            })
            .collect();
        let needed = top_p * running_totals[running_totals.len() - 1];
        let last = running_totals.partition_point(|&total| total < needed);
        let drawn = self.random.random::<f64>() * running_totals[last];
        Ok(self.candidates[running_totals[..last].partition_point(|&total| total <= drawn)].0)
    }

    /// Leaves the `top_k` likeliest in `candidates`, in order. Of equals, the lower id comes first.
    fn keep_likeliest(&mut self, logits: &[f32], top_k: usize) {
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits.iter().copied()));
        if (1..logits.len()).contains(&top_k) {
            self.candidates.select_nth_unstable_by(top_k, likelier);
            self.candidates.truncate(top_k);
        }
        self.candidates.sort_unstable_by(likelier);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(temperature: f64, top_k: usize, top_p: f64) -> Sampler {
        Sampler::new(&Sampling { temperature, top_k, top_p, seed: Some(7) })
    }

    #[track_caller]
    fn assert_draws(mut sampler: Sampler, weights: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0.0; 4];
        for _ in 0..DRAWS {
            counts[sampler.sample(&logits).unwrap() as usize] += 1.0 / DRAWS as f64;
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
    fn ties_go_to_the_lower_id() {
        let logits = [f32::NEG_INFINITY, 2.0, 2.0];
        assert_eq!(sampler(0.0, 0, 1.0).sample(&logits).unwrap(), 1);
        assert_eq!(sampler(1.0, 1, 1.0).sample(&logits).unwrap(), 1);
    }

    #[test]
    fn broken_logits_are_an_error() {
        for logits in [[1.0, f32::NAN], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            assert!(sampler(0.0, 0, 1.0).sample(&logits).is_err());
        }
    }
}
