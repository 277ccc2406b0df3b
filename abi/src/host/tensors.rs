//! Host functions that make, view and release tensors.

use std::sync::Arc;

use super::arguments::{DimsPointer, NewTensor, Out, non_negative};
use super::{while_loading, with_gpu};
use crate::cuda::Pool;
use crate::storage::Storage;
use crate::tensor::extent;
use crate::{DType, Error, Tensor};

pub(super) const DEVICE_CPU: i32 = 0;
pub(super) const DEVICE_CUDA: i32 = 1;
pub(super) const LAYOUT_STRIDED: i32 = 0;

/// The pool of a device type. The CPU has none.
fn pool(device: i32) -> Result<Option<Arc<Pool>>, Error> {
    match device {
        DEVICE_CPU => Ok(None),
        DEVICE_CUDA => with_gpu(|gpu| Ok(Some(Arc::clone(&gpu.pool)))),
        _ => Err(Error::Unsupported(format!("the device type with code {device}"))),
    }
}

pub(super) fn device_type(tensor: &Tensor) -> i32 {
    if tensor.is_on_gpu() { DEVICE_CUDA } else { DEVICE_CPU }
}

pub(super) fn empty_strided(
    rank: i64,
    sizes: DimsPointer,
    strides: DimsPointer,
    dtype: i32,
    device: i32,
    result: NewTensor,
) -> Result<(), Error> {
    let (sizes, strides) = (sizes.read(rank)?, strides.read(rank)?);
    let tensor =
        Tensor::allocate_in(pool(device)?.as_ref(), DType::from_code(dtype)?, sizes, strides)?;
    result.set(tensor)
}

/// The arguments that say where a tensor lies in memory that the artifact holds.
pub(super) struct Blob {
    pub data: *mut u8,
    pub rank: i64,
    pub sizes: DimsPointer,
    pub strides: DimsPointer,
    pub offset: i64,
    pub dtype: i32,
    pub device: i32,
}

pub(super) fn from_blob(blob: Blob, layout: i32, result: NewTensor) -> Result<(), Error> {
    let pool = pool(blob.device)?;
    if layout != LAYOUT_STRIDED {
        return Err(Error::Unsupported("a tensor that is not strided".into()));
    }
    let (sizes, strides) = (blob.sizes.read(blob.rank)?, blob.strides.read(blob.rank)?);
    let (dtype, offset) = (DType::from_code(blob.dtype)?, non_negative(blob.offset)?);
    let end = extent(dtype, &sizes, &strides, offset)?;
    let view = offset.saturating_mul(dtype.size()).min(end)..end;
    let on_gpu = pool.is_some();
    let placed = while_loading(|_, loading| loading.place(blob.data, dtype, &sizes, view, on_gpu));
    let start = placed.unwrap_or(Ok(blob.data))?;
    // SAFETY: a constant's place outlives the container. Other memory is the artifact's, which
    // keeps it for as long as the handle, and `Container::run` lets no such tensor out.
    let storage = unsafe { Storage::borrow(pool, start, end) };
    let tensor = Tensor::over(storage, dtype, sizes, strides, offset);
    while_loading(|_, loading| loading.tensors.push(tensor.clone()));
    result.set(tensor)
}

pub(super) fn reinterpret(
    tensor: &Tensor,
    rank: i64,
    sizes: DimsPointer,
    strides: DimsPointer,
    skip: isize,
    result: NewTensor,
) -> Result<(), Error> {
    result.set(tensor.reinterpret(sizes.read(rank)?, strides.read(rank)?, skip)?)
}

/// One of `values`, which are per dimension. A negative `dimension` counts from the last.
pub(super) fn of_dimension(
    values: &[usize],
    dimension: isize,
    result: Out<usize>,
) -> Result<(), Error> {
    let index = if dimension < 0 {
        values.len().wrapping_add_signed(dimension)
    } else {
        dimension as usize
    };
    let missing =
        || Error::Invalid(format!("there is no dimension {dimension} in {}", values.len()));
    result.set(*values.get(index).ok_or_else(missing)?)
}
