//! Sorting, and searching in what is sorted. Equal values keep their order.

use super::{Lines, mismatch, wrap};
use crate::host::arguments::NewTensor;
use crate::tensor::{Dims, Number, row_major};
use crate::{DType, Error, Tensor};

/// The values, and their indices.
type Results<'a> = (NewTensor<'a>, NewTensor<'a>);

pub fn sort(tensor: &Tensor, dimension: i64, descending: bool, out: Results) -> Result<(), Error> {
    select(tensor, dimension, descending, (tensor.sizes().into(), tensor.dense_strides()?), out)
}

pub fn top(
    tensor: &Tensor,
    count: usize,
    dimension: i64,
    largest: bool,
    out: Results,
) -> Result<(), Error> {
    let mut sizes = Dims::from(tensor.sizes());
    if let Some(size) = sizes.get_mut(wrap(dimension, tensor.sizes().len().max(1), "dimension")?) {
        if count > *size {
            return Err(Error::Invalid(format!("there are no top {count} of {size}")));
        }
        *size = count;
    }
    let strides = row_major(&sizes)?;
    select(tensor, dimension, largest, (sizes, strides), out)
}

/// The first of each line in sorted order, as many as results of this layout hold.
fn select(
    tensor: &Tensor,
    dimension: i64,
    descending: bool,
    (sizes, strides): (Dims, Dims),
    out: Results,
) -> Result<(), Error> {
    let values = Tensor::allocate(tensor.dtype(), sizes.clone(), strides.clone())?;
    let indices = Tensor::allocate(DType::I64, sizes, strides)?;
    let (from, to_values, to_indices) =
        (tensor.elements()?, values.elements()?, indices.elements()?);
    let (sources, targets) = (Lines::of(tensor, dimension)?, Lines::of(&values, dimension)?);
    let flip = if descending { u64::MAX } else { 0 };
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
            to_indices.set(place, Number::Whole(index as i64));
        }
    }
    out.0.set(values)?;
    out.1.set(indices)
}

/// Where each of `values` belongs in its line of `sorted`, or in the only one. `sorter` holds the
/// indices that sort each line, if it is not sorted itself.
pub fn search(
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
    let output = Tensor::zeros(if gives_int32 { DType::I32 } else { DType::I64 }, values.sizes())?;
    let (bounds, results) = (sorted.elements()?, output.elements()?);
    let mut order = sorter.map(Tensor::numbers).transpose()?;
    let (lines, mut values) = (Lines::of(sorted, -1)?, values.numbers()?.enumerate());
    for offsets in lines.each() {
        let mut line = Vec::from_iter(offsets.map(|at| bounds.get(at)));
        if let Some(order) = &mut order {
            let pick = |index: Number| Ok(line[wrap(index.whole(), line.len(), "index")?]);
            line = order.take(line.len()).map(pick).collect::<Result<_, Error>>()?;
        }
        for (place, value) in values.by_ref().take(per_line) {
            let is_before = |bound: &Number| {
                let ordering = match (*bound, value) {
                    (Number::Whole(bound), Number::Whole(value)) => Some(bound.cmp(&value)),
                    _ => bound.real().partial_cmp(&value.real()),
                };
                ordering.is_none_or(|it| it.is_lt() || (after_equals && it.is_eq()))
            };
            results.set(place, Number::Whole(line.partition_point(is_before) as i64));
        }
    }
    Ok(output)
}
