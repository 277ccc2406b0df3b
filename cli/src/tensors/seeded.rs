//! Inputs that fit a model, for a user who has brought none.

use anyhow::Result;
use aotload::{Input, Model, Tensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::terminal::failure::with_help;

/// Floats lie between -1 and 1. Integers are 0 or 1, since they may be indices or a mask. Each
/// dynamic size is the least that is 2 or more.
pub fn inputs_for(model: &Model, seed: u64) -> Result<Vec<Tensor>> {
    if model.inputs().len() != model.input_names().len() {
        return Err(with_help(
            format!("{} does not tell what inputs it takes", model.path().display()),
            "give them with --inputs, or export it with torch 2.7 or later",
        ));
    }
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut tensor = |input: &Input| {
        let shape = Vec::from_iter(input.shape().iter().map(|it| 2.clamp(*it.start(), *it.end())));
        let dtype = input.dtype();
        Tensor::from_fn(dtype, &shape, || match dtype.is_inexact() {
            true => random.random_range(-1.0..1.0),
            false => random.random_range(0..2).into(),
        })
    };
    Ok(model.inputs().iter().map(&mut tensor).collect::<Result<_, _>>()?)
}
