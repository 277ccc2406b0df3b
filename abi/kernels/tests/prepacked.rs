//! Convolutions on packed weights, in random layouts and on every instruction set, beside plain sums.

#[allow(dead_code, reason = "only its threads are needed")]
mod common;

use aotload_kernels::{
    Activation, Axis, Cpu, Element, Encoding, Finish, Float, Isa, Prepacked, prepacked_convolution,
};
use common::Threads;
use rand::prelude::*;

/// Small integers, which every type holds and sums exactly.
fn integers(rng: &mut StdRng, float: Float, len: usize) -> Vec<u8> {
    let most = if float == Float::I8 { 127 } else { 7 };
    let mut bytes = vec![0; len * float.size()];
    bytes
        .chunks_mut(float.size())
        .for_each(|it| float.write(rng.random_range(-most - 1..=most) as f32, it));
    bytes
}

fn axis(rng: &mut StdRng, transposed: bool) -> Axis {
    let [taps, stride, dilation] = [3, 2, 2].map(|most| rng.random_range(1..=most));
    let (reach, padding) = ((taps - 1) * dilation + 1, rng.random_range(0..taps));
    let input = reach + rng.random_range(0..6);
    let output = match transposed {
        true => (input - 1) * stride + reach - 2 * padding,
        false => (input + 2 * padding - reach) / stride + 1,
    };
    Axis { input, output, taps, stride, padding, dilation }
}

#[test]
fn any_blocks_give_the_plain_sums() {
    let plain =
        Vec::from_iter([Some(Isa::portable()), Isa::avx2(), Isa::avx512()].into_iter().flatten());
    let with_dots = plain.iter().map(|it| it.with_dot_products());
    let isas = Vec::from_iter(
        plain.iter().copied().chain(with_dots).chain([plain[0].with_modelled_dot_products()]),
    );
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (float, transposed) =
            ([Float::F32, Float::Bf16, Float::I8][seed as usize % 3], rng.random_ratio(1, 4));
        let axes = [Axis::ABSENT, axis(rng, transposed), axis(rng, transposed)];
        let [batches, groups, made, seen] = [2, 2, 90, 60].map(|most| rng.random_range(1..=most));
        let (block, word, taps) =
            (8 * rng.random_range(1..=8), 4 / float.size(), axes[1].taps * axes[2].taps);
        let tap_len = usize::next_multiple_of(seen, word) * block;
        let group_len = usize::div_ceil(made, block) * taps * tap_len;
        let list = |len, offset: &dyn Fn(usize) -> usize| Vec::from_iter((0..len).map(offset));
        let mut bytes = integers(rng, float, groups * group_len);
        // As oneDNN leaves them, the channels that only fill a word are zeros.
        let is_filler = |at: usize| at % tap_len / (block * word) * word + at % word >= seen;
        let fillers = bytes.chunks_mut(float.size()).enumerate().filter(|it| is_filler(it.0));
        fillers.for_each(|(_, it)| it.fill(0));
        let weights = Prepacked {
            bytes: &bytes,
            float,
            groups: &list(groups, &|it| it * group_len),
            outputs: &list(made, &|it| it / block * taps * tap_len + it % block * word),
            channels: &list(seen, &|it| it / word * block * word + it % word),
            taps: &list(taps, &|it| it * tap_len),
        };
        let image = integers(rng, float, batches * axes[1].input * axes[2].input * groups * seen);
        let (shift, padding) = if float == Float::I8 { (128.0, rng.random()) } else { (0.0, 0) };
        let read = |bytes: &[u8], at: usize| f64::from(float.read(&bytes[at * float.size()..]));
        let sum = |at: usize| {
            let (output, group, position) = (at % made, at / made % groups, at / made / groups);
            let (col, line) = (position % axes[2].output, position / axes[2].output);
            let term = |(tap, channel): (usize, usize)| {
                let row = axes[1].source(transposed, line % axes[1].output, tap / axes[2].taps);
                let source = row.zip(axes[2].source(transposed, col, tap % axes[2].taps));
                let value = source.map_or(f64::from(padding), |(row, col)| {
                    let position =
                        (line / axes[1].output * axes[1].input + row) * axes[2].input + col;
                    shift + read(&image, (position * groups + group) * seen + channel)
                });
                let Prepacked { groups, outputs, channels, taps, .. } = weights;
                value
                    * read(
                        weights.bytes,
                        groups[group] + outputs[output] + channels[channel] + taps[tap],
                    )
            };
            (0..taps * seen).map(|it| term((it / seen, it % seen))).sum::<f64>() as f32
        };
        let len = batches * axes[1].output * axes[2].output * groups * made;
        let expected = Vec::from_iter((0..len).flat_map(|at| (sum(at) + 0.0).to_le_bytes()));
        let finish = Finish {
            offsets: &vec![0; if float == Float::I8 { groups * made } else { 0 }],
            scales: &[],
            bias: &[],
            other: None,
            activation: Activation::Identity,
            encoding: Encoding::plain(Element::Signed(Float::F32)),
        };
        for &isa in &isas {
            let (cpu, mut output) =
                (Cpu { isa, pool: &Threads(rng.random_range(1..4)) }, vec![0xff; 4 * len]);
            let input = (&image[..], Element::Signed(float), padding);
            prepacked_convolution(cpu, input, weights, (axes, transposed), finish, &mut output)
                .unwrap();
            assert!(output == expected, "seed {seed} on {isa:?}");
        }
    }
}
