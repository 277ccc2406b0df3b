//! Packed linear layers against `f64`, and a row's bits against those that it has alone.

#[expect(dead_code, reason = "these kernels take no strided operands")]
mod common;

use aotload_kernels::{Cpu, Error, Float, Isa, PackedMatrix, Packing, Rows, Serial};
use aotload_kernels::{expert_linear, linear};
use common::Threads;
use rand::prelude::*;

const PACKINGS: [Packing; 6] =
    [Packing::F32, Packing::F16, Packing::Bf16, Packing::Int8, Packing::Int4, Packing::Fp4];

/// Random weights, packed by the words of docs/export.md, and their values.
fn random_matrix(
    rng: &mut StdRng,
    packing: Packing,
    shape: [usize; 2],
) -> (Vec<u8>, Vec<Vec<f32>>) {
    let [outputs, inputs] = shape;
    let (mut bytes, mut values) = (vec![0; packing.matrix_bytes(shape)], vec![vec![]; outputs]);
    let put = |float: Float, value: f32, target: &mut [u8]| {
        float.write(value, target);
        float.read(target)
    };
    for (output, group) in
        (0..outputs).flat_map(|it| (0..inputs.div_ceil(32)).map(move |g| (it, g)))
    {
        let block = (output / 16 * inputs.div_ceil(32) + group) * packing.block_bytes();
        let (block, lane) = (&mut bytes[block..], output % 16);
        let mut scale = [0; 2];
        let factor = put(Float::F16, rng.random_range(-0.1..0.1), &mut scale);
        if Packing::QUANTIZED.contains(&packing) {
            block[2 * lane..][..2].copy_from_slice(&scale);
        }
        let later_factor = (packing == Packing::Fp4)
            .then(|| put(Float::F16, rng.random_range(-0.1..0.1), &mut block[288 + 2 * lane..]));
        for k in 0..(inputs - 32 * group).min(32) {
            let value = rng.random_range(-1.0..1.0);
            values[output].push(match packing {
                Packing::F32 => put(Float::F32, value, &mut block[4 * (16 * k + lane)..]),
                Packing::F16 => put(Float::F16, value, &mut block[2 * (16 * k + lane)..]),
                Packing::Bf16 => {
                    put(Float::Bf16, value, &mut block[64 * (k / 2) + 4 * lane + k % 2 * 2..])
                }
                Packing::Int8 => {
                    factor
                        * put(
                            Float::I8,
                            127.0 * value,
                            &mut block[32 + 64 * (k / 4) + 4 * lane + k % 4..],
                        )
                }
                Packing::Int4 | Packing::Fp4 => {
                    let nibble = rng.random_range(0..16u8);
                    block[32 + 64 * (k / 8) + 4 * lane + k % 4] |= nibble << (k % 8 / 4 * 4);
                    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(nibble % 8)];
                    let level = if nibble < 8 { 2.0 * size } else { -2.0 * size };
                    match later_factor {
                        None => factor * (f32::from(nibble) - 8.0),
                        Some(later) => [factor, later][k / 16] * level,
                    }
                }
            });
        }
    }
    (bytes, values)
}

/// The row as quantized weights get it.
fn rounded(row: &[f32]) -> Vec<f64> {
    let groups = row.chunks(32).flat_map(|group| {
        let largest = group.iter().fold(0f32, |most, it| most.max(it.abs()));
        group.iter().map(move |it| (it * (127.0 / largest)).round_ties_even() * largest / 127.0)
    });
    groups.map(|it| if it.is_nan() { 0.0 } else { it.into() }).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|it| it.to_bits()).collect()
}

