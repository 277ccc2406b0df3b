//! The host functions of a frozen export, which libtorch would give to oneDNN.

use aotload_ops::Geometry;
use aotload_ops::cpu::Context;
use aotload_ops::cpu::frozen::{Fusion, Levels, Other, convolve, linear};

use super::entries::{entry_body, operators};
use crate::host::arguments::{DimsPointer, List, NewTensor, OptionalTensor, Text, geometry};
use crate::host::with_context;
use crate::{DType, Dims, Error, Tensor};

type Scalars<'a> = List<'a, Option<&'a f64>>;
type OptionalText<'a> = Option<&'a Text<'a>>;

operators! {
    computing with cx {}
    computing in place {
        aoti_torch_cpu__linear_pointwise(
            x: &Tensor, weights: &Tensor, bias: OptionalTensor,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = out.set(linear(cx, x, weights, fusion(bias, Some(&activation), scalars, algorithm)?)?);
        aoti_torch_cpu__linear_pointwise_binary(
            x: &Tensor, other: &Tensor, weights: &Tensor, bias: OptionalTensor, how: Text, out: NewTensor
        ) = out.set(linear(cx, x, weights, combined(fusion(bias, None, &[], None)?, how, other, None)?)?);
        // MKL's own packing is left unread, since the export keeps the plain weights too.
        aoti_torch_cpu__mkl_linear(
            x: &Tensor, _packed: Option<&()>, weights: &Tensor, bias: OptionalTensor, _rows: i64, out: NewTensor
        ) = out.set(linear(cx, x, weights, fusion(bias, None, &[], None)?)?);

        aoti_torch_cpu_mkldnn__convolution_pointwise(
            x: &Tensor, weights: &Tensor, bias: OptionalTensor,
            padding: DimsPointer [padding_len], padding_len: i64, stride: DimsPointer [stride_len], stride_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let fusion = fusion(bias, Some(&activation), scalars, algorithm)?;
            out.set(convolve(cx, x, weights, &plain([stride, padding, dilation], groups)?, fusion)?)
        };
        aoti_torch_cpu_mkldnn__convolution_transpose_pointwise(
            x: &Tensor, weights: &Tensor, bias: OptionalTensor,
            padding: DimsPointer [padding_len], padding_len: i64, extra: DimsPointer [extra_len], extra_len: i64,
            stride: DimsPointer [stride_len], stride_len: i64, dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let geometry = geometry([stride, padding, dilation], (1, extra), groups)?;
            out.set(convolve(cx, x, weights, &geometry, fusion(bias, Some(&activation), scalars, algorithm)?)?)
        };
        aoti_torch_cpu_mkldnn__convolution_pointwise_binary(
            x: &Tensor, other: &Tensor, weights: &Tensor, bias: OptionalTensor,
            padding: DimsPointer [padding_len], padding_len: i64, stride: DimsPointer [stride_len], stride_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64, how: Text, alpha: Option<&f64>,
            activation: OptionalText, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let fusion = combined(fusion(bias, activation, scalars, algorithm)?, how, other, alpha)?;
            out.set(convolve(cx, x, weights, &plain([stride, padding, dilation], groups)?, fusion)?)
        };
        aoti_torch_cpu_mkldnn__convolution_pointwise_binary_(
            other: &Tensor, x: &Tensor, weights: &Tensor, bias: OptionalTensor,
            padding: DimsPointer [padding_len], padding_len: i64, stride: DimsPointer [stride_len], stride_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64, how: Text, alpha: Option<&f64>,
            activation: OptionalText, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let mut fusion = combined(fusion(bias, activation, scalars, algorithm)?, how, other, alpha)?;
            fusion.other = fusion.other.map(|it| Other { is_output: true, ..it });
            out.set(convolve(cx, x, weights, &plain([stride, padding, dilation], groups)?, fusion)?)
        };

        aoti_torch_cpu__qlinear_pointwise_tensor(
            x: &Tensor, x_scale: &Tensor, x_zero: &Tensor, weights: &Tensor, scales: &Tensor, zeros: &Tensor,
            bias: OptionalTensor, scale: f64, zero: i64, dtype: Option<&i32>,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: Text, out: NewTensor
        ) = {
            let fusion = fusion(bias, Some(&activation), scalars, Some(&algorithm))?;
            out.set(linear(cx, x, weights, in_int8(fusion, [x_scale, x_zero, scales, zeros], (dtype, scale, zero))?)?)
        };
        aoti_torch_cpu__qlinear_pointwise_binary_tensor(
            x: &Tensor, x_scale: &Tensor, x_zero: &Tensor, weights: &Tensor, scales: &Tensor, zeros: &Tensor,
            other: OptionalTensor, bias: OptionalTensor, scale: f64, zero: i64, dtype: Option<&i32>,
            other_scale: f64, other_zero: i64, how: Text, alpha: f64,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: Text, out: NewTensor
        ) = {
            let mut fusion = fusion(bias, Some(&activation), scalars, Some(&algorithm))?;
            if let Some(other) = other.copied().flatten() {
                fusion = combined(fusion, how, other, Some(&alpha))?.with_others_levels(other_scale, other_zero);
            }
            out.set(linear(cx, x, weights, in_int8(fusion, [x_scale, x_zero, scales, zeros], (dtype, scale, zero))?)?)
        };
        aoti_torch_cpu__qconv_pointwise_tensor(
            x: &Tensor, x_scale: &Tensor, x_zero: &Tensor, weights: &Tensor, scales: &Tensor, zeros: &Tensor,
            bias: OptionalTensor,
            stride: DimsPointer [stride_len], stride_len: i64, padding: DimsPointer [padding_len], padding_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64, scale: f64, zero: i64, dtype: Option<&i32>,
            activation: Text, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let fusion = fusion(bias, Some(&activation), scalars, algorithm)?;
            let fusion = in_int8(fusion, [x_scale, x_zero, scales, zeros], (dtype, scale, zero))?;
            out.set(convolve(cx, x, weights, &plain([stride, padding, dilation], groups)?, fusion)?)
        };
        aoti_torch_cpu__qconv2d_pointwise_binary_tensor(
            x: &Tensor, x_scale: &Tensor, x_zero: &Tensor, weights: &Tensor, scales: &Tensor, zeros: &Tensor,
            other: &Tensor, bias: OptionalTensor,
            stride: DimsPointer [stride_len], stride_len: i64, padding: DimsPointer [padding_len], padding_len: i64,
            dilation: DimsPointer [dilation_len], dilation_len: i64, groups: i64, scale: f64, zero: i64, dtype: Option<&i32>,
            other_scale: f64, other_zero: i64, how: Text, alpha: Option<&f64>,
            activation: OptionalText, scalars: Scalars [len], len: i64, algorithm: OptionalText, out: NewTensor
        ) = {
            let fusion = combined(fusion(bias, activation, scalars, algorithm)?, how, other, alpha)?;
            let fusion = fusion.with_others_levels(other_scale, other_zero);
            let fusion = in_int8(fusion, [x_scale, x_zero, scales, zeros], (dtype, scale, zero))?;
            out.set(convolve(cx, x, weights, &plain([stride, padding, dilation], groups)?, fusion)?)
        };
    }
}

fn plain(lists: [Dims; 3], groups: i64) -> Result<Geometry, Error> {
    geometry(lists, (0, Dims::new()), groups)
}

fn fusion<'a>(
    bias: OptionalTensor<'a>,
    activation: OptionalText,
    scalars: &[Option<&f64>],
    algorithm: OptionalText,
) -> Result<Fusion<'a>, Error> {
    let [activation, algorithm] =
        [activation, algorithm].map(|it| it.map(|it| it.lossy()).unwrap_or_default());
    let scalars = Vec::from_iter(scalars.iter().flatten().copied().copied());
    Ok(Fusion::new(bias.copied().flatten(), &activation, &scalars, &algorithm)?)
}

fn combined<'a>(
    fusion: Fusion<'a>,
    how: Text,
    other: &'a Tensor,
    alpha: Option<&f64>,
) -> Result<Fusion<'a>, Error> {
    if alpha.is_some_and(|&it| it != 1.0) {
        return Err(Error::Unsupported("a fused operand with a factor".into()));
    }
    Ok(fusion.with(&how.lossy(), other)?)
}

fn in_int8<'a>(
    fusion: Fusion<'a>,
    [input_scale, input_zero, scales, zeros]: [&'a Tensor; 4],
    (dtype, scale, zero): (Option<&i32>, f64, i64),
) -> Result<Fusion<'a>, Error> {
    if zeros.bytes()?.iter().fold(0, |all, it| all | it) != 0 {
        return Err(Error::Unsupported("int8 weights with a zero point".into()));
    }
    let input = Levels { scale: input_scale.item()?.float(), zero: input_zero.item()?.int() };
    let output = (dtype.copied().map(DType::from_code).transpose()?, Levels { scale, zero });
    Ok(Fusion { quantized: Some((input, scales)), output, ..fusion })
}
