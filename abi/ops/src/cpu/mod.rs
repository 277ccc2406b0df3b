//! Operators on the CPU, and what their adapters to the kernels share.

pub mod attention;
pub mod convolution;
pub mod copies;
pub mod counting;
pub mod decoder;
pub mod detection;
pub mod distances;
pub mod elementwise;
pub mod embedding_bag;
pub mod fft;
pub mod frozen;
pub mod indexing;
pub mod linalg;
pub mod lstm;
pub mod matmul;
pub mod ordering;
pub mod pooling;
pub mod random;
pub mod recurrent;
pub mod resize;
pub mod scans;
pub mod scatter;
mod wide;

use aotload_kernels::{self as kernels, Batch, BatchMut, Cpu, Float, Isa, Layout, ThreadPool};
use aotload_tensor::{Account, DType, Dims, Error, Tensor, offsets, wrap};

use crate::shapes::{self, channels_last, image_strides, looks_channels_last, mismatch};

/// What an operator may use.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub threads: &'a dyn ThreadPool,
    /// For its results and its temporary tensors.
    pub account: &'a Account,
    /// In place of the best one.
    pub isa: Option<Isa>,
}

impl Context<'_> {
    fn run(self, kernel: impl FnOnce(Cpu) -> Result<(), kernels::Error>) -> Result<(), Error> {
        self.isa
            .map_or_else(Isa::best, Ok)
            .and_then(|isa| kernel(Cpu { isa, pool: self.threads }))
            .map_err(kernel_error)
    }
}

fn kernel_error(error: kernels::Error) -> Error {
    match error {
        kernels::Error::OutOfMemory(bytes) => Error::out_of_memory(bytes),
        other => Error::Invalid(other.to_string()),
    }
}

/// The kernels' name for the type, if they compute in it.
fn float_of(dtype: DType) -> Option<Float> {
    match dtype {
        DType::F32 => Some(Float::F32),
        DType::Bf16 => Some(Float::Bf16),
        DType::F16 => Some(Float::F16),
        _ => None,
    }
}

/// The tensor as the kernels see it, with leading dimensions of size 1 added.
fn layout(tensor: &Tensor) -> Result<Layout, Error> {
    layout_as(tensor, float_of(tensor.dtype()))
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
    Batch::new(tensor.bytes()?, layout(tensor)?).map_err(kernel_error)
}

/// An `int8` input.
fn int8_input(tensor: &Tensor) -> Result<Batch<'_>, Error> {
    Batch::new(tensor.bytes()?, layout_as(tensor, Some(Float::I8))?).map_err(kernel_error)
}

/// For a tensor that is new.
fn target(tensor: &mut Tensor) -> Result<BatchMut<'_>, Error> {
    let layout = layout(tensor)?;
    BatchMut::new(tensor.bytes_mut()?, layout).map_err(kernel_error)
}

fn reshape(cx: Context, tensor: &Tensor, sizes: &[usize]) -> Result<Tensor, Error> {
    shapes::reshape(tensor, sizes, cx.account)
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

/// Its elements are whatever was there.
fn new_image(
    cx: Context,
    dtype: DType,
    sizes: Dims,
    is_channels_last: bool,
) -> Result<Tensor, Error> {
    let strides = image_strides(&sizes, is_channels_last)?;
    Tensor::allocate_in(None, dtype, sizes, strides, cx.account)
}

/// The shape that all must be able to expand to, if there is one.
fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Dims {
    let mut reversed = Dims::new();
    for (at, &size) in shapes.into_iter().flat_map(|shape| shape.iter().rev().enumerate()) {
        match reversed.get_mut(at) {
            Some(known @ 1) => *known = size,
            Some(_) => {}
            None => reversed.push(size),
        }
    }
    reversed.into_iter().rev().collect()
}
