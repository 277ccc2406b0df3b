//! The shapes and layouts of a convolution, on any device.

use aotload_kernels::Axis;
use aotload_tensor::{Dims, Error, Tensor};

use crate::shapes::looks_channels_last;

/// Each list has a value for each spatial dimension, or one for all.
pub struct Geometry {
    pub stride: Dims,
    pub padding: Dims,
    pub dilation: Dims,
    pub transposed: bool,
    pub output_padding: Dims,
    pub groups: usize,
}

pub(crate) struct Shape {
    /// The outermost first, with absent ones before the others.
    pub axes: [Axis; 3],
    /// Of the output.
    pub sizes: Dims,
    /// A group's channels, in the input and in the output.
    pub seen: usize,
    pub made: usize,
}

impl Geometry {
    /// For a convolution of one tap.
    pub(crate) fn pointwise() -> Self {
        let [zero, one] = [0, 1].map(|it| Dims::from_elem(it, 1));
        let (stride, dilation, padding) = (one.clone(), one, zero.clone());
        Self { stride, padding, dilation, transposed: false, output_padding: zero, groups: 1 }
    }

    pub(crate) fn shape(
        &self,
        image: &Tensor,
        weights: &[usize],
        bias: Option<&Tensor>,
    ) -> Result<Shape, Error> {
        let (rank, groups) = (image.sizes().len(), self.groups);
        let refusal = || {
            Error::Invalid(format!("the shapes {:?} do not fit together", [image.sizes(), weights]))
        };
        let (3..=5, &[batches, channels, ..], &[first, second, ..], true) =
            (rank, image.sizes(), weights, weights.len() == rank && groups > 0)
        else {
            return Err(refusal());
        };
        let (seen, made) =
            if self.transposed { (first / groups, second) } else { (second, first / groups) };
        if seen * groups != channels
            || first % groups != 0
            || (image.numel() == 0 && batches > 0 && channels > 0)
            || bias.is_some_and(|it| it.numel() != made * groups)
        {
            return Err(refusal());
        }
        let (mut axes, mut sizes) = ([Axis::ABSENT; 3], Dims::from(&[batches, made * groups][..]));
        for (at, axis) in axes[5 - rank..].iter_mut().enumerate() {
            *axis = self.axis(at, image.sizes()[at + 2], weights[at + 2]).ok_or_else(refusal)?;
            sizes.push(axis.output);
        }
        Ok(Shape { axes, sizes, seen, made })
    }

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

pub(crate) fn wants_channels_last(image: &Tensor, weights: &Tensor) -> bool {
    match (weights.sizes(), weights.strides()) {
        // torch makes a 1-D input row-major, and then adds a dimension to both.
        (&[rows, seen, taps], &[outer, middle, inner]) => {
            looks_channels_last(&[rows, seen, 1, taps], &[outer, middle, taps * inner, inner])
        }
        _ => [image, weights].iter().any(|it| looks_channels_last(it.sizes(), it.strides())),
    }
}

/// The view `[group, output channel, taps..., input channel]`.
pub(crate) fn rows_of_taps(weights: &Tensor, geometry: &Geometry) -> Result<Tensor, Error> {
    let (mut sizes, mut strides) = (Dims::from(weights.sizes()), Dims::from(weights.strides()));
    sizes[0] /= geometry.groups;
    strides.insert(0, sizes[0] * strides[0]);
    sizes.insert(0, geometry.groups);
    let (made, seen) = if geometry.transposed { (2, 1) } else { (1, 2) };
    let order = [0, made].into_iter().chain(3..sizes.len()).chain([seen]);
    Ok(weights.reinterpret(sizes, strides, 0)?.permute(order))
}
