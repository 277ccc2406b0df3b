//! Attention over pages.

use aotload_ops::Paging;
use aotload_ops::cuda::decoder::attention;

use super::attention::softmax;
use super::*;

/// Feeds a few sequences in turns of any length, through one layer of a cache that starts as NaN.
pub fn check(make: &mut Maker) {
    let (dtype, kv_heads, group) = (make.one_of(&FLOATS), make.up_to(2), make.one_of(&[1, 3, 5]));
    let (heads, widths) = (kv_heads * group, [(); 2].map(|()| make.one_of(&[8, 16, 6])));
    let lens = Vec::from_iter((0..make.up_to(3)).map(|_| make.one_of(&[1, 16, 17, 40, 150])));
    let (offset, window, soft_cap) =
        (make.one_of(&[0, 8, 3]), make.one_of(&[0, 0, 9, 131]), make.one_of(&[0.0, 0.8]));
    let (table_width, pages) = (10, 10 * lens.len());
    let mut table = Vec::from_iter(0..pages);
    table.shuffle(&mut make.rng);
    let page_table = &make.of_integers(DType::I32, &[lens.len(), table_width], table);
    let elements = offset + kv_heads * (widths[0] + widths[1]) + make.one_of(&[0, 8]);
    let cache = &make.cx.allocate(dtype, &[pages, 16, elements]).unwrap();
    let sinks = make.one_in(2).then(|| make.random(DType::F32, &[heads]));

    let cx = Context { tile_bytes: make.one_of(&[make.cx.tile_bytes, 40_000]), ..make.cx };

    // Each sequence's keys and values so far, as the cache rounds them.
    let mut past: Vec<Vec<[Vec<f64>; 2]>> = vec![Vec::new(); lens.len()];
    while past.iter().zip(&lens).any(|(seen, &len)| seen.len() < len) {
        let mut tokens = Vec::new();
        for (sequence, &len) in lens.iter().enumerate() {
            let new = (past[sequence].len()..len).take(make.one_of(&[1, 7, 139]));
            tokens.extend(new.map(|position| (sequence, position)));
        }
        let (count, earlier_gemms) = (tokens.len(), gemms());
        let q = make.random(DType::F32, &[count, heads, widths[0]]);
        let new = widths.map(|width| make.random(DType::F32, &[count, kv_heads, width]));
        let paging = Paging {
            sinks: sinks.as_ref().map(|it| &it.tensor),
            sequences: &make.of_integers(DType::I32, &[count], tokens.iter().map(|it| it.0)),
            positions: &make.of_integers(DType::I32, &[count], tokens.iter().map(|it| it.1)),
            page_table,
            cache,
            offset,
            scale: 0.6,
            window,
            soft_cap,
        };
        // SAFETY: there is one stream.
        let output = unsafe { attention(cx, [&q.tensor, &new[0].tensor, &new[1].tensor], &paging) };

        let rounded = new.map(|it| it.tensor.to_dtype(dtype, Account::NONE).unwrap());
        let mut expected = Vec::new();
        for (token, &(sequence, position)) in tokens.iter().enumerate() {
            past[sequence].push(rounded.each_ref().map(|it| values(&it.select(0, token).unwrap())));
            let seen = &past[sequence]
                [if window == 0 { 0 } else { (position + 1).saturating_sub(window) }..];
            for head in 0..heads {
                let own = |part: usize, d: usize| head / group * widths[part] + d;
                let score = |[key, _]: &[Vec<f64>; 2]| {
                    let score = 0.6
                        * (0..widths[0])
                            .map(|d| q.at([token, head, d]) * key[own(0, d)])
                            .sum::<f64>();
                    if soft_cap == 0.0 { score } else { (score / soft_cap).tanh() * soft_cap }
                };
                let scores = seen.iter().map(score).chain(sinks.as_ref().map(|it| it.at([head])));
                let weights = softmax(&Vec::from_iter(scores)).0;
                let mixed = |d| {
                    seen.iter()
                        .zip(&weights)
                        .map(|(it, weight)| weight * it[1][own(1, d)])
                        .sum::<f64>()
                };
                expected.extend((0..widths[1]).map(mixed));
            }
        }
        assert_close(
            &output.unwrap(),
            &expected,
            if gemms() > earlier_gemms { dtype } else { DType::F32 },
        );
    }
}

#[test]
fn sequences_in_any_pages_give_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| {
        with_seeds(gpu, 40, check);
        assert!(gemms() > 100);
    });
}

fn assert_stopped_by_an_assert([position, sequence, page]: [isize; 3]) {
    inside(SANITIZED, || {
        let gpu = open_gpu();
        let make =
            &mut Maker { cx: Context::new(&gpu, Account::NONE), rng: SmallRng::seed_from_u64(0) };
        let x = make.random(DType::F32, &[1, 1, 8]).tensor;
        let one =
            |sizes: &[usize], value: isize| make.of_integers(DType::I32, sizes, [value as usize]);
        let paging = Paging {
            sinks: None,
            positions: &one(&[1], position),
            sequences: &one(&[1], sequence),
            page_table: &one(&[1, 1], page),
            cache: &make.cx.allocate(DType::F32, &[2, 16, 16]).unwrap(),
            offset: 0,
            scale: 1.0,
            window: 0,
            soft_cap: 0.0,
        };
        // SAFETY: there is one stream.
        let _ = unsafe { attention(make.cx, [&x; 3], &paging) };
        let error = gpu.finish().unwrap_err();
        assert!(error.to_string().contains("device-side assert"), "{error}");
    });
}

macro_rules! bad_indices {
    ($($name:ident: $indices:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_stopped_by_an_assert($indices);
        }
    )*};
}

bad_indices! {
    a_position_past_the_table_fails_an_assert: [16, 0, 0];
    a_negative_position_fails_an_assert: [-1, 0, 0];
    a_sequence_past_the_table_fails_an_assert: [0, 1, 0];
    a_page_past_the_cache_fails_an_assert: [0, 0, 2];
}

#[test]
fn decoding_writes_the_cache_and_attends_in_one_launch() {
    on_gpu("", |gpu| {
        let make = Maker { cx: Context::new(gpu, Account::NONE), rng: SmallRng::seed_from_u64(0) };
        let x = make.of_integers(DType::F32, &[3, 1, 8], 0..);
        let paging = Paging {
            sinks: None,
            positions: &make.of_integers(DType::I32, &[3], [0; 3]),
            sequences: &make.of_integers(DType::I32, &[3], 0..),
            page_table: &make.of_integers(DType::I32, &[3, 1], 0..),
            cache: &make.cx.allocate(DType::F32, &[3, 16, 16]).unwrap(),
            offset: 0,
            scale: 1.0,
            window: 0,
            soft_cap: 0.0,
        };
        // SAFETY: there is one stream.
        let output = unsafe { attention(make.cx, [&x; 3], &paging) }.unwrap();
        assert_eq!((values(&output), report().kernels), (values(&x), 1));
    });
}
