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
