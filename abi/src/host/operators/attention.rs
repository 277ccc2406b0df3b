//! Fused attention.

use aotload_kernels::{self as kernels, Attention};

use super::{exclusive, input, on_cpu};
use crate::host::arguments::{NewTensor, OptionalTensor};
use crate::tensor::{Dims, strides_in_order};
use crate::{DType, Error, Tensor};

#[expect(clippy::too_many_arguments, reason = "the signature is torch's")]
pub fn flash_attention(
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
    let output =
        Tensor::allocate(queries.dtype(), queries.sizes().into(), queries.dense_strides()?)?;
    let sizes = Dims::from([batches, heads, query_count, 1]);
    let strides = strides_in_order(&sizes, [0, 2, 1, 3].into_iter())?;
    let log_sums = Tensor::allocate(DType::F32, sizes, strides)?;
    // SAFETY: both tensors are new.
    let (output_bytes, log_sum_bytes) = unsafe { (exclusive(&output)?, exclusive(&log_sums)?) };
    on_cpu(|cpu| kernels::attention(cpu, attention, output_bytes, log_sum_bytes))?;
    log_sums_result.set(log_sums.reinterpret(
        log_sums.sizes()[..3].into(),
        log_sums.strides()[..3].into(),
        0,
    )?)?;
    result.set(output)
}
