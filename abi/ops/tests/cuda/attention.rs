//! Attention over strided keys.

use aotload_ops::cuda::attention::{Entry, Options, fused};

use super::*;

const ENTRIES: [Entry; 3] = [Entry::Cudnn, Entry::Flash, Entry::Efficient { wants_log_sums: true }];

/// The weights of these scores, and the logarithm of their sum.
pub fn softmax(scores: &[f64]) -> (Vec<f64>, f64) {
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|it| (it - top).exp()).sum();
    (
        scores.iter().map(|it| (it - top).exp() / total.max(f64::MIN_POSITIVE)).collect(),
        top + total.ln(),
    )
}

/// It may hide keys at random, whole rows, or all keys from some point on.
fn mask(make: &mut Maker, dtype: DType, full: [usize; 4]) -> Known {
    let sizes = Vec::from_iter(
        full[make.one_of(&[0, 0, 2])..3].iter().map(|&it| make.one_of(&[it, it, 1])),
    );
    let sizes = [sizes, vec![full[3]]].concat();
    // transformers hides with the lowest number, so that a hidden row weighs all keys alike.
    let lowest = if dtype == DType::F16 { f64::NEG_INFINITY } else { -3e38 };
    let hidden = make.one_of(&[f64::NEG_INFINITY, f64::NEG_INFINITY, lowest]);
    let (strides, mut at, mut seen) = (make.strides(&sizes), 0, 0);
    let Known { tensor, .. } = make.laid_out(dtype, &sizes, strides, |rng| {
        if at % full[3] == 0 {
            seen = [0, full[3], rng.random_range(0..=full[3]), full[3] / 3][rng.random_range(0..4)];
        }
        at += 1;
        if (at - 1) % full[3] < seen && rng.random_bool(0.8) {
            rng.random_range(-2.0..2.0)
        } else {
            hidden
        }
    });
    Known { values: values(&tensor.expand(&full).unwrap()), tensor }
}

pub fn check(make: &mut Maker) {
    let (batches, kv_heads, group) =
        (make.up_to(2), make.up_to(2), make.one_of(&[1, 1, 2, 3, 4, 5]));
    let queries = make.one_of(&[1, 1, 2, 3, 7, 37]);
    let keys = make.one_of(&[1, 5, 37, 128, 129, 300, if queries == 1 { 900 } else { 0 }]);
    let width = make.one_of(&[8, 16, 24, 64, 5, 12, if keys * queries < 300 { 512 } else { 8 }]);
    let value_width =
        make.one_of(&[width, width, width, 8, 19, 136, if keys < 40 { 520 } else { 1 }]);
    check_sizes(make, [batches, kv_heads, group, queries, keys, width, value_width]);
}

