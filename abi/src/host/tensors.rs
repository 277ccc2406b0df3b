//! Host functions that make, view and release tensors.

use std::sync::Arc;

use super::arguments::{DimsPointer, NewTensor, Out, non_negative};
use super::operators::{converted, wrap};
use super::{while_loading, with_current, with_gpu};
use crate::cuda::Pool;
use crate::libtorch::Opaque;
use crate::storage::{DEVICE_CPU, DEVICE_CUDA, Storage};
use crate::tensor::{Dims, Number, extent};
use crate::{ConstantRecord, DType, Error, Tensor};

/// The pool of a device type. The CPU has none.
fn pool(device: i32) -> Result<Option<Arc<Pool>>, Error> {
    match device {
        DEVICE_CPU => Ok(None),
        DEVICE_CUDA => with_gpu(|gpu| Ok(Some(Arc::clone(&gpu.pool)))),
        _ => Err(Error::Unsupported(format!("the device type with code {device}"))),
    }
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
pub(super) struct Blob<'a> {
    pub data: *mut u8,
    pub rank: i64,
    pub sizes: DimsPointer<'a>,
    pub strides: DimsPointer<'a>,
    pub offset: i64,
    pub dtype: i32,
    pub device: i32,
}

/// `opaque` describes a layout of oneDNN's, which only libtorch can use.
pub(super) fn from_blob(
    blob: Blob,
    opaque: Option<Opaque>,
    result: NewTensor,
) -> Result<(), Error> {
    let (sizes, strides) = (blob.sizes.read(blob.rank)?, blob.strides.read(blob.rank)?);
    let (dtype, offset) = (DType::from_code(blob.dtype)?, non_negative(blob.offset)?);
    let (skip, len) = (offset.saturating_mul(dtype.size()), extent(dtype, &sizes, &strides, 0)?);
    let placed = while_loading(|_, loading| {
        let mut record = ConstantRecord::new(dtype, &sizes, &strides, blob.device == DEVICE_CUDA);
        record.is_opaque = opaque.is_some();
        // Its sizes do not tell the length of an opaque one.
        record.bytes = skip..skip.saturating_add(if record.is_opaque { 1 } else { len });
        loading.place(blob.data, record)
    });
    let storage = match placed.unwrap_or(Some(blob.data.wrapping_add(skip))) {
        // SAFETY: a constant's place outlives the container. Other memory is the artifact's, which
        // keeps it for as long as the handle, and `Host::take` lets no such tensor out.
        Some(first) => unsafe { Storage::borrow(pool(blob.device)?, first, len) },
        None => Storage::phantom(blob.device),
    };
    let tensor = Tensor::over(storage, dtype, sizes, strides, 0);
    while_loading(|_, loading| loading.tensors.push(tensor.clone()));
    match with_current(|host| Some(host.libtorch()?.view_of(&tensor, opaque, host.gpu()))) {
        Some(Some(handle)) => result.set_foreign(handle?),
        _ => result.set(tensor),
    }
}

/// The bytes of `pool` from `skip` on, as a tensor of their own.
pub(super) fn from_pool(
    pool: &Tensor,
    (skip, dtype): (i64, i32),
    rank: i64,
    sizes: DimsPointer,
    strides: DimsPointer,
) -> Result<Tensor, Error> {
    pool.retype(
        DType::from_code(dtype)?,
        sizes.read(rank)?,
        strides.read(rank)?,
        non_negative(skip)?,
    )
}

/// The same bytes as another type. The last dimension makes up for a change of size.
pub(super) fn view_as(tensor: &Tensor, dtype: i32) -> Result<Tensor, Error> {
    let (dtype, old) = (DType::from_code(dtype)?, tensor.dtype().size());
    let (mut sizes, mut strides) = (Dims::from(tensor.sizes()), Dims::from(tensor.strides()));
    if let (Some(len), [outer @ .., _], true) =
        (sizes.last_mut(), &mut strides[..], old != dtype.size())
    {
        outer.iter_mut().chain([len]).for_each(|count| *count = *count * old / dtype.size());
    }
    tensor.retype(dtype, sizes, strides, 0)
}

/// Converts and repeats `source` as needed, on any device.
pub(super) fn copy(target: &Tensor, source: &Tensor) -> Result<(), Error> {
    let source = converted(source, target.dtype())?.expand(target.sizes())?;
    // SAFETY: the artifact waits for us, and we hold no slice.
    unsafe { target.copy_from(&source) }
}

pub(super) fn item(tensor: &Tensor) -> Result<Number, Error> {
    let on_host = tensor.on_host()?;
    let only = on_host.numbers()?.next().filter(|_| tensor.numel() == 1);
    only.ok_or_else(|| Error::Invalid(format!("{} elements are not one number", tensor.numel())))
}

pub(super) fn scalar(dtype: DType, value: Number) -> Result<Tensor, Error> {
    let tensor = Tensor::zeros(dtype, &[])?;
    tensor.fill([value]).map(|()| tensor)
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
    dimension: i64,
    result: Out<usize>,
) -> Result<(), Error> {
    result.set(values[wrap(dimension, values.len(), "dimension")?])
}
