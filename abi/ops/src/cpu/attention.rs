//! Fused attention.

use aotload_kernels::{self as kernels, Attention};
use aotload_tensor::{DType, Dims, Error, Tensor, strides_in_order};

use super::{Context, input, target, wide};
use crate::work;

/// The result, and the logarithm of each softmax's sum.
pub fn flash_attention(
    cx: Context,
    [queries, keys, values]: [&Tensor; 3],
    mask: Option<&Tensor>,
    dropout: f64,
    causal: bool,
    scale: Option<f64>,
) -> Result<[Tensor; 2], Error> {
    if dropout != 0.0 {
        return Err(Error::Unsupported("attention with dropout".into()));
    }
    let &[batches, heads, query_count, width] = queries.sizes() else {
        return Err(Error::Invalid(format!("the queries' shape is {:?}", queries.sizes())));
    };
    if width == 0 && ![batches, heads, query_count].contains(&0) {
        return Err(Error::Invalid("attention's heads have a width of 0".into()));
    }
    let key_count = keys.sizes().get(2).copied().unwrap_or(0);
    work::note(queries.numel().saturating_mul(if causal { key_count } else { 2 * key_count }), 0);
    let scale = scale.unwrap_or(1.0 / (width as f64).sqrt());
    let mut output = Tensor::allocate_in(
        None,
        queries.dtype(),
        queries.sizes().into(),
        queries.dense_strides()?,
        cx.account,
    )?;
    let sizes = Dims::from([batches, heads, query_count, 1]);
    let strides = strides_in_order(&sizes, [0, 2, 1, 3].into_iter())?;
    let is_wide = queries.dtype() == DType::F64;
    let mut log_sums = Tensor::allocate(
        if is_wide { DType::F64 } else { DType::F32 },
        sizes,
        strides,
        cx.account,
    )?;
    if is_wide {
        // SAFETY: both tensors are new.
        unsafe {
            wide::attention(
                cx,
                [queries, keys, values],
                mask,
                (causal, scale),
                [&output, &log_sums.select(3, 0)?],
            )
        }?;
    } else {
        let (queries, keys, values) = (input(queries)?, input(keys)?, input(values)?);
        let attention = Attention {
            queries,
            keys,
            values,
            mask: mask.map(input).transpose()?,
            causal,
            scale: scale as f32,
        };
        let (output_bytes, log_sum_bytes) = (target(&mut output)?, target(&mut log_sums)?);
        cx.run(|cpu| kernels::attention(cpu, attention, output_bytes, log_sum_bytes))?;
    }
    Ok([output, log_sums.select(3, 0)?])
}