fn layers_match(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(17);
    for case in 0..8 * PACKINGS.len() {
        let packing = PACKINGS[case % PACKINGS.len()];
        let [count, outputs, inputs] = match case / PACKINGS.len() {
            0 => [150, 20, 33],
            1 => [14, 70, 1500],
            // Enough rows to unpack the weights, and several chunks of those.
            2 => [71, 70, 2500],
            _ => [rng.random_range(1..14), rng.random_range(1..300), rng.random_range(1..100)],
        };
        let (bytes, weights) = random_matrix(rng, packing, [outputs, inputs]);
        let matrix = PackedMatrix::new(&bytes, packing, [outputs, inputs]).unwrap();
        let pitch = inputs + rng.random_range(0..3);
        let mut input = Vec::from_iter((0..count * pitch).map(|_| rng.random_range(-1.0..1.0)));
        // The largest sums of products, and a group with no scale.
        input[..inputs].fill(if (case / PACKINGS.len()).is_multiple_of(2) { 1.0 } else { 0.0 });
        let bias = Vec::from_iter((0..outputs).map(|it| it as f32 / 99.0));
        let (mut together, mut alone) = (vec![f32::NAN; count * outputs], vec![f32::NAN; outputs]);
        let rows = Rows::new(&input, [count, inputs], pitch).unwrap();
        linear(Cpu { isa, pool: &Threads(3) }, rows, matrix, Some(&bias), &mut together).unwrap();
        for (row, found) in input.chunks(pitch).zip(together.chunks(outputs)) {
            let one = Rows::new(row, [1, inputs], pitch).unwrap();
            linear(Cpu { isa, pool: &Serial }, one, matrix, Some(&bias), &mut alone).unwrap();
            assert_eq!(bits(found), bits(&alone), "{packing:?} {count} {outputs} {inputs}");
            let row = match packing {
                Packing::Int8 | Packing::Int4 | Packing::Fp4 => rounded(&row[..inputs]),
                Packing::Bf16 if isa.has_bf16() => {
                    row.iter().map(|&it| half::bf16::from_f32(it).into()).collect()
                }
                _ => row.iter().map(|&it| it.into()).collect(),
            };
            for ((&found, weights), &bias) in found.iter().zip(&weights).zip(&bias) {
                let terms = weights.iter().zip(&row).map(|(&a, b)| f64::from(a) * b);
                let error = terms.clone().sum::<f64>() + f64::from(bias) - f64::from(found);
                let slack = 1e-6 * (3.0 + terms.map(f64::abs).sum::<f64>());
                assert!(error.abs() < slack, "{error} in {packing:?} {count} {outputs} {inputs}");
            }
        }
        let mut embedding = vec![f32::NAN; inputs];
        matrix.read_row(outputs - 1, &mut embedding).unwrap();
        assert_eq!(embedding, weights[outputs - 1]);
        assert_eq!(
            matrix.read_row(outputs, &mut embedding),
            Err(Error::Index("row", outputs, outputs))
        );
    }
}
on_each_isa!(layers_match, dot_products);

#[test]
fn each_row_gets_its_own_expert() {
    let (rng, cpu) =
        (&mut StdRng::seed_from_u64(3), Cpu { isa: Isa::best().unwrap(), pool: &Threads(2) });
    for packing in PACKINGS {
        let bytes = Vec::from_iter((0..5).map(|_| random_matrix(rng, packing, [90, 64]).0));
        let experts = Vec::from_iter(
            bytes.iter().map(|it| PackedMatrix::new(it, packing, [90, 64]).unwrap()),
        );
        let input = Vec::from_iter((0..20 * 64).map(|_| rng.random_range(-1.0..1.0)));
        let mut chosen = Vec::from_iter((0..20).map(|_| rng.random_range(1..5)));
        let (rows, mut output) = (Rows::new(&input, [20, 64], 64).unwrap(), [0.0; 20 * 90]);
        expert_linear(cpu, rows, &experts, &chosen, &mut output).unwrap();
        for ((row, found), &expert) in input.chunks(64).zip(output.chunks(90)).zip(&chosen) {
            let mut alone = [0.0; 90];
            linear(cpu, Rows::new(row, [1, 64], 0).unwrap(), experts[expert], None, &mut alone)
                .unwrap();
            assert_eq!(bits(found), bits(&alone));
        }
        chosen[7] = 5;
        let outcome = expert_linear(cpu, rows, &experts, &chosen, &mut output);
        assert_eq!(outcome, Err(Error::Index("expert", 5, 5)));
    }
}

#[test]
fn an_input_that_is_no_number_is_not_rounded_to_one() {
    let (rng, cpu) =
        (&mut StdRng::seed_from_u64(4), Cpu { isa: Isa::best().unwrap(), pool: &Serial });
    for (packing, bad) in PACKINGS.into_iter().flat_map(|it| [(it, f32::NAN), (it, f32::INFINITY)])
    {
        let (bytes, mut input, mut output) =
            (random_matrix(rng, packing, [3, 32]).0, [0.5; 64], [0.0; 6]);
        input[9] = bad;
        let matrix = PackedMatrix::new(&bytes, packing, [3, 32]).unwrap();
        linear(cpu, Rows::new(&input, [2, 32], 32).unwrap(), matrix, None, &mut output).unwrap();
        assert_eq!(output.map(f32::is_finite), [false, false, false, true, true, true]);
    }
}
