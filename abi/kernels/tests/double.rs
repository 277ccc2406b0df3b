//! Matmuls in `f64`, on numbers that `f32` cannot hold and whose sums are exact.

#[expect(dead_code, reason = "its operands are narrower")]
mod common;

use aotload_kernels::{Cpu, DoubleMatrix, Isa, double_matmul};
use common::Threads;
use rand::prelude::*;

on_each_isa!(any_shape_and_layout);

struct Doubles {
    /// After one byte, so that none is aligned.
    bytes: Vec<u8>,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl Doubles {
    fn random(rng: &mut StdRng, shape @ [rows, cols]: [usize; 2], most: i32) -> Self {
        let strides = *[[cols + 1, 1], [1, rows], [2 * cols, 2], [0, 1]].choose(rng).unwrap();
        let values = (0..2 * (rows + 1) * cols).map(|_| f64::from(rng.random_range(-most..most)));
        Self {
            bytes: [0].into_iter().chain(values.flat_map(f64::to_le_bytes)).collect(),
            shape,
            strides,
        }
    }

    fn matrix(&self) -> DoubleMatrix<'_> {
        DoubleMatrix { bytes: &self.bytes[1..], shape: self.shape, strides: self.strides }
    }

    fn get(&self, row: usize, col: usize) -> f64 {
        f64::from_le_bytes(
            self.bytes[1..].as_chunks().0[row * self.strides[0] + col * self.strides[1]],
        )
    }
}

fn any_shape_and_layout(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    let small = Vec::from_iter((0..60).map(|_| [30, 60, 40].map(|most| rng.random_range(1..most))));
    for [m, n, k] in small.into_iter().chain([[9, 72, 1100], [9, 401, 300]]) {
        let [left, right, addend] = [([m, k], 1 << 30), ([k, n], 99), ([m, n], 99)]
            .map(|(shape, most)| Doubles::random(rng, shape, most));
        let (alpha, beta) = *[(1.0, None), (0.5, None), (-2.0, Some(3.0))].choose(rng).unwrap();
        let mut output = vec![0xff; 8 * m * n];
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        let term = beta.map(|beta| (beta, addend.matrix()));
        double_matmul(cpu, [left.matrix(), right.matrix()], alpha, term, &mut output).unwrap();
        for (at, &found) in output.as_chunks().0.iter().enumerate() {
            let (row, col) = (at / n, at % n);
            let sum: f64 = (0..k).map(|step| left.get(row, step) * right.get(step, col)).sum();
            assert_eq!(
                f64::from_le_bytes(found),
                alpha * sum + beta.unwrap_or(0.0) * addend.get(row, col)
            );
        }
    }
}
