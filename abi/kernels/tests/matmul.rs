//! Matmuls against sums in `f64`.

mod common;

use aotload_kernels::{
    Batch, BatchMut, Cpu, Error, Float, Isa, Layout, Matmul, Serial, integer_matmul, matmul,
};
use common::{FLOATS, Operand, Threads};
use rand::prelude::*;

on_each_isa!(any_shape_type_and_layout, dot_products);
on_each_isa!(integers_are_exact, dot_products);

/// With several blocks of the depth, and of the columns.
const LARGE_SHAPES: [[usize; 3]; 5] =
    [[130, 50, 2101], [50, 130, 2101], [17, 800, 70], [400, 270, 9], [300, 112, 1500]];

fn integers_are_exact(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(4);
    let small =
        Vec::from_iter((0..40).map(|_| [40, 100, 70].map(|most| rng.random_range(0..most))));
    for [m, n, k] in small.into_iter().chain([[20, 200, 2101]]) {
        let [mut left, mut right] = [[m, k], [k, n]]
            .map(|[rows, cols]| Operand::random(rng, Float::I8, [1, 1, rows, cols]));
        // The extremes, which an instruction that saturates gets wrong.
        for step in 0..if m * n > 0 { k } else { 0 } {
            left.set([0, 0, 0, step], -128.0);
            right.set([0, 0, step, 0], if k % 2 == 0 { -128.0 } else { 127.0 });
        }
        let mut output = vec![0xff; 4 * m * n];
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        integer_matmul(cpu, [left.input(), right.input()], &mut output).unwrap();
        let product = left.times(&right, [0, 0]);
        let found = output.as_chunks().0.iter().map(|&it| f64::from(i32::from_le_bytes(it)));
        assert!(found.eq(product.concat()), "{m} x {k} x {n}");
    }
}

fn any_shape_type_and_layout(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    for case in 0..250 {
        // Sizes on both sides of every block and vector width.
        let m = *[0, 1, 1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 130].choose(rng).unwrap();
        let n = *[0, 1, 3, 7, 16, 65, 97, 200].choose(rng).unwrap();
        let k = *[0, 1, 7, 32, 75, 257, 530].choose(rng).unwrap();
        let [m, n, k] = *LARGE_SHAPES.get(case / 3).unwrap_or(&[m, n, k]);
        let [a, b] = if m * n * k < 50_000 { [rng.random_range(1..3), 3] } else { [1, 1] };
        let float = FLOATS[case % 3];
        let left = Operand::random(rng, float, [a, b, m, k]);
        let is_quantized = rng.random_ratio(1, 4);
        let right =
            Operand::random(rng, if is_quantized { Float::I8 } else { float }, [a, b, k, n]);
        let scales = Operand::random(rng, float, [1, 1, 1, n]);
        let addend_shape = [a, b, m, n].map(|size| if rng.random() { size } else { 1 });
        let addend = Operand::random(rng, float, addend_shape);
        let (alpha, beta) = *[(1.0, 0.0), (1.0, 1.0), (-0.5, 2.0)].choose(rng).unwrap();
        let mut output = Operand::random(rng, float, [a, b, m, n]);

        let terms = Some((beta, addend.input()));
        let operands = Matmul {
            left: left.input(),
            right: right.input(),
            alpha,
            scales: is_quantized.then(|| scales.input()),
            addend: terms,
        };
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        matmul(cpu, operands, output.output()).unwrap();

        let largest = if is_quantized { 128.0 } else { 1.0 };
        let products = Vec::from_iter((0..a * b).map(|it| left.times(&right, [it / b, it % b])));
        output.assert_holds(2e-7 * largest * (k + 4) as f64, |index @ [batch, head, i, j]| {
            let sum = products[batch * b + head][i][j];
            let scale = if is_quantized { scales.get(index) } else { 1.0 };
            f64::from(alpha) * scale * sum + f64::from(beta) * addend.get(index)
        });
    }
}

fn multiply(left: &Operand, addend: (f32, &Operand), output: &mut Operand) -> Result<(), Error> {
    let addend = Some((addend.0, addend.1.input()));
    let operands =
        Matmul { left: left.input(), right: left.input(), alpha: 1.0, scales: None, addend };
    matmul(Cpu { isa: Isa::best().unwrap(), pool: &Serial }, operands, output.output())
}

#[test]
fn a_beta_of_zero_hides_nan() {
    let rng = &mut StdRng::seed_from_u64(2);
    let [mut x, mut addend, mut output] =
        [(); 3].map(|()| Operand::random(rng, Float::F32, [1; 4]));
    x.set([0; 4], 3.0);
    addend.set([0; 4], f32::NAN);
    multiply(&x, (0.0, &addend), &mut output).unwrap();
    assert_eq!(output.get([0; 4]), 9.0);
}

#[test]
fn shapes_that_disagree_are_refused() {
    let rng = &mut StdRng::seed_from_u64(3);
    let [square, wide, mut output] =
        [2, 3, 2].map(|cols| Operand::random(rng, Float::F32, [1, 1, 2, cols]));
    assert!(matches!(multiply(&wide, (1.0, &square), &mut output), Err(Error::Shapes(_))));
    assert!(matches!(multiply(&square, (1.0, &wide), &mut output), Err(Error::Shapes(_))));
}

#[test]
fn unsound_layouts_are_refused() {
    let layout = |strides| Layout { float: Float::F32, shape: [1, 1, 2, 2], strides };
    for strides in [[0, 0, 3, 1], [0, 0, usize::MAX, 1]] {
        assert!(matches!(Batch::new(&[0; 16], layout(strides)), Err(Error::OutOfBounds { .. })));
    }
    for strides in [[0, 0, 1, 1], [0, 0, 2, 0]] {
        let refusal = BatchMut::new(&mut [0; 16], layout(strides)).err();
        assert!(matches!(refusal, Some(Error::OverlappingOutput(_))));
    }
}
