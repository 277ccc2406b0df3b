//! Host functions that compute on the CPU, and what their adapters to the kernels share.
//!
//! The artifact was compiled for the strides that torch gives each result, so ours are the same.

pub(super) mod attention;
pub(super) mod convolution;
pub(super) mod embedding_bag;
pub(super) mod indexing;
pub(super) mod ordering;
pub(super) mod pooling;
pub(super) mod products;
pub(super) mod random;
pub(super) mod scans;
pub(super) mod scatter;

use std::slice;

use aotload_kernels::{Batch, BatchMut, Cpu, Float, Isa, Layout};

use super::openmp::with_pool;
use crate::tensor::{Dims, offsets, row_major, strides_in_order};
use crate::{DType, Error, Tensor};

fn on_cpu<T>(kernel: impl FnOnce(Cpu) -> T) -> T {
    with_pool(|pool| kernel(Cpu { isa: Isa::best(), pool }))
}

/// The tensor as the kernels see it, with leading dimensions of size 1 added.
fn layout(tensor: &Tensor) -> Result<Layout, Error> {
    layout_as(tensor, tensor.dtype().float())
}

fn layout_as(tensor: &Tensor, float: Option<Float>) -> Result<Layout, Error> {
    let (dtype, rank) = (tensor.dtype(), tensor.sizes().len());
    let (Some(float), Some(added)) = (float, 4usize.checked_sub(rank)) else {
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

/// A row-major view of the same values with other sizes, or a copy if they do not lie so.
fn reshape(tensor: &Tensor, sizes: &[usize]) -> Result<Tensor, Error> {
    let packed = tensor.with_strides(&row_major(tensor.sizes())?)?;
    packed.reinterpret(sizes.into(), row_major(sizes)?, 0)
}

/// `tensor`, or a copy in another type.
pub(super) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor, Error> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    let copy = Tensor::zeros(dtype, tensor.sizes())?;
    copy.fill(tensor.on_host()?.numbers()?).map(|()| copy)
}

fn mismatch(tensors: &[&Tensor]) -> Error {
    let shapes = Vec::from_iter(tensors.iter().map(|tensor| tensor.sizes()));
    Error::Invalid(format!("the shapes {shapes:?} do not fit together"))
}

/// A position among `len`, where a negative one counts from the end.
pub(super) fn wrap(index: i64, len: usize, what: &str) -> Result<usize, Error> {
    let wrapped = if index < 0 { index.wrapping_add_unsigned(len as u64) } else { index };
    let outside = || Error::Invalid(format!("{what} {index} is out of bounds for size {len}"));
    usize::try_from(wrapped).ok().filter(|&at| at < len).ok_or_else(outside)
}

/// The lines of a tensor along one dimension. A tensor with no dimension is one line.
struct Lines {
    /// With 1 for that dimension.
    sizes: Dims,
    strides: Dims,
    len: usize,
    step: usize,
}

impl Lines {
    fn of(tensor: &Tensor, dimension: i64) -> Result<Self, Error> {
        let (mut sizes, strides) = (Dims::from(tensor.sizes()), Dims::from(tensor.strides()));
        let along = wrap(dimension, sizes.len().max(1), "dimension")?;
        let len = sizes.get_mut(along).map_or(1, |size| std::mem::replace(size, 1));
        Ok(Self { step: strides.get(along).copied().unwrap_or(0), sizes, strides, len })
    }

    /// The offsets of each line's elements.
    fn each(&self) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        let starts = offsets(&self.sizes, &self.strides);
        starts.map(move |start| (0..self.len).map(move |at| start + at * self.step))
    }
}

/// The dimensions of `[batch, channel, ...]` with the channels moved innermost.
fn channels_last(rank: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..rank).filter(|&dimension| dimension != 1).chain([1])
}

/// Whether torch takes these strides for channels-last ones, where sizes of 1 leave it a choice.
fn looks_channels_last(sizes: &[usize], strides: &[usize]) -> bool {
    if !matches!(sizes.len(), 4 | 5) || strides[1] == 0 || sizes.contains(&0) {
        return false;
    }
    let mut least = 0;
    channels_last(sizes.len()).rev().all(|dimension| {
        let is_ambiguous = dimension == 0 && least == strides[1];
        let is_outside = strides[dimension] >= least;
        least = strides[dimension].saturating_mul(sizes[dimension]);
        is_outside && !is_ambiguous
    })
}

fn new_image(dtype: DType, sizes: Dims, is_channels_last: bool) -> Result<Tensor, Error> {
    let strides = match is_channels_last {
        true => strides_in_order(&sizes, channels_last(sizes.len()))?,
        false => row_major(&sizes)?,
    };
    Tensor::allocate(dtype, sizes, strides)
}
