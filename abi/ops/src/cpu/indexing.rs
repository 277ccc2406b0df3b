//! Reading and writing through tensors of indices, and through masks.

use std::iter;

use aotload_tensor::{DType, Dims, Error, Number, Tensor, offsets, wrap};

use super::{Context, Lines, broadcast, elementwise, looks_channels_last, mismatch, new_image};

/// The elements that `tensor[indices]` names.
struct Selection {
    /// The tensor at index 0, in the shape of the result.
    base: Tensor,
    /// What the indices add to each of its offsets.
    shifts: Tensor,
}

impl Selection {
    fn of(cx: Context, tensor: &Tensor, indices: &[Option<&Tensor>]) -> Result<Self, Error> {
        let indices = without_masks(cx, tensor, indices)?;
        let indexed =
            Vec::from_iter((0..).zip(&indices).filter_map(|(at, it)| Some((at, it.as_ref()?))));
        let shape = broadcast(indexed.iter().map(|(_, index)| index.sizes()));
        let mut shifts = Tensor::zeros(DType::I64, &shape, cx.account)?;
        let sums = shifts.elements_mut()?;
        for &(dimension, index) in &indexed {
            let (len, step) = (tensor.sizes()[dimension], tensor.strides()[dimension]);
            for (at, index) in index.expand(&shape)?.numbers()?.enumerate() {
                let shift = wrap(index.int(), len, "index")? * step;
                sums.set(at, sums.get(at).plus(Number::Int(shift as i64)));
            }
        }
        // The indices' dimensions replace those that they index, or if these lie apart, come first.
        let is_adjacent = indexed.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
        let place = indexed.first().filter(|_| is_adjacent).map_or(0, |&(first, _)| first);
        let kept =
            (0..tensor.sizes().len()).filter(|&at| indices.get(at).is_none_or(Option::is_none));
        let kept = tensor.permute(kept);
        let around =
            |own: &[usize], new: &[usize]| [&own[..place], new, &own[place..]].concat().into();
        let (sizes, still): (Dims, _) = (around(kept.sizes(), &shape), |rank| vec![0; rank]);
        let steps = around(&still(kept.sizes().len()), shifts.strides());
        Ok(Self {
            base: tensor.reinterpret(
                sizes.clone(),
                around(kept.strides(), &still(shape.len())),
                0,
            )?,
            shifts: shifts.reinterpret(sizes, steps, 0)?,
        })
    }

    /// In the row-major order of the result.
    fn offsets(&self) -> Result<impl Iterator<Item = usize>, Error> {
        let shifts = self.shifts.numbers()?;
        Ok(self.base.offsets().zip(shifts).map(|(at, shift)| at + shift.int() as usize))
    }
}

/// A mask stands for the indices of its true elements, one for each of its dimensions.
fn without_masks(
    cx: Context,
    tensor: &Tensor,
    given: &[Option<&Tensor>],
) -> Result<Vec<Option<Tensor>>, Error> {
    let mut indices = Vec::new();
    for index in given {
        let rest = tensor.sizes().get(indices.len()..).unwrap_or_default();
        match index {
            Some(mask) if matches!(mask.dtype(), DType::Bool | DType::U8) => {
                if mask.sizes().is_empty() || !rest.starts_with(mask.sizes()) {
                    return Err(mismatch(&[tensor, mask]));
                }
                let found = nonzero(cx, mask)?;
                for dimension in 0..mask.sizes().len() {
                    indices.push(Some(found.select(1, dimension)?));
                }
            }
            Some(index) if rest.is_empty() => return Err(mismatch(&[tensor, index])),
            _ => indices.push(index.cloned()),
        }
    }
    Ok(indices)
}

pub fn index(cx: Context, tensor: &Tensor, indices: &[Option<&Tensor>]) -> Result<Tensor, Error> {
    let (selection, values) = (Selection::of(cx, tensor, indices)?, tensor.elements()?);
    let base = &selection.base;
    let output =
        Tensor::allocate(tensor.dtype(), base.sizes().into(), base.dense_strides()?, cx.account)?;
    output.filled(selection.offsets()?.map(|at| values.get(at)))
}

/// `output` is `tensor`, or takes its values first.
///
/// # Safety
/// No other thread may use the elements of `output`, and no slice of them may be alive.
pub unsafe fn index_put(
    cx: Context,
    output: &Tensor,
    tensor: &Tensor,
    indices: &[Option<&Tensor>],
    values: &Tensor,
    accumulate: bool,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    unsafe { output.copy_from(tensor, cx.account) }?;
    let selection = Selection::of(cx, output, indices)?;
    let sizes = selection.base.sizes();
    let mut values =
        if output.overlaps(values)? { values.copy_dense(cx.account)? } else { values.clone() };
    while values.sizes().len() > sizes.len() && values.sizes()[0] == 1 {
        values = values.select(0, 0)?;
    }
    // SAFETY: as above.
    let targets = unsafe { output.elements_in_place() }?;
    for (at, value) in selection.offsets()?.zip(values.expand(sizes)?.numbers()?) {
        targets.set(at, if accumulate { targets.get(at).plus(value) } else { value });
    }
    Ok(())
}

