//! Operators that give another view of the same storage, on any device.

use aotload_tensor::{Dims, Error, Tensor, wrap};

pub fn permute(tensor: &Tensor, order: &[i64]) -> Result<Tensor, Error> {
    let order = order.iter().map(|&at| wrap(at, tensor.sizes().len(), "dimension"));
    Ok(tensor.permute(order.collect::<Result<Dims, _>>()?))
}

/// With Python's rules for the two ends.
pub fn slice(
    tensor: &Tensor,
    dimension: i64,
    [start, end]: [Option<i64>; 2],
    step: usize,
) -> Result<Tensor, Error> {
    let along = wrap(dimension, tensor.sizes().len(), "dimension")?;
    let len = tensor.sizes()[along] as i64;
    let clamped = |at: i64| if at < 0 { at + len } else { at }.clamp(0, len) as usize;
    let (start, end) = (clamped(start.unwrap_or(0)), clamped(end.unwrap_or(len)));
    let view = tensor.narrow(along, start, end.saturating_sub(start))?;
    let (mut sizes, mut strides) = (Dims::from(view.sizes()), Dims::from(view.strides()));
    (sizes[along], strides[along]) =
        (sizes[along].div_ceil(step.max(1)), strides[along].saturating_mul(step));
    view.reinterpret(sizes, strides, 0)
}

pub fn squeeze(tensor: &Tensor, dimension: i64) -> Result<Tensor, Error> {
    let along = wrap(dimension, tensor.sizes().len().max(1), "dimension")?;
    if tensor.sizes().get(along) == Some(&1) { tensor.select(along, 0) } else { Ok(tensor.clone()) }
}

pub fn as_real(tensor: &Tensor) -> Result<Tensor, Error> {
    let sizes = tensor.sizes().iter().copied().chain([2]).collect();
    let strides = tensor.strides().iter().map(|step| 2 * step).chain([1]).collect();
    tensor.retype(tensor.dtype().real(), sizes, strides, 0)
}

pub fn as_complex(tensor: &Tensor) -> Result<Tensor, Error> {
    let (dtype, sizes, strides) = (tensor.dtype().complex(), tensor.sizes(), tensor.strides());
    match (sizes, strides) {
        ([sizes @ .., 2], [steps @ .., 1])
            if dtype.real() == tensor.dtype()
                && sizes.iter().zip(steps).all(|(&len, step)| len < 2 || step % 2 == 0) =>
        {
            tensor.retype(dtype, sizes.into(), steps.iter().map(|step| step / 2).collect(), 0)
        }
        _ => Err(Error::Invalid(format!(
            "{} {sizes:?} with the strides {strides:?} holds no complex numbers",
            tensor.dtype()
        ))),
    }
}

pub fn unsqueeze(tensor: &Tensor, dimension: i64) -> Result<Tensor, Error> {
    let (mut sizes, mut strides) = (Dims::from(tensor.sizes()), Dims::from(tensor.strides()));
    let at = wrap(dimension, sizes.len() + 1, "dimension")?;
    strides.insert(at, sizes.get(at).map_or(1, |size| size.saturating_mul(strides[at])));
    sizes.insert(at, 1);
    tensor.reinterpret(sizes, strides, 0)
}

pub fn select(tensor: &Tensor, dimension: i64, index: i64) -> Result<Tensor, Error> {
    let along = wrap(dimension, tensor.sizes().len(), "dimension")?;
    tensor.select(along, wrap(index, tensor.sizes()[along], "index")?)
}

/// A size of -1 stays as it is.
pub fn expand(tensor: &Tensor, sizes: &[i64]) -> Result<Tensor, Error> {
    let mut own = tensor.sizes().iter().rev();
    let mut sizes = Dims::from_iter(sizes.iter().rev().map(|&it| {
        let own = own.next().copied().unwrap_or(1);
        it.try_into().unwrap_or(own)
    }));
    sizes.reverse();
    tensor.expand(&sizes)
}

pub fn diagonal(tensor: &Tensor, offset: i64, [rows, cols]: [i64; 2]) -> Result<Tensor, Error> {
    let (shifted, rank) = (if offset < 0 { rows } else { cols }, tensor.sizes().len());
    let view = slice(tensor, shifted, [Some(offset.saturating_abs()), None], 1)?;
    let (rows, cols) = (wrap(rows, rank, "dimension")?, wrap(cols, rank, "dimension")?);
    let (sizes, strides) = (view.sizes(), view.strides());
    let others =
        (0..rank).filter(|&at| at != rows && at != cols).map(|at| (sizes[at], strides[at]));
    let (sizes, strides) =
        others.chain([(sizes[rows].min(sizes[cols]), strides[rows] + strides[cols])]).unzip();
    view.reinterpret(sizes, strides, 0)
}

/// Those of a view with the same elements in the same order, if there is one.
pub(crate) fn strides_as(tensor: &Tensor, sizes: &[usize]) -> Option<Dims> {
    let own = tensor.sizes().iter().zip(tensor.strides()).filter(|it| *it.0 != 1);
    // What is left of the evenly spaced run that the dimensions so far have been cut from.
    let (mut own, mut left, mut step, mut strides) = (own.rev(), 1, 1, Dims::from(sizes));
    for (stride, &size) in strides.iter_mut().zip(sizes).rev() {
        while tensor.numel() > 0 && left % size != 0 {
            let (&len, &own_step) = own.next()?;
            if left > 1 && own_step != left * step {
                return None;
            }
            (left, step) = (left * len, if left == 1 { own_step } else { step });
        }
        (*stride, left, step) = (step, left / size.max(1), step.saturating_mul(size.max(1)));
    }
    Some(strides)
}
