//! The distinct values of a tensor, and how often each occurs.

use aotload_tensor::{DType, Error, Number, Tensor};

use super::{Context, mismatch, ordering, reshape};

/// The values, each element's place among them, and their counts. What is not `wanted` of those two
/// is empty. Unless it `sorts`, only neighbours are joined. As in torch, no NaN equals another.
pub fn unique(
    cx: Context,
    tensor: &Tensor,
    sorts: bool,
    wanted: [bool; 2],
) -> Result<[Tensor; 3], Error> {
    let (flat, count) = (reshape(cx, tensor, &[tensor.numel()])?, tensor.numel());
    let indices =
        || Tensor::zeros(DType::I64, &[count], cx.account)?.filled((0..).map(Number::Int));
    let [values, sources] =
        if sorts { ordering::sort(cx, &flat, 0, false)? } else { [flat, indices()?] };
    let cells = values.elements()?;
    let is_first = |&at: &usize| {
        at == 0
            || cells.get(at).rank() != cells.get(at - 1).rank()
            || cells.get(at).float().is_nan()
    };
    let starts = Vec::from_iter((0..count).filter(is_first).chain([count]));
    let list = |dtype, len| Tensor::zeros(dtype, &[len], cx.account);
    let distinct = list(tensor.dtype(), starts.len() - 1)?
        .filled(starts.windows(2).map(|run| cells.get(run[0])))?;
    let mut places =
        Tensor::zeros(DType::I64, if wanted[0] { tensor.sizes() } else { &[0] }, cx.account)?;
    let (from, to) = (sources.elements()?, places.elements_mut()?);
    for (place, run) in (0..).zip(starts.windows(2)).filter(|_| wanted[0]) {
        (run[0]..run[1]).for_each(|at| to.set(from.get(at).int() as usize, Number::Int(place)));
    }
    let counts = starts.windows(2).map(|run| Number::Int((run[1] - run[0]) as i64));
    Ok([
        distinct,
        places,
        list(DType::I64, if wanted[1] { starts.len() - 1 } else { 0 })?.filled(counts)?,
    ])
}

pub fn bincount(
    cx: Context,
    bins: &Tensor,
    weights: Option<&Tensor>,
    least_len: usize,
) -> Result<Tensor, Error> {
    if weights.is_some_and(|it| it.sizes() != bins.sizes()) {
        return Err(mismatch(&[bins, weights.unwrap_or(bins)]));
    }
    let len = bins
        .numbers()?
        .try_fold(least_len, |len, it| Some(len.max(usize::try_from(it.int()).ok()? + 1)));
    let len = len.ok_or_else(|| Error::Invalid("a bin is negative".into()))?;
    let dtype = match weights.filter(|it| it.numel() > 0).map(Tensor::dtype) {
        None => DType::I64,
        Some(DType::F32) => DType::F32,
        Some(_) => DType::F64,
    };
    let (mut counts, mut weights) =
        (Tensor::zeros(dtype, &[len], cx.account)?, weights.map(Tensor::numbers).transpose()?);
    let cells = counts.elements_mut()?;
    for bin in bins.numbers()?.map(|it| it.int() as usize) {
        cells.set(
            bin,
            cells
                .get(bin)
                .plus(weights.as_mut().and_then(Iterator::next).unwrap_or(Number::Int(1))),
        );
    }
    Ok(counts)
}
