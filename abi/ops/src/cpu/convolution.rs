//! Convolutions, plain and transposed.

use aotload_kernels::{self as kernels, BatchMut, Convolution, Filter};
use aotload_tensor::{DType, Error, Tensor, row_major};

use super::{
    Context, channels_last, float_of, input, kernel_error, layout, looks_channels_last, new_image,
    reshape, wide,
};
use crate::convolution::{Geometry, Shape, rows_of_taps, wants_channels_last};
use crate::work;

pub fn convolution(
    cx: Context,
    image: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    geometry: &Geometry,
) -> Result<Tensor, Error> {
    let Shape { axes, sizes, seen, made } = geometry.shape(image, weights.sizes(), bias)?;
    let (rank, groups) = (sizes.len(), geometry.groups);
    let is_channels_last = wants_channels_last(image, weights) || stays_channels_last(image)?;
    let mut output = new_image(cx, image.dtype(), sizes, is_channels_last)?;
    if output.numel() == 0 {
        return Ok(output);
    }

    work::note_product(&output, weights, weights.numel() / (made * groups));
    let is_wide = float_of(image.dtype()).is_none();
    let filter = if !is_wide && groups > 1 && (seen, made) == (1, 1) {
        Filter::Depthwise
    } else if (rank, image.dtype()) == (3, DType::F32) && !geometry.transposed && !is_channels_last
    {
        Filter::ChannelsFirst
    } else {
        Filter::ChannelsLast
    };
    // A depthwise convolution is one group whose channels do not meet.
    let parts = if filter == Filter::Depthwise { 1 } else { groups };
    let (packed, weights) = if filter == Filter::ChannelsFirst {
        (reshape(cx, image, image.sizes())?, weights.clone())
    } else {
        let packed = image.permute(channels_last(rank));
        let packed = reshape(cx, &packed, packed.sizes())?;
        (
            packed.permute([0, rank - 1].into_iter().chain(1..rank - 1)),
            rows_of_taps(weights, geometry)?,
        )
    };
    let (source, rows) = (by_group(&packed, parts)?, made * groups / parts);
    let weights = reshape(cx, &weights, &[parts, rows, weights.numel() / (parts * rows)])?;
    let bias = bias.map(|bias| reshape(cx, bias, &[parts, 1, rows])).transpose()?;
    if is_wide {
        let (target, geometry) = (by_group(&output, parts)?, (axes, geometry.transposed));
        // SAFETY: the output is new.
        return unsafe {
            wide::convolution(cx, [&source, &weights], bias.as_ref(), geometry, &target)
        }
        .map(|()| output);
    }
    let operands = Convolution {
        input: input(&source)?,
        weights: input(&weights)?,
        bias: bias.as_ref().map(input).transpose()?,
        axes,
        transposed: geometry.transposed,
        filter,
    };
    let grouped = layout(&by_group(&output, parts)?)?;
    let target = BatchMut::new(output.bytes_mut()?, grouped).map_err(kernel_error)?;
    cx.run(|cpu| kernels::convolution(cpu, operands, target))?;
    Ok(output)
}

/// torch makes a 1-D input row-major, but leaves the strides of one that counts as that already.
/// With one channel, those may be a transposed view's.
fn stays_channels_last(image: &Tensor) -> Result<bool, Error> {
    let (&[batches, channels, len], &[outer, middle, inner]) = (image.sizes(), image.strides())
    else {
        return Ok(false);
    };
    Ok(image.has_strides(&row_major(image.sizes())?)
        && looks_channels_last(&[batches, channels, 1, len], &[outer, middle, len * inner, inner]))
}

/// A dense image as `[batch, group, position, channel]`.
fn by_group(image: &Tensor, groups: usize) -> Result<Tensor, Error> {
    let (sizes, strides) = (image.sizes(), image.strides());
    let (channels, positions) = (sizes[1] / groups, sizes[2..].iter().product());
    let steps = [strides[0], channels * strides[1], strides[strides.len() - 1], strides[1]];
    image.reinterpret([sizes[0], groups, positions, channels].into(), steps.into(), 0)
}
