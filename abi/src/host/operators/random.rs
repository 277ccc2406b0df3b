//! The seeds from which an artifact's kernels draw their own random numbers.

use std::hash::{BuildHasher, RandomState};

use crate::tensor::Number;
use crate::{Error, Tensor};

/// Fills `output` from `low..high`. Each call differs, as in a torch that was given no seed.
pub fn integers(output: &Tensor, low: i64, high: i64) -> Result<(), Error> {
    if low >= high {
        return Err(Error::Invalid(format!("there is no number in {low}..{high}")));
    }
    let keys = RandomState::new();
    let draw = |at: u64| low.wrapping_add_unsigned(keys.hash_one(at) % low.abs_diff(high));
    output.fill((0..).map(draw).map(Number::Whole))
}
