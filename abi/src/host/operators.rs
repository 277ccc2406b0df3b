//! Host functions that compute: thin adapters from tensors to the kernels.

use std::slice;

use aotload_kernels::{self as kernels, Attention, Batch, BatchMut, Cpu, Isa, Layout, Product};

use super::arguments::{NewTensor, OptionalTensor};
use crate::tensor::{Dims, strides_in_order};
use crate::{DType, Error, System, Tensor};

/// `output = alpha * left × right + beta * addend`, for matrices or batches of them.
pub(super) fn product(
    output: &Tensor,
    left: &Tensor,
    right: &Tensor,
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    let left = &apart_from(output, left)?;
    let right = &apart_from(output, right)?;
    let term = addend.map(|(_, term)| apart_from(output, term)).transpose()?;
    let term = term.as_ref().map(input).transpose()?;
    let addend = addend.map(|(beta, _)| beta as f32).zip(term);
    let product = Product { left: input(left)?, right: input(right)?, alpha: alpha as f32, addend };
    // SAFETY: no input shares a byte with the output, and the artifact waits for us.
    Ok(kernels::matmul(cpu()?, product, unsafe { exclusive(output) }?)?)
}

#[expect(clippy::too_many_arguments, reason = "the signature is torch's")]
pub(super) fn flash_attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    dropout: f64,
    causal: i32,
    mask: OptionalTensor,
    scale: Option<&f64>,
    result: NewTensor,
    log_sums_result: NewTensor,
) -> Result<(), Error> {
    if dropout != 0.0 {
        return Err(Error::Unsupported("attention with dropout".into()));
    }
    let &[batches, heads, query_count, width] = queries.sizes() else {
        return Err(Error::Invalid(format!("the queries' shape is {:?}", queries.sizes())));
    };
    let attention = Attention {
        queries: input(queries)?,
        keys: input(keys)?,
        values: input(values)?,
        mask: mask.copied().flatten().map(input).transpose()?,
        causal: causal != 0,
        scale: scale.copied().unwrap_or(1.0 / (width as f64).sqrt()) as f32,
    };
    // The artifact was compiled for the strides that torch gives both results.
    let output =
        Tensor::allocate(queries.dtype(), queries.sizes().into(), queries.dense_strides()?)?;
    let sizes = Dims::from([batches, heads, query_count, 1]);
    let strides = strides_in_order(&sizes, [0, 2, 1, 3].into_iter())?;
    let log_sums = Tensor::allocate(DType::F32, sizes, strides)?;
    // SAFETY: both tensors are new.
    let (output_bytes, log_sum_bytes) = unsafe { (exclusive(&output)?, exclusive(&log_sums)?) };
    kernels::attention(cpu()?, attention, output_bytes, log_sum_bytes)?;
    log_sums_result.set(log_sums.reinterpret(
        log_sums.sizes()[..3].into(),
        log_sums.strides()[..3].into(),
        0,
    )?)?;
    result.set(output)
}

fn cpu() -> Result<Cpu<'static>, Error> {
    Ok(Cpu { isa: Isa::best(), pool: &System::get()?.openmp })
}

/// `tensor`, or a copy if writing `output` could change it.
fn apart_from(output: &Tensor, tensor: &Tensor) -> Result<Tensor, Error> {
    if output.overlaps(tensor)? { tensor.copy_with_strides() } else { Ok(tensor.clone()) }
}

/// The tensor as the kernels see it, with leading dimensions of size 1 added.
fn layout(tensor: &Tensor) -> Result<Layout, Error> {
    let (dtype, rank) = (tensor.dtype(), tensor.sizes().len());
    let (Some(float), Some(added)) = (dtype.float(), 4usize.checked_sub(rank)) else {
        return Err(Error::Unsupported(format!(
            "multiplying {dtype} tensors of {rank} dimensions"
        )));
    };
    let mut layout = Layout { float, shape: [1; 4], strides: [0; 4] };
    layout.shape[added..].copy_from_slice(tensor.sizes());
    layout.strides[added..].copy_from_slice(tensor.strides());
    Ok(layout)
}

fn input(tensor: &Tensor) -> Result<Batch<'_>, Error> {
    Ok(Batch::new(tensor.bytes()?, layout(tensor)?)?)
}

/// # Safety
/// Nothing else may use the tensor's span while the result is held.
unsafe fn exclusive(tensor: &Tensor) -> Result<BatchMut<'_>, Error> {
    let span = tensor.host_span()?;
    // SAFETY: the span lies in the tensor's storage, and the caller vouches that it is ours.
    let bytes =
        unsafe { slice::from_raw_parts_mut(span.start, span.end.addr() - span.start.addr()) };
    Ok(BatchMut::new(bytes, layout(tensor)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn square(values: [f32; 4]) -> Tensor {
        Tensor::from_bytes(DType::F32, &[2, 2], values.map(f32::to_le_bytes).as_flattened())
            .unwrap()
    }

    #[test]
    fn a_product_may_overwrite_its_operands() {
        let x = square([1.0, 2.0, 3.0, 4.0]);
        product(&x, &x, &x, 1.0, Some((1.0, &x))).unwrap();
        assert_eq!(x.to_f32().unwrap(), [8.0, 12.0, 18.0, 26.0]);
    }

    #[test]
    fn a_product_of_another_type_is_refused_by_name() {
        let x = Tensor::from_bytes(DType::I8, &[1, 1], &[1]).unwrap();
        let refusal = product(&x, &x, &x, 1.0, None).unwrap_err().to_string();
        assert_eq!(refusal, "multiplying int8 tensors of 2 dimensions is not supported");
    }
}
