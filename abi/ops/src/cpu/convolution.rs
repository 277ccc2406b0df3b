//! Convolutions, plain and transposed.

use aotload_kernels::{self as kernels, Axis, BatchMut, Convolution, Filter};
use aotload_tensor::{DType, Dims, Error, Tensor};

use super::{
    Context, channels_last, float_of, input, kernel_error, layout, looks_channels_last, mismatch,
    new_image, reshape, wide,
};

/// Each list has a value for each spatial dimension, or one for all.
pub struct Geometry {
    pub stride: Dims,
    pub padding: Dims,
    pub dilation: Dims,
    pub transposed: bool,
    pub output_padding: Dims,
    pub groups: usize,
}

impl Geometry {
    fn axis(&self, at: usize, input: usize, taps: usize) -> Option<Axis> {
        let value = |list: &Dims| list.get(at).or(list.first()).copied();
        let (stride, padding) = (value(&self.stride).filter(|&it| it > 0)?, value(&self.padding)?);
        let dilation = value(&self.dilation)?;
        let reach = dilation.checked_mul(taps.checked_sub(1)?)? + 1;
        let output = if self.transposed {
            let spread = input.checked_sub(1)?.checked_mul(stride)? + value(&self.output_padding)?;
            (spread + reach).checked_sub(2 * padding)?
        } else {
            (input + 2 * padding).checked_sub(reach)? / stride + 1
        };
        Some(Axis { input, output, taps, stride, padding, dilation })
    }
}

pub fn convolution(
    cx: Context,
    image: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    geometry: &Geometry,
) -> Result<Tensor, Error> {
    let (rank, groups, refusal) =
        (image.sizes().len(), geometry.groups, || mismatch(&[image, weights]));
    let (3..=5, &[batches, channels, ..], &[first, second, ..], true) =
        (rank, image.sizes(), weights.sizes(), weights.sizes().len() == rank && groups > 0)
    else {
        return Err(refusal());
    };
    let (seen, made) =
        if geometry.transposed { (first / groups, second) } else { (second, first / groups) };
    if seen * groups != channels
        || first % groups != 0
        || bias.is_some_and(|it| it.numel() != made * groups)
    {
        return Err(refusal());
    }
    let (mut axes, mut sizes) = ([Axis::ABSENT; 3], Dims::from(&[batches, made * groups][..]));
    for (at, axis) in axes[5 - rank..].iter_mut().enumerate() {
        *axis = geometry
            .axis(at, image.sizes()[at + 2], weights.sizes()[at + 2])
            .ok_or_else(refusal)?;
        sizes.push(axis.output);
    }
    let is_channels_last = wants_channels_last(image, weights);
    let mut output = new_image(cx, image.dtype(), sizes, is_channels_last)?;
    if output.numel() == 0 {
        return Ok(output);
    }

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

fn wants_channels_last(image: &Tensor, weights: &Tensor) -> bool {
    match (weights.sizes(), weights.strides()) {
        // torch makes a 1-D input row-major, and then adds a dimension to both.
        (&[rows, seen, taps], &[outer, middle, inner]) => {
            looks_channels_last(&[rows, seen, 1, taps], &[outer, middle, taps * inner, inner])
        }
        _ => [image, weights].iter().any(|it| looks_channels_last(it.sizes(), it.strides())),
    }
}

/// A dense image as `[batch, group, position, channel]`.
fn by_group(image: &Tensor, groups: usize) -> Result<Tensor, Error> {
    let (sizes, strides) = (image.sizes(), image.strides());
    let (channels, positions) = (sizes[1] / groups, sizes[2..].iter().product());
    let steps = [strides[0], channels * strides[1], strides[strides.len() - 1], strides[1]];
    image.reinterpret([sizes[0], groups, positions, channels].into(), steps.into(), 0)
}

/// The view `[group, output channel, taps..., input channel]`.
fn rows_of_taps(weights: &Tensor, geometry: &Geometry) -> Result<Tensor, Error> {
    let (mut sizes, mut strides) = (Dims::from(weights.sizes()), Dims::from(weights.strides()));
    sizes[0] /= geometry.groups;
    strides.insert(0, sizes[0] * strides[0]);
    sizes.insert(0, geometry.groups);
    let (made, seen) = if geometry.transposed { (2, 1) } else { (1, 2) };
    let order = [0, made].into_iter().chain(3..sizes.len()).chain([seen]);
    Ok(weights.reinterpret(sizes, strides, 0)?.permute(order))
}
