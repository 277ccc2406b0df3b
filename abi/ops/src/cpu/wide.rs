//! Matmuls, convolution and attention in the types that the `f32` kernels would round: `f64`,
//! complex numbers and integers.

use aotload_kernels::{self as kernels, Axis, DoubleMatrix};
use aotload_tensor::{DType, Dims, Error, Number, Tensor, offsets, row_major};

use super::{Context, mismatch};

/// `alpha * left × right + beta * addend` as a new row-major tensor, for matrices or batches of them.
pub fn matmul(
    cx: Context,
    dtype: DType,
    [left, right]: [&Tensor; 2],
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<Tensor, Error> {
    let (&[ref batch @ .., rows, inner], &[ref right_batch @ .., right_inner, columns]) =
        (left.sizes(), right.sizes())
    else {
        return Err(mismatch(&[left, right]));
    };
    if (batch, inner) != (right_batch, right_inner) {
        return Err(mismatch(&[left, right]));
    }
    let sizes = Dims::from_iter(batch.iter().copied().chain([rows, columns]));
    let mut output = Tensor::zeros(dtype, &sizes, cx.account)?;
    if is_double(&output, [left, right], addend) {
        // SAFETY: the output is new.
        return unsafe { double_matmul(cx, &output, [left, right], alpha, addend) }
            .map(|()| output);
    }
    // As in torch, a term that counts for nothing is not read, so its NaNs do not spread.
    if let Some((beta, term)) = addend.filter(|(beta, _)| *beta != 0.0) {
        output = output
            .filled(term.expand(&sizes)?.numbers()?.map(|it| it.times(Number::of_scalar(beta))))?;
    }
    if output.numel() == 0 || inner == 0 {
        return Ok(output);
    }
    let rank = batch.len();
    let starts =
        offsets(batch, &left.strides()[..rank]).zip(offsets(batch, &right.strides()[..rank]));
    let [left_steps, right_steps] =
        [&left, &right].map(|it| [it.strides()[rank], it.strides()[rank + 1]]);
    let (lefts, rights, results) = (left.elements()?, right.elements()?, output.elements_mut()?);
    for (matrix, (left_start, right_start)) in starts.enumerate() {
        for (at, place) in (matrix * rows * columns..).take(rows * columns).enumerate() {
            let (row, column) = (
                left_start + at / columns * left_steps[0],
                right_start + at % columns * right_steps[1],
            );
            let term = |k: usize| {
                lefts.get(row + k * left_steps[1]).times(rights.get(column + k * right_steps[0]))
            };
            let sum = (0..inner).map(term).fold(Number::Int(0), Number::plus);
            results.set(place, results.get(place).plus(sum.times(Number::of_scalar(alpha))));
        }
    }
    Ok(output)
}

/// Whether [`double_matmul`] takes these: all are `f64` and not empty, and the output is row-major.
pub fn is_double(
    output: &Tensor,
    [left, right]: [&Tensor; 2],
    addend: Option<(f64, &Tensor)>,
) -> bool {
    let mut all = [output, left, right].into_iter().chain(addend.map(|(_, term)| term));
    all.all(|it| it.dtype() == DType::F64 && it.numel() > 0)
        && row_major(output.sizes()).is_ok_and(|strides| output.has_strides(&strides))
}

/// # Safety
/// Nothing else may use the elements of `output`, which includes the operands.
pub unsafe fn double_matmul(
    cx: Context,
    output: &Tensor,
    [left, right]: [&Tensor; 2],
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    fn matrices(tensor: &Tensor) -> Result<impl Iterator<Item = DoubleMatrix<'_>>, Error> {
        let (&[ref batch @ .., rows, cols], &[ref steps @ .., row_step, col_step]) =
            (tensor.sizes(), tensor.strides())
        else {
            return Err(mismatch(&[tensor]));
        };
        let (bytes, shape, strides) = (tensor.bytes()?, [rows, cols], [row_step, col_step]);
        Ok(offsets(batch, steps).map(move |start| DoubleMatrix {
            bytes: &bytes[8 * start..],
            shape,
            strides,
        }))
    }
    let [Some((batch, &[rows, columns])), Some((left_batch, _)), Some((right_batch, _))] =
        [output, left, right].map(|it| it.sizes().split_last_chunk())
    else {
        return Err(mismatch(&[left, right, output]));
    };
    if [left_batch, right_batch] != [batch; 2] {
        return Err(mismatch(&[left, right, output]));
    }
    let (beta, term) = addend.filter(|(beta, _)| *beta != 0.0).unzip();
    let term = term.map(|it| it.expand(output.sizes())).transpose()?;
    let mut terms = term.as_ref().map(matrices).transpose()?;
    // SAFETY: the caller's promise.
    let results = unsafe { output.bytes_in_place() }?.chunks_mut(8 * rows * columns);
    for (results, (left, right)) in results.zip(matrices(left)?.zip(matrices(right)?)) {
        let addend = beta.zip(terms.as_mut().and_then(Iterator::next));
        cx.run(|cpu| kernels::double_matmul(cpu, [left, right], alpha, addend, results))?;
    }
    Ok(())
}

