//! Attention against its definition in `f64`.

mod common;

use std::collections::HashMap;

use aotload_kernels::{Attention, Cpu, Float, Isa, attention};
use common::{FLOATS, Operand, Threads, indices};
use rand::prelude::*;

on_each_isa!(any_shape_mask_and_layout);

fn any_shape_mask_and_layout(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    for _ in 0..90 {
        let (batches, key_heads) = (rng.random_range(1..3), rng.random_range(1..3));
        let group = rng.random_range(1..3);
        let heads = key_heads * group;
        let query_count = *[1, 1, 3, 9, 70, 150].choose(rng).unwrap();
        let key_count = *[0, 1, 5, 40, 140, 600].choose(rng).unwrap();
        let width = *[3, 10, 16, 64].choose(rng).unwrap();
        let (causal, masked, scale) = (rng.random(), rng.random_ratio(2, 3), 0.7);
        let float = *FLOATS.choose(rng).unwrap();
        let [queries, mut output] =
            [(); 2].map(|()| Operand::random(rng, float, [batches, heads, query_count, width]));
        let [keys, values] =
            [(); 2].map(|()| Operand::random(rng, float, [batches, key_heads, key_count, width]));
        let [mask_batches, mask_heads, mask_rows] =
            [batches, heads, query_count].map(|size| if rng.random() { size } else { 1 });
        let mask_shape = [mask_batches, mask_heads, mask_rows, key_count];
        let mask = window_mask(rng, float, mask_shape);
        let row_shape = [batches, heads, query_count, 1];
        let mut log_sums = Operand::random(rng, Float::F32, row_shape);

        let problem = Attention {
            queries: queries.input(),
            keys: keys.input(),
            values: values.input(),
            mask: masked.then(|| mask.input()),
            causal,
            scale,
        };
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        attention(cpu, problem, output.output(), log_sums.output()).unwrap();

        let weight = |[b, h, i, _]: [usize; 4], j: usize| {
            let products =
                (0..width).map(|d| queries.get([b, h, i, d]) * keys.get([b, h / group, j, d]));
            let bias = if masked { mask.get([b, h, i, j]) } else { 0.0 };
            let score = f64::from(scale) * products.sum::<f64>() + bias;
            if causal && j > i { 0.0 } else { score.exp() }
        };
        let weights: HashMap<_, Vec<f64>> = indices(row_shape)
            .map(|row| (row, (0..key_count).map(|j| weight(row, j)).collect()))
            .collect();
        let denominator =
            |row| Some(weights[&row].iter().sum()).filter(|&sum| sum > 0.0).unwrap_or(1.0);
        log_sums.assert_holds(1e-5, |row| f64::ln(denominator(row)));
        output.assert_holds(1e-5, |[b, h, i, d]| {
            let row = [b, h, i, 0];
            let terms = weights[&row].iter().enumerate();
            terms.map(|(j, w)| w * values.get([b, h / group, j, d])).sum::<f64>() / denominator(row)
        });
    }
}

/// Random biases on a window of the keys, with holes, after some keys with none. The window may be empty.
fn window_mask(rng: &mut StdRng, float: Float, shape: [usize; 4]) -> Operand {
    let mut mask = Operand::random(rng, float, shape);
    let window = rng.random_range(0..=shape[3] / 2)..rng.random_range(0..=shape[3]);
    let unbiased = window.start..rng.random_range(0..=window.end);
    for index in indices(shape) {
        if unbiased.contains(&index[3]) {
            mask.set(index, 0.0);
        } else if !window.contains(&index[3]) || rng.random_ratio(1, 4) {
            mask.set(index, f32::NEG_INFINITY);
        }
    }
    mask
}