fn truths(mask: &Tensor) -> Result<impl Iterator<Item = bool>, Error> {
    Ok(mask.numbers()?.map(|value| value.is_true()))
}

/// A row of indices for each element that is not zero. Its columns are dense.
pub fn nonzero(cx: Context, tensor: &Tensor) -> Result<Tensor, Error> {
    let (count, rank) = (truths(tensor)?.filter(|&it| it).count(), tensor.sizes().len());
    let mut columns = Tensor::zeros(DType::I64, &[rank, count], cx.account)?;
    let (lines, cells) = (Lines::of(&columns, -1)?, columns.elements_mut()?);
    for (dimension, places) in lines.each().enumerate() {
        let unit = Dims::from_iter((0..rank).map(|at| usize::from(at == dimension)));
        let indices = offsets(tensor.sizes(), &unit).zip(truths(tensor)?).filter(|(_, it)| *it);
        places.zip(indices).for_each(|(at, (index, _))| cells.set(at, Number::Int(index as i64)));
    }
    Ok(columns.permute([1, 0]))
}

pub fn masked_select(cx: Context, tensor: &Tensor, mask: &Tensor) -> Result<Tensor, Error> {
    let shape = broadcast([tensor.sizes(), mask.sizes()]);
    let (tensor, mask) = (tensor.expand(&shape)?, mask.expand(&shape)?);
    let output =
        Tensor::zeros(tensor.dtype(), &[truths(&mask)?.filter(|&it| it).count()], cx.account)?;
    output.filled(tensor.numbers()?.zip(truths(&mask)?).filter_map(|(it, keep)| keep.then_some(it)))
}

pub fn masked_scatter(
    cx: Context,
    tensor: &Tensor,
    mask: &Tensor,
    source: &Tensor,
) -> Result<Tensor, Error> {
    let shape = broadcast([tensor.sizes(), mask.sizes()]);
    let (tensor, mask) = (tensor.expand(&shape)?, mask.expand(&shape)?);
    if truths(&mask)?.filter(|&it| it).count() > source.numel() {
        return Err(Error::Invalid("the mask asks for more values than there are".into()));
    }
    let (output, mut news) =
        (Tensor::zeros(tensor.dtype(), &shape, cx.account)?, source.numbers()?);
    let choose = |(old, is_new)| if is_new { news.next().unwrap_or(old) } else { old };
    output.filled(tensor.numbers()?.zip(truths(&mask)?).map(choose))
}

/// Each index of `repeats`, as many times as that says.
pub fn repeat_indices(
    cx: Context,
    repeats: &Tensor,
    expected: Option<&i64>,
) -> Result<Tensor, Error> {
    let add =
        |total: i64, count: Number| total.checked_add(Some(count.int()).filter(|&it| it >= 0)?);
    let total =
        repeats.numbers()?.try_fold(0, add).filter(|total| expected.is_none_or(|it| it == total));
    let total = total.ok_or_else(|| {
        Error::Invalid("the repeats are negative, or not of the size given".into())
    })?;
    let output = Tensor::zeros(repeats.dtype(), &[total as usize], cx.account)?;
    let runs = (0..).zip(repeats.numbers()?);
    output
        .filled(runs.flat_map(|(at, count)| iter::repeat_n(Number::Int(at), count.int() as usize)))
}

pub fn cat(cx: Context, parts: &[&Tensor], dimension: i64) -> Result<Tensor, Error> {
    let dtype = parts
        .iter()
        .map(|it| it.dtype())
        .reduce(elementwise::promoted)
        .ok_or_else(|| mismatch(parts))?;
    let is_channels_last = parts.iter().all(|it| looks_channels_last(it.sizes(), it.strides()));
    // torch skips these, whatever the others' shape.
    let parts = Vec::from_iter(parts.iter().filter(|it| it.sizes() != [0]));
    let Some(first) = parts.first() else { return Tensor::zeros(dtype, &[0], cx.account) };
    let (mut sizes, along) =
        (Dims::from(first.sizes()), wrap(dimension, first.sizes().len(), "dimension")?);
    let len = |part: &Tensor| part.sizes().get(along).copied().unwrap_or(0);
    sizes[along] = parts.iter().map(|it| len(it)).sum();
    let (output, mut start) = (new_image(cx, dtype, sizes, is_channels_last)?, 0);
    for part in parts {
        // SAFETY: the output is new.
        unsafe {
            output
                .narrow(along, start, len(part))?
                .copy_from(&part.to_dtype(dtype, cx.account)?, cx.account)
        }?;
        start += len(part);
    }
    Ok(output)
}
