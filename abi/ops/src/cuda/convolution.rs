//! Convolutions: their windows go to cuBLAS in tiles, except for depthwise ones.

use aotload_cuda::kernels::convolution::{
    Axis, DEPTHWISE, Depthwise, GATHER_WINDOWS, Gather, Windows,
};
use aotload_cuda::widest_unit;
use aotload_tensor::{DType, Error, Tensor};

use super::{Context, address_of, float_of, matmul};
use crate::convolution::{Geometry, Shape, rows_of_taps, wants_channels_last};
use crate::shapes::{channels_last, image_strides};

pub fn convolution(
    cx: Context,
    image: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    geometry: &Geometry,
) -> Result<Tensor, Error> {
    let (shape, dtype) = (geometry.shape(image, weights.sizes(), bias)?, image.dtype());
    if [weights].into_iter().chain(bias).any(|it| it.dtype() != dtype) {
        return Err(Error::Unsupported("a convolution of tensors of different types".into()));
    }
    // torch never gives cuDNN float64 with the channels last.
    let is_channels_last = dtype != DType::F64 && wants_channels_last(image, weights);
    let strides = image_strides(&shape.sizes, is_channels_last)?;
    if shape.sizes.contains(&0) {
        return cx.allocate_strided(dtype, &shape.sizes, &strides);
    }
    let (groups, windows) = (geometry.groups, windows(image, &shape, geometry.transposed)?);
    let width = windows.axes.iter().map(|axis| axis.taps).product::<usize>() * shape.seen;
    let weights = cx.reshape(&rows_of_taps(weights, geometry)?, &[groups, shape.made, width])?;
    let bias = bias.map(|bias| cx.reshape(bias, &[groups, 1, shape.made])).transpose()?;

    if groups > 1 && shape.seen == 1 && dtype != DType::F64 {
        let output = cx.allocate_strided(dtype, &shape.sizes, &strides)?;
        let depthwise = Depthwise {
            windows,
            weights: weights.device_address()?,
            bias: address_of(bias.as_ref())?,
            output: output.device_address()?,
            float: float_of(image)?,
            channels: shape.sizes[1],
            multiplier: shape.made,
            is_channels_last: is_channels_last.into(),
            items: output.numel(),
        };
        // SAFETY: it describes these tensors, whose shapes fit together.
        unsafe { cx.launch(&DEPTHWISE, DEPTHWISE.grid_for(depthwise.items), &depthwise) }?;
        return Ok(output);
    }

    let output = cx.allocate_strided(dtype, &shape.sizes, &image_strides(&shape.sizes, true)?)?;
    let positions = output.numel() / shape.sizes[1];
    let by_position = cx.reshape(
        &output.permute(channels_last(shape.sizes.len())),
        &[positions, groups, shape.made],
    )?;
    // Then the image itself is the matrix.
    let inputs_last = image.permute(channels_last(shape.sizes.len()));
    let is_pointwise = image.has_strides(&image_strides(image.sizes(), true)?)
        && windows
            .axes
            .iter()
            .all(|it| (it.taps, it.stride, it.padding, it.input) == (1, 1, 0, it.output));
    let tile_positions = match is_pointwise {
        true => positions,
        false => (cx.tile_bytes / (groups * width * dtype.size()).max(1)).max(1),
    };
    for first in (0..positions).step_by(tile_positions) {
        let sizes = [tile_positions.min(positions - first), groups, width];
        let rows = match is_pointwise {
            true => cx.reshape(&inputs_last, &sizes)?,
            false => gather(cx, (windows, shape.seen), dtype, first, sizes)?,
        };
        let target = by_position.narrow(0, first, sizes[0])?.permute([1, 0, 2]);
        let operands = [&rows.permute([1, 0, 2]), &weights.permute([0, 2, 1])];
        // SAFETY: the output is new.
        unsafe { matmul(cx, &target, operands, 1.0, bias.as_ref().map(|bias| (1.0, bias))) }?;
    }
    output.with_strides(&strides, cx.account)
}

fn windows(image: &Tensor, shape: &Shape, is_transposed: bool) -> Result<Windows, Error> {
    let step_bytes = |at: usize| image.strides()[at] * image.dtype().size();
    let (mut axes, mut dimensions) = ([Axis::default(); 3], (2..image.sizes().len()).rev());
    for (axis, own) in axes.iter_mut().zip(shape.axes.iter().rev()) {
        let aotload_kernels::Axis { input, output, taps, stride, padding, dilation } = *own;
        // The kernels count along an axis in 32 bits.
        if [input, output, taps * dilation, padding, stride].iter().any(|&it| it > 1 << 29) {
            return Err(Error::Unsupported("a convolution that is longer than 2^29".into()));
        }
        let step_bytes = dimensions.next().map_or(0, step_bytes);
        *axis = Axis { input, output, taps, stride, padding, dilation, step_bytes };
    }
    Ok(Windows {
        image: image.device_address()?,
        batch_bytes: step_bytes(0),
        channel_bytes: step_bytes(1),
        axes,
        is_transposed: is_transposed.into(),
    })
}

/// `[position, group, tap × channel]`, from the position `first` on. A group has `channels`.
fn gather(
    cx: Context,
    (mut windows, mut channels): (Windows, usize),
    dtype: DType,
    first: usize,
    sizes: [usize; 3],
) -> Result<Tensor, Error> {
    let (target, mut size) = (cx.allocate(dtype, &sizes)?, dtype.size());
    if windows.channel_bytes == size {
        let (bytes, steps) = (channels * size, windows.axes.map(|axis| axis.step_bytes));
        size = widest_unit(steps.into_iter().chain([
            bytes,
            windows.image as usize,
            windows.batch_bytes,
        ]));
        (windows.channel_bytes, channels) = (size, bytes / size);
    }
    let items = target.storage().size() / size;
    if u32::try_from(items).is_err() {
        return Err(Error::Unsupported("a convolution with such large windows".into()));
    }
    let (start, groups) = (target.device_address()?, sizes[1]);
    let gather =
        Gather { windows, target: start, size, groups, channels, first_position: first, items };
    // SAFETY: the windows are those of a live image, and the target has a unit for each item.
    unsafe { cx.launch(&GATHER_WINDOWS, GATHER_WINDOWS.grid_for(items), &gather) }?;
    Ok(target)
}
