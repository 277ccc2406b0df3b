//! Matmuls against sums in `f64`.

mod common;

use aotload_kernels::{Batch, BatchMut, Cpu, Error, Float, Isa, Layout, Matmul, Serial, matmul};
use common::{FLOATS, Operand, Threads};
use rand::prelude::*;

on_each_isa!(any_shape_type_and_layout);

fn any_shape_type_and_layout(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    for _ in 0..250 {
        // Sizes on both sides of every block and vector width.
        let m = *[0, 1, 1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 130].choose(rng).unwrap();
        let n = *[0, 1, 3, 7, 16, 65, 97, 200].choose(rng).unwrap();
        let k = *[0, 1, 7, 32, 75, 257, 530].choose(rng).unwrap();
        let [a, b] = if m * n * k < 50_000 { [rng.random_range(1..3), 3] } else { [1, 1] };
        let float = *FLOATS.choose(rng).unwrap();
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
        output.assert_holds(2e-7 * largest * (k + 4) as f64, |index @ [a, b, i, j]| {
            let sum: f64 = (0..k).map(|p| left.get([a, b, i, p]) * right.get([a, b, p, j])).sum();
            let scale = if is_quantized { scales.get(index) } else { 1.0 };
            f64::from(alpha) * scale * sum + f64::from(beta) * addend.get(index)
        });
    }
}

fn multiply(left: &Operand, addend: (f32, &Operand), output: &mut Operand) -> Result<(), Error> {
    let addend = Some((addend.0, addend.1.input()));
    let operands =
        Matmul { left: left.input(), right: left.input(), alpha: 1.0, scales: None, addend };
    matmul(Cpu { isa: Isa::best(), pool: &Serial }, operands, output.output())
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
