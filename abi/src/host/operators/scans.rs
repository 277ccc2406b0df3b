//! Running sums and products, and histograms.

use super::{Lines, converted};
use crate::tensor::Number;
use crate::{DType, Error, Tensor};

/// Like torch, it accumulates `float32` in `f64`, and narrower floats in `f32`.
pub fn scan(
    tensor: &Tensor,
    dimension: i64,
    dtype: Option<&i32>,
    step: fn(Number, Number) -> Number,
) -> Result<Tensor, Error> {
    let is_real = tensor.dtype().float().is_some() || tensor.dtype() == DType::F64;
    let own = if is_real { tensor.dtype() } else { DType::I64 };
    let dtype = dtype.map_or(Ok(own), |&code| DType::from_code(code))?;
    let (tensor, output) = (converted(tensor, dtype)?, Tensor::zeros(dtype, tensor.sizes())?);
    let (values, results) = (tensor.elements()?, output.elements()?);
    let (sources, targets) = (Lines::of(&tensor, dimension)?, Lines::of(&output, dimension)?);
    let is_narrow = matches!(dtype, DType::Bf16 | DType::F16);
    for (sources, targets) in sources.each().zip(targets.each()) {
        let mut total = None;
        for (source, target) in sources.zip(targets) {
            let next = total.map_or(values.get(source), |total| step(total, values.get(source)));
            total = Some(if is_narrow { Number::Real((next.real() as f32).into()) } else { next });
            results.set(target, next);
        }
    }
    Ok(output)
}

/// Counts in `bins` equal parts of `low..=high`, or if those are equal, of the values' own range.
pub fn histogram(tensor: &Tensor, bins: usize, low: f64, high: f64) -> Result<Tensor, Error> {
    let own_range = || -> Result<_, Error> {
        let ends = tensor.numbers()?.map(|it| (it.real(), it.real()));
        Ok(ends.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1))).unwrap_or((low, high)))
    };
    let (low, high) = match if low == high { own_range()? } else { (low, high) } {
        (low, high) if low == high => (low - 1.0, high + 1.0),
        range => range,
    };
    let Some(last) = bins.checked_sub(1) else {
        return Err(Error::Invalid("there are no bins".into()));
    };
    let counts = Tensor::zeros(DType::I64, &[bins])?;
    let cells = counts.elements()?;
    for value in tensor.numbers()?.map(Number::real).filter(|it| (low..=high).contains(it)) {
        let bin = (((value - low) * bins as f64 / (high - low)) as usize).min(last);
        cells.set(bin, cells.get(bin).plus(Number::Whole(1)));
    }
    converted(&counts, tensor.dtype())
}
