//! Matrix products, with plain and with quantized weights.

use aotload_kernels::{self as kernels, Batch, Float, Int4Product, Product};

use super::{exclusive, input, layout_as, mismatch, on_cpu, reshape};
use crate::host::with_current;
use crate::{DType, Error, Tensor};

/// `output = alpha * left × right + beta * addend`, for matrices or batches of them.
pub fn product(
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
    let (left, right) = (input(left)?, input(right)?);
    let product = Product { left, right, alpha: alpha as f32, scales: None, addend };
    // SAFETY: no input shares a byte with the output, and the artifact waits for us.
    let target = unsafe { exclusive(output) }?;
    Ok(on_cpu(|cpu| kernels::matmul(cpu, product, target))?)
}

/// `tensor`, or a copy if writing `output` could change it.
fn apart_from(output: &Tensor, tensor: &Tensor) -> Result<Tensor, Error> {
    if output.overlaps(tensor)? { tensor.copy_with_strides() } else { Ok(tensor.clone()) }
}

/// `left × weightsᵀ`, with a scale for each row of the weights.
pub fn int8_product(left: &Tensor, weights: &Tensor, scales: &Tensor) -> Result<Tensor, Error> {
    let output = output_of(left, weights, DType::I8)?;
    let columns = weights.permute([1, 0]);
    let right = Batch::new(columns.bytes()?, layout_as(&columns, Some(Float::I8))?)?;
    let scales = Some(input(scales)?);
    let product = Product { left: input(left)?, right, alpha: 1.0, scales, addend: None };
    // SAFETY: the output is new.
    let target = unsafe { exclusive(&output) }?;
    on_cpu(|cpu| kernels::matmul(cpu, product, target))?;
    Ok(output)
}

/// `left × weightsᵀ`, with a scale and a zero for each group in each row of the weights.
pub fn int4_product(left: &Tensor, weights: &Tensor, scales: &Tensor) -> Result<Tensor, Error> {
    let output = output_of(left, weights, DType::U8)?;
    let &[groups, columns, 2] = scales.sizes() else { return Err(mismatch(&[weights, scales])) };
    let (weights, scales) =
        (reshape(weights, weights.sizes())?, reshape(scales, &[groups, 2 * columns])?);
    let packing = with_current(|host| host.settings.int4_packing);
    let product = Int4Product {
        left: input(left)?,
        weights: weights.bytes()?,
        packing: packing
            .ok_or_else(|| Error::Unsupported("a product on a worker thread".into()))?,
        scales_and_zeros: input(&scales)?,
    };
    // SAFETY: the output is new.
    let target = unsafe { exclusive(&output) }?;
    on_cpu(|cpu| kernels::int4_matmul(cpu, product, target))?;
    Ok(output)
}

fn output_of(left: &Tensor, weights: &Tensor, stored_as: DType) -> Result<Tensor, Error> {
    match (left.sizes(), weights.sizes()) {
        _ if weights.dtype() != stored_as => {
            Err(Error::Unsupported(format!("quantized weights stored as {}", weights.dtype())))
        }
        (&[rows, _], &[columns, _]) => Tensor::zeros(left.dtype(), &[rows, columns]),
        _ => Err(mismatch(&[left, weights])),
    }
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