/// `image` is `[batch, group, position, channel]`, `weights` `[group, row, tap × channel]` and `bias`
/// `[group, 1, row]`. `target` is laid out like the image.
///
/// # Safety
/// Nothing else may use the elements of `target`.
pub unsafe fn convolution(
    cx: Context,
    [image, weights]: [&Tensor; 2],
    bias: Option<&Tensor>,
    (axes, transposed): ([Axis; 3], bool),
    target: &Tensor,
) -> Result<(), Error> {
    /// Bounds the memory for the patches.
    const POSITIONS_AT_ONCE: usize = 256;
    let coordinates =
        |at: usize, [_, high, wide]: [usize; 3]| [at / (high * wide), at / wide % high, at % wide];
    let source_of = |position: usize, tap: usize| {
        let (position, tap) = (
            coordinates(position, axes.map(|it| it.output)),
            coordinates(tap, axes.map(|it| it.taps)),
        );
        (0..3).try_fold(0, |flat, at| {
            Some(flat * axes[at].input + axes[at].source(transposed, position[at], tap[at])?)
        })
    };
    let (taps, channels, positions) =
        (axes.iter().map(|it| it.taps).product::<usize>(), image.sizes()[3], target.sizes()[2]);
    for (batch, group) in (0..target.sizes()[0])
        .flat_map(|batch| (0..target.sizes()[1]).map(move |group| (batch, group)))
    {
        let (plane, results) =
            (image.select(0, batch)?.select(0, group)?, target.select(0, batch)?.select(0, group)?);
        let (values, steps) = (plane.elements()?, plane.strides());
        let (rows, bias) = (
            weights.select(0, group)?.permute([1, 0]),
            bias.map(|it| it.select(0, group)).transpose()?,
        );
        for first in (0..positions).step_by(POSITIONS_AT_ONCE) {
            let count = POSITIONS_AT_ONCE.min(positions - first);
            let sources = (0..count * taps).map(|at| source_of(first + at / taps, at % taps));
            let patch = |source: Option<usize>| {
                (0..channels).map(move |channel| {
                    source
                        .map_or(Number::Int(0), |it| values.get(it * steps[0] + channel * steps[1]))
                })
            };
            let patches = Tensor::zeros(image.dtype(), &[count, taps * channels], cx.account)?
                .filled(sources.flat_map(patch))?;
            let sums = matmul(
                cx,
                image.dtype(),
                [&patches, &rows],
                1.0,
                bias.as_ref().map(|it| (1.0, it)),
            )?;
            // SAFETY: the caller's promise.
            unsafe { results.narrow(0, first, count)?.copy_from(&sums, cx.account) }?;
        }
    }
    Ok(())
}

/// For `f64` tensors of `[batch, head, position, width]`. It fills `output`, and `log_sums` without the width.
///
/// # Safety
/// Nothing else may use the elements of those two.
pub unsafe fn attention(
    cx: Context,
    [queries, keys, values]: [&Tensor; 3],
    mask: Option<&Tensor>,
    (causal, scale): (bool, f64),
    [output, log_sums]: [&Tensor; 2],
) -> Result<(), Error> {
    /// Bounds the memory for the scores.
    const QUERIES_AT_ONCE: usize = 128;
    let (&[batches, heads, query_count, _], &[_, key_heads @ (1..), key_count, _]) =
        (queries.sizes(), keys.sizes())
    else {
        return Err(mismatch(&[queries, keys]));
    };
    let mask = mask.map(|it| it.expand(&[batches, heads, query_count, key_count])).transpose()?;
    for (batch, head) in (0..batches).flat_map(|batch| (0..heads).map(move |head| (batch, head))) {
        let shared = |tensor: &Tensor| tensor.select(0, batch)?.select(0, head * key_heads / heads);
        let (keys, values) = (shared(keys)?.permute([1, 0]), shared(values)?);
        for first in (0..query_count).step_by(QUERIES_AT_ONCE) {
            let count = QUERIES_AT_ONCE.min(query_count - first);
            let own =
                |tensor: &Tensor| tensor.select(0, batch)?.select(0, head)?.narrow(0, first, count);
            let mask = mask.as_ref().map(own).transpose()?;
            let mut scores = matmul(
                cx,
                DType::F64,
                [&own(queries)?, &keys],
                scale,
                mask.as_ref().map(|it| (1.0, it)),
            )?;
            let cells = scores.elements_mut()?;
            let softmax = |row: usize| {
                let seen = if causal { key_count.min(first + row + 1) } else { key_count };
                let score = |at: usize| {
                    if at < seen {
                        cells.get(row * key_count + at).float()
                    } else {
                        f64::NEG_INFINITY
                    }
                };
                // A row that is wholly masked gives zeros.
                let top = (0..seen).map(score).fold(f64::MIN, f64::max);
                let sum: f64 = (0..seen).map(|at| (score(at) - top).exp()).sum();
                let share = |at| if sum == 0.0 { 0.0 } else { (score(at) - top).exp() / sum };
                (0..key_count)
                    .for_each(|at| cells.set(row * key_count + at, Number::Float(share(at))));
                Number::Float(if sum == 0.0 { 0.0 } else { top + sum.ln() })
            };
            let logs =
                Tensor::zeros(DType::F64, &[count], cx.account)?.filled((0..count).map(softmax))?;
            // SAFETY: the caller's promise.
            unsafe {
                own(output)?.copy_from(
                    &matmul(cx, DType::F64, [&scores, &values], 1.0, None)?,
                    cx.account,
                )?;
                own(log_sums)?.copy_from(&logs, cx.account)?;
            }
        }
    }
    Ok(())
}
