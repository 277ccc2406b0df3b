//! Convolutions against sums in `f64`.

mod common;

use aotload_kernels::{Axis, Convolution, Cpu, Filter, Isa, convolution};
use common::{FLOATS, Operand, Threads, indices};
use rand::prelude::*;

on_each_isa!(any_geometry, dot_products);

fn axis(rng: &mut StdRng, transposed: bool, longest: usize) -> Axis {
    let [taps, stride, dilation] = [4usize, 4, 3].map(|end| rng.random_range(1..end));
    let (reach, narrow) = (dilation * (taps - 1) + 1, rng.random_range(1..=longest));
    let padding = rng.random_range(0..reach.div_ceil(2));
    let wide = (narrow - 1) * stride + reach - 2 * padding;
    let (input, output) = if transposed { (narrow, wide) } else { (wide, narrow) };
    Axis { input, output, taps, stride, padding, dilation }
}

fn any_geometry(isa: Isa) {
    let rng = &mut StdRng::seed_from_u64(1);
    for _ in 0..150 {
        let filter =
            *[Filter::ChannelsLast, Filter::ChannelsFirst, Filter::Depthwise].choose(rng).unwrap();
        let (depthwise, is_signal) = (filter == Filter::Depthwise, filter == Filter::ChannelsFirst);
        let transposed = !is_signal && rng.random_ratio(1, 4);
        let rank = if is_signal { 1 } else { rng.random_range(1..4) };
        let longest = if rank == 1 { 70 } else { 7 };
        let axes = [2, 1, 0]
            .map(|it| if it < rank { axis(rng, transposed, longest) } else { Axis::ABSENT });
        let count = |of: fn(Axis) -> usize| axes.map(of).iter().product::<usize>();
        let (batches, channels) = (rng.random_range(0..3), *[1, 5, 19, 115].choose(rng).unwrap());
        let (groups, seen) = if depthwise {
            (1, 1)
        } else {
            (rng.random_range(1..3), *[1, 3, 17, 40].choose(rng).unwrap())
        };
        let float = *FLOATS.choose(rng).unwrap();
        let width = if depthwise { channels } else { seen };
        let input = Operand::random(rng, float, [batches, groups, count(|it| it.input), width]);
        let depth = count(|it| it.taps) * seen;
        let weights = Operand::random(rng, float, [1, groups, channels, depth]);
        let bias = Operand::random(rng, float, [1, groups, 1, channels]);
        let shape = [batches, groups, count(|it| it.output), channels];
        let mut output = Operand::random(rng, float, shape);

        let operands = Convolution {
            input: input.input(),
            weights: weights.input(),
            bias: Some(bias.input()),
            axes,
            transposed,
            filter,
        };
        let cpu = Cpu { isa, pool: &Threads(rng.random_range(1..4)) };
        convolution(cpu, operands, output.output()).unwrap();

        // Each tap joins a position on the narrow side with one on the wide side.
        let mut sources = vec![Vec::new(); shape[2]];
        let [a, b, c] = axes.map(|it| if transposed { it.input } else { it.output });
        for [_, a, b, c] in indices([1, a, b, c]) {
            for (tap, at) in indices([1, axes[0].taps, axes[1].taps, axes[2].taps]).enumerate() {
                let mut joined = axes.iter().zip([a, b, c]).zip(&at[1..]);
                let pair = joined.try_fold((0, 0), |(from, to), ((axis, narrow), tap)| {
                    let wide =
                        (narrow * axis.stride + tap * axis.dilation).checked_sub(axis.padding)?;
                    let (source, target) = if transposed { (narrow, wide) } else { (wide, narrow) };
                    (source < axis.input && target < axis.output)
                        .then_some((from * axis.input + source, to * axis.output + target))
                });
                pair.into_iter().for_each(|(from, to)| sources[to].push((from, tap)));
            }
        }
        output.assert_holds(2e-7 * (depth + 4) as f64, |index @ [batch, group, at, channel]| {
            let terms = sources[at].iter().flat_map(|&(from, tap)| {
                let (input, weights) = (&input, &weights);
                (0..seen).map(move |own| {
                    let weight =
                        if is_signal { own * axes[2].taps + tap } else { tap * seen + own };
                    input.get([batch, group, from, if depthwise { channel } else { own }])
                        * weights.get([0, group, channel, weight])
                })
            });
            terms.sum::<f64>() + bias.get(index)
        });
    }
}
