//! Running sums and products, and histograms.

use aotload_tensor::{DType, Error, Number, Tensor};

use super::{Context, Lines};

/// Like torch, it accumulates `float32` in `f64`, and narrower floats in `f32`.
pub fn scan(
    cx: Context,
    tensor: &Tensor,
    dimension: i64,
    dtype: Option<DType>,
    step: fn(Number, Number) -> Number,
) -> Result<Tensor, Error> {
    let dtype =
        dtype.unwrap_or(if tensor.dtype().is_inexact() { tensor.dtype() } else { DType::I64 });
    let (tensor, mut output) =
        (tensor.to_dtype(dtype, cx.account)?, Tensor::zeros(dtype, tensor.sizes(), cx.account)?);
    let (sources, targets) = (Lines::of(&tensor, dimension)?, Lines::of(&output, dimension)?);
    let (values, results) = (tensor.elements()?, output.elements_mut()?);
    let is_narrow = matches!(dtype, DType::Bf16 | DType::F16);
    for (sources, targets) in sources.each().zip(targets.each()) {
        let mut total = None;
        for (source, target) in sources.zip(targets) {
            let next = total.map_or(values.get(source), |total| step(total, values.get(source)));
            total =
                Some(if is_narrow { Number::Float((next.float() as f32).into()) } else { next });
            results.set(target, next);
        }
    }
    Ok(output)
}

/// The running extreme and where it lies. Of equals the last wins, and NaN beats all.
pub fn running_extreme(
    cx: Context,
    tensor: &Tensor,
    dimension: i64,
    is_largest: bool,
) -> Result<[Tensor; 2], Error> {
    let mut values = Tensor::zeros(tensor.dtype(), tensor.sizes(), cx.account)?;
    let mut indices = Tensor::zeros(DType::I64, tensor.sizes(), cx.account)?;
    let (sources, targets) = (Lines::of(tensor, dimension)?, Lines::of(&values, dimension)?);
    let (from, to_values, to_indices) =
        (tensor.elements()?, values.elements_mut()?, indices.elements_mut()?);
    let merit = |it: Number| if is_largest || it.float().is_nan() { it.rank() } else { !it.rank() };
    for (sources, targets) in sources.each().zip(targets.each()) {
        let mut best = None;
        for (index, (source, target)) in (0..).zip(sources.zip(targets)) {
            let next = from.get(source);
            let &mut (value, index) = best
                .insert(best.filter(|&(it, _)| merit(it) > merit(next)).unwrap_or((next, index)));
            to_values.set(target, value);
            to_indices.set(target, Number::Int(index));
        }
    }
    Ok([values, indices])
}

/// The step of `logcumsumexp`.
pub fn log_add_exp(one: Number, other: Number) -> Number {
    let (low, high) = if one.float() < other.float() { (one, other) } else { (other, one) };
    match (low, high) {
        (Number::Complex(low), Number::Complex(high)) => {
            Number::Complex(high + ((low - high).exp() + 1.0).ln())
        }
        _ if low.float() == high.float() && high.float().is_infinite() => high,
        _ => Number::Float(high.float() + (low.float() - high.float()).exp().ln_1p()),
    }
}

/// Counts in `bins` equal parts of `low..=high`, or if those are equal, of the values' own range.
pub fn histogram(
    cx: Context,
    tensor: &Tensor,
    bins: usize,
    low: f64,
    high: f64,
) -> Result<Tensor, Error> {
    let own_range = || -> Result<_, Error> {
        let ends = tensor.numbers()?.map(|it| (it.float(), it.float()));
        Ok(ends.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1))).unwrap_or((low, high)))
    };
    let (low, high) = match if low == high { own_range()? } else { (low, high) } {
        (low, high) if low == high => (low - 1.0, high + 1.0),
        range => range,
    };
    let Some(last) = bins.checked_sub(1) else {
        return Err(Error::Invalid("there are no bins".into()));
    };
    let mut counts = Tensor::zeros(DType::I64, &[bins], cx.account)?;
    let cells = counts.elements_mut()?;
    for value in tensor.numbers()?.map(Number::float).filter(|it| (low..=high).contains(it)) {
        let bin = (((value - low) * bins as f64 / (high - low)) as usize).min(last);
        cells.set(bin, cells.get(bin).plus(Number::Int(1)));
    }
    counts.to_dtype(tensor.dtype(), cx.account)
}
