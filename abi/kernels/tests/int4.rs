//! Matmuls with four-bit weights against sums in `f64`.

mod common;

use aotload_kernels::{Cpu, Int4Matmul, Int4Packing, Isa, int4_matmul};
use common::{FLOATS, Operand, Threads};
use rand::prelude::*;

on_each_isa!(both_packings_at_any_size);

fn nibble(weights: &[u8], block: usize, [k, n]: [usize; 2], [step, col]: [usize; 2]) -> u8 {
    let (first, within) = (col / block * block, col % block);
    let line = (n - first).min(block) / 2;
    let (byte, half) =
        if 2 * line == block { (within % line, within / line) } else { (within / 2, within % 2) };
    weights[first / 2 * k + step * line + byte] >> (4 * half) & 15
}

fn both_packings_at_any_size(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    for _ in 0..100 {
        let m = *[0, 1, 1, 2, 3, 4, 7, 13, 16, 29].choose(rng).unwrap();
        let n = *[0, 16, 22, 32, 48, 64, 112, 1040].choose(rng).unwrap();
        let (groups, group_len) = (rng.random_range(1..4), *[32, 128].choose(rng).unwrap());
        let packing = *[Int4Packing::Avx2, Int4Packing::Avx512].choose(rng).unwrap();
        let (k, float) = (groups * group_len, *FLOATS.choose(rng).unwrap());
        let left = Operand::random(rng, float, [1, 1, m, k]);
        let weights: Vec<u8> = (0..k * n / 2).map(|_| rng.random()).collect();
        let scales = Operand::random(rng, float, [1, 1, groups, 2 * n]);
        let mut output = Operand::random(rng, float, [1, 1, m, n]);

        let (weights, scales_and_zeros) = (&weights[..], scales.input());
        let operands = Int4Matmul { left: left.input(), weights, packing, scales_and_zeros };
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        int4_matmul(cpu, operands, output.output()).unwrap();

        output.assert_holds(1e-6 * k as f64, |[.., row, col]| {
            let term = |step: usize| {
                let [scale, zero] =
                    [0, 1].map(|it| scales.get([0, 0, step / group_len, 2 * col + it]));
                let nibble = nibble(weights, packing as usize, [k, n], [step, col]);
                left.get([0, 0, row, step]) * ((f64::from(nibble) - 8.0) * scale + zero)
            };
            (0..k).map(term).sum()
        });
    }
}
