//! Matrices of eight and four bits a weight.

use aotload_kernels::{PackedMatrix, Packing};
use aotload_ops::cuda::decoder::{embedding, linear};
use aotload_ops::cuda::quantized::{int4_matmul, int8_matmul};

use super::*;

/// Few enough for each of our kernels, and enough for cuBLAS.
const ROWS: [usize; 7] = [0, 1, 1, 2, 9, 37, 65];

fn product(x: &Known, outputs: usize, weight: impl Fn([usize; 3]) -> f64) -> Vec<f64> {
    let &[rows, inputs] = x.tensor.sizes() else { panic!() };
    indices([rows, outputs])
        .map(|[r, o]| (0..inputs).map(|i| x.at([r, i]) * weight([r, o, i])).sum())
        .collect()
}

/// Small tiles cut small matrices into several.
fn with_any_tiles<'a>(make: &mut Maker<'a>) -> Context<'a> {
    Context { tile_bytes: make.one_of(&[make.cx.tile_bytes, 4000]), ..make.cx }
}

pub fn check_int8(make: &mut Maker) {
    let (dtype, rows) = (make.one_of(&FLOATS), make.one_of(&ROWS));
    let (outputs, inputs) = (make.one_of(&[1, 16, 37]), make.one_of(&[8, 13, 64, 520, 2104, 0]));
    let (x, scales) = (make.random(dtype, &[rows, inputs]), make.random(dtype, &[outputs]));
    let strides = make.strides(&[outputs, inputs]);
    let weights =
        make.laid_out(DType::I8, &[outputs, inputs], strides, |rng| rng.random::<i8>().into());
    let output =
        int8_matmul(with_any_tiles(make), &x.tensor, &weights.tensor, &scales.tensor).unwrap();
    assert_close(
        &output,
        &product(&x, outputs, |[_, o, i]| weights.at([o, i]) * scales.at([o])),
        dtype,
    );
}

fn check_int4(make: &mut Maker) {
    let (dtype, rows, words) = (make.one_of(&FLOATS), make.one_of(&ROWS), make.one_of(&[1, 2, 4]));
    let (outputs, group_len) = (8 * make.up_to(5), make.one_of(&[32, 64, 128, 256]));
    let inputs = group_len.max(32 * words) * make.one_of(&[1, 3, 9]);
    let x = make.random(dtype, &[rows, inputs]);
    let scales = make.random(DType::Bf16, &[inputs / group_len, outputs, 2]);
    let levels = Vec::from_iter((0..outputs * inputs).map(|_| make.up_to(16) - 1));
    // A lane's part of two 16 × 8 fragments of an `mma` instruction, with the even inputs first.
    let sizes = [outputs / 8, inputs / 32 / words, 32, words];
    let packed = indices(sizes).map(|[eight, tile, lane, word]| {
        let first = (8 * eight + lane / 4) * inputs + 32 * (tile * words + word) + 2 * (lane % 4);
        [0, 8, 16, 24, 1, 9, 17, 25].iter().rev().fold(0, |bits, at| bits << 4 | levels[first + at])
    });
    let weights = make.of_integers(DType::I32, &sizes, packed);
    let output =
        int4_matmul(with_any_tiles(make), &x.tensor, &weights, group_len, &scales.tensor).unwrap();
    let weight = |[_, o, i]: [usize; 3]| {
        (levels[o * inputs + i] as f64 - 8.0) * scales.at([i / group_len, o, 0])
            + scales.at([i / group_len, o, 1])
    };
    assert_close(&output, &product(&x, outputs, weight), dtype);
}

