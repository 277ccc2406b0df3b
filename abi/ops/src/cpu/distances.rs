//! Distances between the rows of two matrices.

use aotload_tensor::{Dims, Error, Number, Tensor, offsets};

use super::{Context, broadcast, mismatch};

/// In the `p`-norm, for batches that broadcast.
pub fn cdist(cx: Context, one: &Tensor, other: &Tensor, p: f64) -> Result<Tensor, Error> {
    let (&[ref batch @ .., rows, width], &[ref other_batch @ .., columns, other_width]) =
        (one.sizes(), other.sizes())
    else {
        return Err(mismatch(&[one, other]));
    };
    let batch = broadcast([batch, other_batch]);
    let with = |last: [usize; 2]| Dims::from_iter(batch.iter().copied().chain(last));
    if width != other_width {
        return Err(mismatch(&[one, other]));
    }
    let (one, other) = (one.expand(&with([rows, width]))?, other.expand(&with([columns, width]))?);
    let (sizes, rank) = (with([rows, columns]), batch.len());
    // Each one's rows, repeated along the other's.
    let [own_steps, other_steps] = [(&one, [1, 0]), (&other, [0, 1])].map(|(it, moves)| {
        Dims::from_iter(
            it.strides()[..rank].iter().copied().chain(moves.map(|by| by * it.strides()[rank])),
        )
    });
    let (values, other_values) = (one.elements()?, other.elements()?);
    let distance = |(start, other_start): (usize, usize)| {
        let gaps = (0..width).map(|at| {
            (values.get(start + at * one.strides()[rank + 1]).float()
                - other_values.get(other_start + at * other.strides()[rank + 1]).float())
            .abs()
        });
        Number::Float(match p {
            0.0 => gaps.filter(|&gap| gap != 0.0).count() as f64,
            1.0 => gaps.sum(),
            2.0 => gaps.map(|gap| gap * gap).sum::<f64>().sqrt(),
            f64::INFINITY => gaps.fold(0.0, f64::max),
            _ => gaps.map(|gap| gap.powf(p)).sum::<f64>().powf(p.recip()),
        })
    };
    let pairs = offsets(&sizes, &own_steps).zip(offsets(&sizes, &other_steps));
    Tensor::zeros(one.dtype(), &sizes, cx.account)?.filled(pairs.map(distance))
}