fn check_sizes(make: &mut Maker, sizes: [usize; 7]) {
    let [batches, kv_heads, group, queries, keys, width, value_width] = sizes;
    let (dtype, entry, heads) = (make.one_of(&FLOATS), make.one_of(&ENTRIES), kv_heads * group);
    let value_heads = make.one_of(&[kv_heads, kv_heads, kv_heads, kv_heads, heads]);
    let q = make.random(dtype, &[batches, heads, queries, width]);
    let mut k = make.random(dtype, &[batches, kv_heads, keys, width]);
    let v = make.random(dtype, &[batches, value_heads, keys, value_width]);
    if make.one_in(8) {
        let tensor = k.tensor.narrow(1, 0, 1).unwrap().expand(k.tensor.sizes()).unwrap();
        k = Known { values: values(&tensor), tensor };
    }
    let full = [batches, heads, queries, keys];
    let mask = (keys > 0 && make.one_in(2)).then(|| mask(make, dtype, full));
    let (is_causal, scale) = (make.one_in(3), make.one_of(&[None, Some(0.7)]));
    // Small tiles send small cases to cuBLAS.
    let tile_bytes = make.one_of(&[make.cx.tile_bytes, heads * keys * 8 * 33usize.div_ceil(group)]);

    let options =
        Options { mask: mask.as_ref().map(|it| &it.tensor), dropout: 0.0, is_causal, scale };
    let cx = Context { tile_bytes, ..make.cx };
    let [output, log_sums] = fused(cx, entry, [&q.tensor, &k.tensor, &v.tensor], &options).unwrap();

    let (mut expected, mut expected_sums) = (Vec::new(), Vec::new());
    for [b, h, i] in indices([batches, heads, queries]) {
        let score = |j: usize| {
            let is_later = if entry == Entry::Flash { j + queries > i + keys } else { j > i };
            let dot: f64 =
                (0..width).map(|d| q.at([b, h, i, d]) * k.at([b, h / group, j, d])).sum();
            let bias = mask
                .as_ref()
                .map_or(0.0, |it| it.values[((b * heads + h) * queries + i) * keys + j]);
            if is_causal && is_later {
                f64::NEG_INFINITY
            } else {
                dot * scale.unwrap_or((width as f64).powf(-0.5)) + bias
            }
        };
        let (weights, log_sum) = softmax(&Vec::from_iter((0..keys).map(score)));
        let value = |j, d| v.at([b, h / (heads / value_heads), j, d]);
        expected.extend(
            (0..value_width).map(|d| (0..keys).map(|j| weights[j] * value(j, d)).sum::<f64>()),
        );
        expected_sums.push(log_sum);
    }
    assert_close(&output, &expected, dtype);
    assert_close(&log_sums.narrow(2, 0, queries).unwrap(), &expected_sums, DType::F32);
}

#[test]
fn any_shapes_strides_and_masks_give_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| {
        with_seeds(gpu, 150, check);
        assert!(report().count("cublasGemmStridedBatchedEx") > 10);
    });
}

/// Only with more tiles than splits does a block carry its softmax from one tile to the next.
#[test]
fn so_do_blocks_that_take_several_tiles_of_keys() {
    on_gpu(SANITIZED, |gpu| {
        with_seeds(gpu, 6, |make| check_sizes(make, [1, 1, 3, 1, 20_000, 8, 24]));
        with_seeds(gpu, 2, |make| check_sizes(make, [256, 2, 1, 1, 260, 2, 2]));
    });
}

#[test]
fn memory_does_not_grow_with_the_square_of_the_length() {
    on_gpu("--kernels skip", |gpu| {
        let peak = |len: usize| {
            let account = &Account::open();
            let cx = Context { tile_bytes: 256 << 10, ..Context::new(gpu, account) };
            let x =
                Context::new(gpu, Account::NONE).allocate(DType::Bf16, &[1, 1, len, 8]).unwrap();
            let options = Options { mask: None, dropout: 0.0, is_causal: true, scale: None };
            fused(cx, Entry::Flash, [&x; 3], &options).unwrap();
            account.peak()
        };
        for len in [1 << 10, 1 << 13] {
            assert!(peak(len) < (300 << 10) + 24 * len, "{len}: {}", peak(len));
        }
    });
}

#[test]
fn what_it_cannot_do_is_refused() {
    on_gpu("", |gpu| {
        let cx = Context::new(gpu, Account::NONE);
        let new = |dtype, heads| cx.allocate(dtype, &[1, heads, 3, 8]).unwrap();
        let (three, two, wide) = (new(DType::F16, 3), new(DType::F16, 2), new(DType::F64, 2));
        for (operands, dropout, phrase) in [
            ([&three, &two, &two], 0.0, "fit"),
            ([&wide; 3], 0.0, "float64"),
            ([&two; 3], 0.1, "libtorch"),
        ] {
            let options = Options { mask: None, dropout, is_causal: false, scale: None };
            let error = fused(cx, Entry::Cudnn, operands, &options).err().unwrap();
            assert!(error.to_string().contains(phrase), "{error}");
        }
    });
}
