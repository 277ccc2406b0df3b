//! Host functions that make, view and release tensors.

use std::sync::Arc;

use aotload_cuda::MemoryPool;
use aotload_tensor::{Blocking, DEVICE_CPU, DEVICE_CUDA, Dims, Storage, extent, wrap};

use super::arguments::{NewTensor, Out, non_negative};
use super::{while_loading, with_gpu, with_host};
use crate::backend::Opaque;
use crate::{Account, ConstantRecord, DType, Error, Tensor};

/// The pool of a device type. The CPU has none.
fn pool(device: i32) -> Result<Option<Arc<MemoryPool>>, Error> {
    match device {
        DEVICE_CPU => Ok(None),
        DEVICE_CUDA => with_gpu(|gpu| Ok(Some(Arc::clone(&gpu.pool)))),
        _ => Err(Error::Unsupported(format!("the device type with code {device}"))),
    }
}

pub(super) fn empty_strided(
    account: &Account,
    sizes: Dims,
    strides: Dims,
    dtype: i32,
    device: i32,
    result: NewTensor,
) -> Result<(), Error> {
    let tensor = Tensor::allocate_in(
        pool(device)?.as_ref(),
        DType::from_code(dtype)?,
        sizes,
        strides,
        account,
    )?;
    result.set(tensor)
}

/// The arguments that say where a tensor lies in memory that the artifact holds.
pub(super) struct Blob {
    pub data: *mut u8,
    pub sizes: Dims,
    pub strides: Dims,
    pub offset: i64,
    pub dtype: i32,
    pub device: i32,
}

pub(super) fn from_blob(
    blob: Blob,
    opaque: Option<Opaque>,
    result: NewTensor,
) -> Result<(), Error> {
    let (sizes, strides) = (blob.sizes, blob.strides);
    let (dtype, offset) = (DType::from_code(blob.dtype)?, non_negative(blob.offset)?);
    let (skip, len) = (offset.saturating_mul(dtype.size()), extent(dtype, &sizes, &strides, 0)?);
    let placed = while_loading(|_, loading| {
        let mut record = ConstantRecord::new(dtype, &sizes, &strides, blob.device == DEVICE_CUDA);
        let packed_len =
            opaque.map(|it| Blocking::read(it.metadata, dtype, &sizes).map(|it| it.bytes));
        (record.is_opaque, record.needs_libtorch) = (opaque.is_some(), packed_len == Some(None));
        // The survey lets an opaque one reach to the next constant.
        record.bytes = skip..skip.saturating_add(packed_len.map_or(len, |it| it.unwrap_or(1)));
        loading.place(blob.data, record)
    });
    let storage = match placed.unwrap_or(Some(blob.data.wrapping_add(skip))) {
        // SAFETY: a constant's place outlives the container. Other memory is the artifact's, which
        // keeps it for as long as the handle, and `Host::take` lets no such tensor out.
        Some(first) => unsafe {
            let pool = pool(blob.device)?;
            with_host(|host| match host {
                Some(host) => host.borrow(pool, first, len),
                None => Storage::borrow(pool, first, len),
            })
        },
        None => Storage::phantom(blob.device),
    };
    let tensor = Tensor::over(storage, dtype, sizes, strides, 0);
    while_loading(|_, loading| loading.tensors.push(tensor.clone()));
    result.set_with_layout(tensor, opaque)
}

/// One of `values`, which are per dimension. A negative `dimension` counts from the last.
pub(super) fn of_dimension(
    values: &[usize],
    dimension: i64,
    result: Out<usize>,
) -> Result<(), Error> {
    result.set(values[wrap(dimension, values.len(), "dimension")?])
}
