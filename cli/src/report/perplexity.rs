//! What `perplexity` adds up, and reports.

use std::fmt;

use serde::Serialize;

/// Sums over the tokens that have been scored.
#[derive(Default)]
pub struct Scores {
    tokens: usize,
    surprise: f64,
    /// If there is a model to compare with.
    comparison: Option<Comparison>,
}

#[derive(Default)]
struct Comparison {
    surprise: f64,
    divergence: f64,
    same_tops: usize,
}

#[derive(Serialize)]
pub struct PerplexityReport {
    tokens: usize,
    perplexity: f64,
    against_perplexity: Option<f64>,
    kl_divergence: Option<f64>,
    same_top: Option<f64>,
}

fn surprise_at(token: u32, logprobs: &[f32]) -> f64 {
    logprobs.get(token as usize).map_or(f64::INFINITY, |&it| -f64::from(it))
}

fn likeliest(logprobs: &[f32]) -> Option<usize> {
    (0..logprobs.len()).reduce(|best, at| if logprobs[at] > logprobs[best] { at } else { best })
}

impl Scores {
    /// Both have the logprobs of the whole vocabulary in the place of `token`.
    pub fn add(&mut self, token: u32, ours: &[f32], theirs: Option<&[f32]>) {
        self.tokens += 1;
        self.surprise += surprise_at(token, ours);
        let Some(theirs) = theirs else { return };
        let comparison = self.comparison.get_or_insert_default();
        comparison.surprise += surprise_at(token, theirs);
        let possible = theirs.iter().zip(ours).filter(|(theirs, _)| theirs.is_finite());
        comparison.divergence +=
            possible.map(|(theirs, ours)| f64::from(theirs.exp() * (theirs - ours))).sum::<f64>();
        comparison.same_tops += usize::from(likeliest(ours) == likeliest(theirs));
    }

    pub fn report(&self) -> PerplexityReport {
        let (count, comparison) = (self.tokens as f64, self.comparison.as_ref());
        PerplexityReport {
            tokens: self.tokens,
            perplexity: (self.surprise / count).exp(),
            against_perplexity: comparison.map(|it| (it.surprise / count).exp()),
            kl_divergence: comparison.map(|it| (it.divergence / count).max(0.0)),
            same_top: comparison.map(|it| it.same_tops as f64 / count),
        }
    }
}

impl fmt::Display for PerplexityReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "tokens         {}\nperplexity     {:.3}", self.tokens, self.perplexity)?;
        if let (Some(other), Some(divergence), Some(same)) =
            (self.against_perplexity, self.kl_divergence, self.same_top)
        {
            write!(out, ", against {other:.3}\nKL divergence  {divergence:.4}")?;
            write!(out, "\nsame top       {:.1}% of tokens", 100.0 * same)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_is_from_the_other_model() {
        let mut scores = Scores::default();
        scores.add(0, &[0.25f32, 0.75].map(f32::ln), Some(&[0.0, f32::NEG_INFINITY]));
        let PerplexityReport { perplexity, against_perplexity, kl_divergence, same_top, .. } =
            scores.report();
        assert!(
            (perplexity - 4.0).abs() < 1e-5 && (kl_divergence.unwrap() - 4f64.ln()).abs() < 1e-6
        );
        assert_eq!((against_perplexity, same_top), (Some(1.0), Some(0.0)));
    }
}
