//! Sorting, and searching in what is sorted. Equal values keep their order.

use aotload_tensor::{DType, Dims, Error, Number, Tensor, row_major, wrap};

use super::{Context, Lines, mismatch, reshape};

/// The values, and their indices.
type Sorted = [Tensor; 2];

pub fn sort(
    cx: Context,
    tensor: &Tensor,
    dimension: i64,
    descending: bool,
) -> Result<Sorted, Error> {
    select(cx, tensor, dimension, descending, (tensor.sizes().into(), tensor.dense_strides()?))
}

pub fn top(
    cx: Context,
    tensor: &Tensor,
    count: usize,
    dimension: i64,
    largest: bool,
) -> Result<Sorted, Error> {
    let mut sizes = Dims::from(tensor.sizes());
    if let Some(size) = sizes.get_mut(wrap(dimension, tensor.sizes().len().max(1), "dimension")?) {
        if count > *size {
            return Err(Error::Invalid(format!("there are no top {count} of {size}")));
        }
        *size = count;
    }
    let strides = row_major(&sizes)?;
    select(cx, tensor, dimension, largest, (sizes, strides))
}

/// The `k`th smallest of each line, counted from 1.
pub fn kth(
    cx: Context,
    tensor: &Tensor,
    k: usize,
    dimension: i64,
    keeps_dimension: bool,
) -> Result<Sorted, Error> {
    let [values, indices] = top(cx, tensor, k, dimension, false)?;
    let last = |smallest: Tensor| match smallest.sizes().len() {
        0 => Ok(smallest),
        rank => {
            let (along, index) = (wrap(dimension, rank, "dimension")?, k.wrapping_sub(1));
            let last = if keeps_dimension {
                smallest.narrow(along, index, 1)
            } else {
                smallest.select(along, index)
            }?;
            last.copy_as(row_major(last.sizes())?, cx.account)
        }
    };
    Ok([last(values)?, last(indices)?])
}

/// Of all elements, and the lower of two in the middle.
pub fn median(cx: Context, tensor: &Tensor, ignores_nan: bool) -> Result<Tensor, Error> {
    let count = tensor.numbers()?.filter(|it| !it.float().is_nan()).count();
    if count == 0 || (count < tensor.numel() && !ignores_nan) {
        return Tensor::zeros(tensor.dtype(), &[], cx.account)?.filled([Number::Float(f64::NAN)]);
    }
    let [value, _] =
        kth(cx, &reshape(cx, tensor, &[tensor.numel()])?, count.div_ceil(2), 0, false)?;
    Ok(value)
}

/// Of each line, the lower of two in the middle, or else its first NaN.
pub fn medians(
    cx: Context,
    tensor: &Tensor,
    (dimension, keeps_dimension): (i64, bool),
    ignores_nan: bool,
) -> Result<Sorted, Error> {
    let [values, indices] = sort(cx, tensor, dimension, false)?;
    let (lines, mut sizes) = (Lines::of(&values, dimension)?, Dims::from(tensor.sizes()));
    if lines.len == 0 {
        return Err(Error::Invalid(format!("dimension {dimension} is empty")));
    } else if let Ok(along) = wrap(dimension, sizes.len(), "dimension") {
        sizes.remove(along);
        sizes.insert_many(along, keeps_dimension.then_some(1));
    }
    let cells = values.elements()?;
    let places = Vec::from_iter(lines.each().map(|offsets| {
        let offsets = Vec::from_iter(offsets);
        let count = offsets.partition_point(|&at| !cells.get(at).float().is_nan());
        offsets[if count < lines.len && !ignores_nan { count } else { count.saturating_sub(1) / 2 }]
    }));
    let picked = |all: &Tensor| {
        let cells = all.elements()?;
        Tensor::zeros(all.dtype(), &sizes, cx.account)?
            .filled(places.iter().map(|&at| cells.get(at)))
    };
    Ok([picked(&values)?, picked(&indices)?])
}

/// The first of each line in sorted order, as many as results of this layout hold.
fn select(
    cx: Context,
    tensor: &Tensor,
    dimension: i64,
    descending: bool,
    (sizes, strides): (Dims, Dims),
) -> Result<Sorted, Error> {
    if tensor.dtype().is_complex() {
        return Err(Error::Invalid("complex numbers have no order".into()));
    }
    let mut values = Tensor::allocate(tensor.dtype(), sizes.clone(), strides.clone(), cx.account)?;
    let mut indices = Tensor::allocate(DType::I64, sizes, strides, cx.account)?;
    let (sources, targets) = (Lines::of(tensor, dimension)?, Lines::of(&values, dimension)?);
    let (from, to_values, to_indices) =
        (tensor.elements()?, values.elements_mut()?, indices.elements_mut()?);
    let flip =
        if descending { u64::MAX } else { 0 } ^ u64::from(tensor.dtype() == DType::U64) << 63;
    let mut line = Vec::new();
    line.try_reserve_exact(sources.len).map_err(|_| Error::out_of_memory(sources.len))?;
    for (offsets, places) in sources.each().zip(targets.each()) {
        line.clear();
        line.extend(offsets.enumerate().map(|(index, at)| (from.get(at).rank() ^ flip, index, at)));
        if targets.len < line.len() {
            line.select_nth_unstable(targets.len);
            line.truncate(targets.len);
        }
        line.sort_unstable();
        for (&(_, index, at), place) in line.iter().zip(places) {
            to_values.set(place, from.get(at));
            to_indices.set(place, Number::Int(index as i64));
        }
    }
    Ok([values, indices])
}

/// Where each of `values` belongs in its line of `sorted`, or in the only one. `sorter` holds the
/// indices that sort each line, if it is not sorted itself.
pub fn search(
    cx: Context,
    sorted: &Tensor,
    values: &Tensor,
    gives_int32: bool,
    after_equals: bool,
    sorter: Option<&Tensor>,
) -> Result<Tensor, Error> {
    let per_line = match (sorted.sizes(), values.sizes()) {
        _ if sorter.is_some_and(|sorter| sorter.sizes() != sorted.sizes()) => None,
        ([_], _) => Some(values.numel()),
        ([lines @ .., _], [own @ .., len]) => (lines == own).then_some(*len),
        _ => None,
    };
    let per_line = per_line.ok_or_else(|| mismatch(&[sorted, values]))?;
    let mut output = Tensor::zeros(
        if gives_int32 { DType::I32 } else { DType::I64 },
        values.sizes(),
        cx.account,
    )?;
    let (bounds, results) = (sorted.elements()?, output.elements_mut()?);
    let mut order = sorter.map(Tensor::numbers).transpose()?;
    let (lines, mut values) = (Lines::of(sorted, -1)?, values.numbers()?.enumerate());
    for offsets in lines.each() {
        let mut line = Vec::from_iter(offsets.map(|at| bounds.get(at)));
        if let Some(order) = &mut order {
            let pick = |index: Number| Ok(line[wrap(index.int(), line.len(), "index")?]);
            line = order.take(line.len()).map(pick).collect::<Result<_, Error>>()?;
        }
        for (place, value) in values.by_ref().take(per_line) {
            let is_before = |bound: &Number| {
                let ordering = match (*bound, value) {
                    (Number::Int(bound), Number::Int(value)) => Some(bound.cmp(&value)),
                    _ => bound.float().partial_cmp(&value.float()),
                };
                ordering.is_none_or(|it| it.is_lt() || (after_equals && it.is_eq()))
            };
            results.set(place, Number::Int(line.partition_point(is_before) as i64));
        }
    }
    Ok(output)
}
