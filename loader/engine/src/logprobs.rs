//! How likely the model finds a token.

use crate::sampler::{keep_likeliest, largest};
use crate::{Error, Result};

/// From the model's own logits, before any temperature, penalty or mask.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token that stands in the text.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens in its place with theirs, in order.
    pub top: Vec<(u32, f32)>,
}

/// The logarithms of the probabilities that one row of logits gives.
pub(crate) struct Distribution {
    logprobs: Vec<f32>,
}

impl Distribution {
    pub fn of(logits: &[f32]) -> Result<Self> {
        let best = largest(logits);
        if !best.is_finite() {
            return Err(Error::LogitsNotFinite);
        }
        let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let log_total = total.ln() as f32;
        Ok(Self { logprobs: logits.iter().map(|logit| logit - best - log_total).collect() })
    }

    pub fn describe(&self, token: u32, alternatives: usize) -> Logprob {
        let mut top = Vec::new();
        if alternatives > 0 {
            keep_likeliest(&self.logprobs, alternatives, &mut top);
            top.shrink_to_fit();
        }
        // A table of embeddings can be longer than the logits.
        let logprob = self.logprobs.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        Logprob { token, logprob, top }
    }

    pub fn into_logprobs(self) -> Vec<f32> {
        self.logprobs
    }
}