/// The CPU's reading of format 2 says what the bytes mean.
fn check_panels(make: &mut Maker) {
    let (dtype, rows) = (make.one_of(&FLOATS), make.one_of(&ROWS));
    let (packing, experts) = (make.one_of(&Packing::QUANTIZED), make.one_of(&[1, 1, 3]));
    let shape @ [outputs, inputs] =
        [make.one_of(&[5, 16usize, 41]), make.one_of(&[7, 32usize, 100, 2112])];
    let sizes = [experts, outputs.div_ceil(16), inputs.div_ceil(32), packing.block_bytes()];
    // The high byte of each scale keeps it between -2 and 2.
    let byte = |[.., at]: [usize; 4]| {
        make.rng.random::<u8>() & if at % 288 < 32 && at % 2 == 1 { 0xbf } else { 0xff }
    };
    let bytes = Vec::from_iter(indices(sizes).map(byte));
    let mut plain = vec![0.0; experts * outputs * inputs];
    for (at, row) in plain.chunks_mut(inputs).enumerate() {
        let expert = bytes.chunks(bytes.len() / experts).nth(at / outputs).unwrap();
        PackedMatrix::new(expert, packing, shape).unwrap().read_row(at % outputs, row).unwrap();
    }
    let all = make.upload(&Tensor::from_bytes(DType::U8, &sizes, &bytes).unwrap());
    let (x, first) = (make.random(dtype, &[rows, inputs]), all.select(0, 0).unwrap());
    let chosen = Vec::from_iter((0..rows).map(|_| make.up_to(experts) - 1));
    let choices = (experts > 1).then(|| make.of_integers(DType::I64, &[rows], chosen.clone()));
    let weights = if experts > 1 { &all } else { &first };
    let output =
        linear(with_any_tiles(make), &x.tensor, weights, choices.as_ref(), outputs).unwrap();
    let weight = |[r, o, i]: [usize; 3]| plain[(chosen[r] * outputs + o) * inputs + i].into();
    assert_close(
        &output,
        &product(&x, outputs, weight),
        if rows > 64 && experts == 1 { dtype } else { DType::F32 },
    );

    let wanted = Vec::from_iter((0..rows).map(|_| make.up_to(outputs) - 1));
    let found =
        embedding(make.cx, &first, &make.of_integers(DType::I64, &[rows], wanted.clone()), shape);
    let expected = wanted.iter().flat_map(|row| &plain[row * inputs..][..inputs]);
    assert_eq!(found.unwrap().to_f32().unwrap(), Vec::from_iter(expected.copied()));
}

#[test]
fn torchs_int8_gives_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| with_seeds(gpu, 80, check_int8));
}

#[test]
fn torchs_int4_gives_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| with_seeds(gpu, 50, check_int4));
}

#[test]
fn format_2s_panels_give_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| with_seeds(gpu, 60, check_panels));
}

#[test]
fn a_matrix_is_never_unpacked_as_a_whole() {
    on_gpu("--kernels skip", |gpu| {
        let (cx, account) = (Context::new(gpu, Account::NONE), &Account::open());
        for inputs in [256, 250] {
            let (x, scales) =
                (cx.allocate(DType::Bf16, &[9, inputs]), cx.allocate(DType::Bf16, &[2048]));
            let weights = cx.allocate(DType::I8, &[2048, inputs]).unwrap();
            int8_matmul(
                Context { gpu, account, tile_bytes: 64 << 10 },
                &x.unwrap(),
                &weights,
                &scales.unwrap(),
            )
            .unwrap();
        }
        assert!(account.peak() < (64 << 10) + 9 * 2048 * 2, "{}", account.peak());
    });
}

#[test]
fn a_token_past_the_table_fails_an_assert() {
    inside(SANITIZED, || {
        let gpu = open_gpu();
        let make = Maker { cx: Context::new(&gpu, Account::NONE), rng: SmallRng::seed_from_u64(0) };
        let table = make.cx.allocate(DType::U8, &[1, 1, 544]).unwrap();
        let _ = embedding(make.cx, &table, &make.of_integers(DType::I64, &[1], [5]), [5, 32]);
        assert!(gpu.finish().unwrap_err().to_string().contains("device-side assert"));
    });
}
