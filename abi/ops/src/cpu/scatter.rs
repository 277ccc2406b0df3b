//! Scatters that reduce.

use aotload_tensor::{DType, Dims, Error, Number, Tensor, offsets, row_major, wrap};

use super::{Context, mismatch};

type Step = fn(Number, Number) -> Number;

fn step_of(reduction: &str) -> Result<Step, Error> {
    // Unlike `f64::max`, these keep NaN.
    Ok(match reduction {
        "sum" | "mean" => Number::plus,
        "replace" => |_, new| new,
        "prod" => Number::times,
        "amax" => {
            |old, new| old.combine(new, i64::max, |a, b| if a > b || a.is_nan() { a } else { b })
        }
        "amin" => {
            |old, new| old.combine(new, i64::min, |a, b| if a < b || a.is_nan() { a } else { b })
        }
        _ => return Err(Error::Unsupported(format!("a scatter that reduces by {reduction}"))),
    })
}

/// `output` is `tensor`, or takes its values first.
///
/// # Safety
/// No other thread may use the elements of `output`, and no slice of them may be alive.
pub unsafe fn scatter_reduce(
    cx: Context,
    output: &Tensor,
    tensor: &Tensor,
    dimension: i64,
    (index, source): (&Tensor, &Tensor),
    reduction: &str,
    includes_old: bool,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    unsafe { output.copy_from(tensor, cx.account) }?;
    if index.numel() == 0 {
        return Ok(());
    }
    let lift = |it: &Tensor| if it.sizes().is_empty() { it.expand(&[1]) } else { Ok(it.clone()) };
    let (output, index, source) = (&lift(output)?, &lift(index)?, &lift(source)?);
    let (sizes, along) = (index.sizes(), wrap(dimension, output.sizes().len(), "dimension")?);
    let covers = |whole: &Tensor, except| {
        let mut pairs = sizes.iter().zip(whole.sizes()).enumerate();
        whole.sizes().len() == sizes.len()
            && pairs.all(|(at, (part, all))| part <= all || Some(at) == except)
    };
    if !covers(output, Some(along)) || !covers(source, None) {
        return Err(mismatch(&[output, index, source]));
    }
    let needs_counts = reduction == "mean" || !includes_old;
    let mut counts =
        Tensor::zeros(DType::I64, if needs_counts { output.sizes() } else { &[] }, cx.account)?;
    let count_strides =
        if needs_counts { row_major(output.sizes())? } else { sizes.iter().map(|_| 0).collect() };
    let [across, counted] = [output.strides(), &count_strides].map(|strides| {
        Dims::from_iter(
            strides.iter().enumerate().map(|(at, &it)| if at == along { 0 } else { it }),
        )
    });

    let (step, tallies) = (step_of(reduction)?, counts.elements_mut()?);
    // SAFETY: the caller's promise.
    let results = unsafe { output.elements_in_place() }?;
    let source = source.reinterpret(sizes.into(), source.strides().into(), 0)?;
    let places = offsets(sizes, &across).zip(offsets(sizes, &counted));
    for ((at, tally), (index, value)) in places.zip(index.numbers()?.zip(source.numbers()?)) {
        let len = output.sizes()[along];
        let Some(index) = usize::try_from(index.int()).ok().filter(|&it| it < len) else {
            return Err(Error::Invalid(format!(
                "index {} is out of bounds for size {len}",
                index.int()
            )));
        };
        let (at, tally) =
            (at + index * output.strides()[along], tally + index * count_strides[along]);
        let is_first = !includes_old && tallies.get(tally).int() == 0;
        results.set(at, if is_first { value } else { step(results.get(at), value) });
        tallies.set(tally, tallies.get(tally).plus(Number::Int(1)));
    }
    if reduction == "mean" {
        for (at, count) in output.offsets().zip(counts.numbers()?) {
            let count = Number::Int((count.int() + i64::from(includes_old)).max(1));
            results.set(
                at,
                match results.get(at) {
                    Number::Complex(sum) => Number::Complex(sum / count.float()),
                    sum => sum.combine(count, i64::div_euclid, |sum, count| sum / count),
                },
            );
        }
    }
    Ok(())
}

/// [`scatter_reduce`] into a copy, with one index for each whole slice of `source`.
pub fn index_reduce(
    cx: Context,
    tensor: &Tensor,
    dimension: i64,
    (index, source): (&Tensor, &Tensor),
    reduction: &str,
    includes_old: bool,
) -> Result<Tensor, Error> {
    let (rank, step) = (source.sizes().len(), index.strides().first().copied().unwrap_or(0));
    let along = wrap(dimension, rank.max(1), "dimension")?;
    let strides = (0..rank).map(|at| if at == along { step } else { 0 }).collect();
    let index = index.reinterpret(source.sizes().into(), strides, 0)?;
    let output = Tensor::zeros(tensor.dtype(), tensor.sizes(), cx.account)?;
    // SAFETY: the output is new.
    unsafe {
        scatter_reduce(cx, &output, tensor, dimension, (&index, source), reduction, includes_old)
    }
    .map(|()| output)
}
