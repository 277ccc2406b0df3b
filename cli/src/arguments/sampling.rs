//! How tokens are to be picked, as flags say it.

use std::ops::RangeBounds;

use aotload_engine::Sampling;
use clap::Args;

#[derive(Args, Clone)]
#[command(
    next_help_heading = "Sampling (a package of `aotload export` has its defaults from the model's generation_config.json)"
)]
pub struct SamplingArguments {
    /// Higher is more varied; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f64>,

    /// Sample among the K likeliest tokens; 0 keeps all [default: 200]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Sample among the fewest likeliest tokens whose probabilities reach P [default: 1]
    #[arg(long, value_name = "P", value_parser = probability, allow_negative_numbers = true)]
    top_p: Option<f64>,

    /// Leave out tokens that are less than P times as likely as the likeliest [default: 0]
    #[arg(long, value_name = "P", value_parser = probability, allow_negative_numbers = true)]
    min_p: Option<f64>,

    /// Above 1, makes every token of the text so far less likely [default: 1]
    #[arg(long, value_name = "R", value_parser = penalty, allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,

    /// Makes sampling repeatable [default: random, and reported]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArguments {
    pub fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_k) = (self.temperature, self.top_k);
        (sampling.top_p, sampling.min_p) = (self.top_p, self.min_p);
        (sampling.repetition_penalty, sampling.seed) = (self.repetition_penalty, self.seed);
        sampling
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
