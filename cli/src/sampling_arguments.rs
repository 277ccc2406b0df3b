//! How tokens are to be picked, as flags say it.

use std::ops::RangeBounds;

use aotload_engine::Sampling;
use clap::Args;

/// The defaults are torchchat's.
#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArguments {
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8, value_parser = temperature, allow_negative_numbers = true)]
    temperature: f64,

    /// Sample among the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 200)]
    top_k: usize,

    /// Sample among the fewest likeliest tokens whose probabilities reach P
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = probability, allow_negative_numbers = true)]
    top_p: f64,

    /// Leave out tokens that are less than P times as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = probability, allow_negative_numbers = true)]
    min_p: f64,

    /// Above 1, makes every token of the text so far less likely
    #[arg(long, value_name = "R", default_value_t = 1.0, value_parser = penalty, allow_negative_numbers = true)]
    repetition_penalty: f64,

    /// Makes sampling repeatable [default: random, and reported]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArguments {
    pub fn sampling(&self) -> Sampling {
        let &Self { temperature, top_k, top_p, min_p, repetition_penalty, seed } = self;
        Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            ..Sampling::default()
        }
    }
}

fn number_within(range: impl RangeBounds<f64>, text: &str) -> Option<f64> {
    text.parse().ok().filter(|number| range.contains(number))
}

fn penalty(text: &str) -> Result<f64, &'static str> {
    number_within(0.01..=100.0, text).ok_or("expected a number from 0.01 to 100")
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    number_within(0.0..f64::INFINITY, text).ok_or("expected a number of 0 or more")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    number_within(0.0..=1.0, text).ok_or("expected a number from 0 to 1")
}
