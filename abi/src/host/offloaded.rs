//! Copies a weight that is not on the GPU there for one use, so that it crosses the bus once.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use aotload_cuda::{DEVICE_ALIGNMENT, Driver, MemoryPool};
use aotload_ops::Arrived;
use aotload_ops::cuda::Context;
use aotload_tensor::Storage;
use cudarc::driver::sys::CUfunction;

use super::streamed::with_store;
use super::{Host, cuda, on_callers_thread, profile, with_current, with_gpu};
use crate::{Account, DType, Error, GpuError, Tensor, TensorError};

/// The addresses of a GPU's weights that are not on it.
#[derive(Clone, Default)]
pub struct Offloaded {
    /// In pinned host memory, which any kernel can read.
    pub pinned: Vec<Range<usize>>,
    /// In the mapping of their file, which no kernel can read. The model never writes them.
    pub absent: Vec<Range<usize>>,
}

impl Host {
    fn absent_at(&self, address: usize) -> Option<Range<usize>> {
        self.offloaded.borrow().absent.iter().find(|it| it.contains(&address)).cloned()
    }

    /// # Safety
    /// As for [`Storage::borrow`], unless the bytes are an absent weight's.
    pub(crate) unsafe fn borrow(
        &self,
        pool: Option<Arc<MemoryPool>>,
        first: *mut u8,
        len: usize,
    ) -> Storage {
        // SAFETY: the caller's promise, and an absent weight stays mapped.
        unsafe {
            match pool {
                Some(pool) if self.absent_at(first.addr()).is_some() => {
                    Storage::absent(pool, first, len)
                }
                pool => Storage::borrow(pool, first, len),
            }
        }
    }
}

fn is_offloaded(weight: &Tensor) -> bool {
    let is_within = |it: &Range<usize>| it.contains(&weight.data().addr());
    let is_pinned = |host: &Host| host.offloaded.borrow().pinned.iter().any(is_within);
    weight.numel() > 0 && (weight.storage().is_absent() || with_current(is_pinned) == Some(true))
}

/// The tensor itself, or a copy on the GPU if it is offloaded.
pub(super) fn on_gpu(cx: Context, weight: &Tensor) -> Result<Tensor, TensorError> {
    if is_offloaded(weight) { stage(cx, weight, 1, [0].into()) } else { Ok(weight.clone()) }
}

/// The same, where a copy has only the experts that are `chosen`.
pub(super) fn experts_on_gpu(
    cx: Context,
    weights: &Tensor,
    chosen: &Tensor,
) -> Result<Tensor, TensorError> {
    let Some(&count) = weights.sizes().first().filter(|_| is_offloaded(weights)) else {
        return Ok(weights.clone());
    };
    let chosen = chosen.on_host(cx.account)?;
    // The kernel refuses the others.
    let valid = chosen.numbers()?.map(|it| it.int() as usize).filter(|&it| it < count);
    stage(cx, weights, count, valid.collect())
}

/// Copies the `wanted` ones of `count` equal parts. It has the alignment that a resident weight
/// would have, from which cuBLAS chooses its kernel.
fn stage(
    cx: Context,
    weight: &Tensor,
    count: usize,
    wanted: BTreeSet<usize>,
) -> Result<Tensor, TensorError> {
    let Range { start, end } = weight.span()?;
    let len = end.addr() - start.addr();
    let (each, skew) = (len / count, weight.offset() * weight.dtype().size() % DEVICE_ALIGNMENT);
    let copy = match cx.allocate(DType::U8, &[skew + len]) {
        Err(TensorError::OutOfMemory(_)) if !weight.storage().is_absent() => {
            return Ok(weight.clone());
        }
        outcome => outcome?,
    };
    let source = weight.retype(DType::U8, [len][..].into(), [1][..].into(), 0)?;
    let starts = Vec::from_iter(wanted.into_iter().map(|it| it * each));
    if let Some(mapped) = source.absent_view() {
        let (bytes, first) = (mapped.bytes()?, copy.device_address()? + skew as u64);
        let parts = Vec::from_iter(starts.iter().map(|&start| &bytes[start..][..each]));
        // The driver then takes each piece straight to the GPU, and holds none for later.
        cx.gpu.stream().synchronize()?;
        let mut upload = |arrived: &Arrived| {
            arrived.iter().try_for_each(|&(at, bytes)| {
                // SAFETY: the copy has room for each part, and the bytes are pageable.
                Ok(unsafe { cx.gpu.stream().upload(first + starts[at] as u64, bytes) }?)
            })
        };
        with_store(|store| match store {
            Some(store) => store.read(&parts, &mut upload),
            None => upload(&Vec::from_iter(parts.iter().copied().enumerate())),
        })?;
    } else {
        for start in starts {
            let (to, from) = (copy.narrow(0, skew + start, each)?, source.narrow(0, start, each)?);
            // SAFETY: the copy is new.
            unsafe { to.copy_from(&from, Account::NONE) }?;
        }
    }
    copy.retype(weight.dtype(), weight.sizes().into(), weight.strides().into(), skew)
}

/// Launches one of the artifact's own kernels, with a copy in place of each absent weight.
///
/// # Safety
/// `arguments` must point to a pointer to each of the function's arguments.
pub(super) unsafe fn launch(
    function: CUfunction,
    arguments: *mut *mut c_void,
    call: impl Fn(&Driver, *mut *mut c_void) -> Result<(), GpuError>,
) -> Result<(), Error> {
    on_callers_thread("a launch", |host| {
        let _span = profile::gpu_kernel(host, function.addr());
        if host.offloaded.borrow().absent.is_empty() {
            return cuda::with_driver(|driver| call(driver, arguments));
        } else if arguments.is_null() {
            return Err(Error::Invalid(
                "a launch hides its arguments, and weights are in storage".into(),
            ));
        }
        with_gpu(|gpu| {
            // SAFETY: the artifact's own function, whose context is current.
            let sizes = unsafe { gpu.stream().driver().parameter_sizes(function) }?;
            // SAFETY: the caller's promise.
            let mut pointers =
                unsafe { std::slice::from_raw_parts(arguments, sizes.len()) }.to_vec();
            let (mut addresses, mut copies) = (vec![0u64; sizes.len()], Vec::new());
            let all = pointers.iter_mut().zip(&mut addresses).zip(sizes);
            for ((pointer, address), _) in all.filter(|it| it.1 == size_of::<u64>()) {
                // SAFETY: the argument has that size. No count is as large as an address.
                let value = unsafe { pointer.cast::<*mut u8>().read_unaligned() };
                let Some(weight) = host.absent_at(value.addr()) else { continue };
                let (pool, len) = (Some(Arc::clone(&gpu.pool)), weight.len());
                // SAFETY: those are the weight's bytes.
                let storage = unsafe { host.borrow(pool, value.with_addr(weight.start), len) };
                let bytes = Tensor::over(storage, DType::U8, [len][..].into(), [1][..].into(), 0);
                let copy = on_gpu(Context::new(gpu, &host.account), &bytes)?;
                *address = copy.device_address()? + (value.addr() - weight.start) as u64;
                *pointer = std::ptr::from_mut(address).cast();
                copies.push(copy);
            }
            let patched = pointers.as_mut_ptr();
            cuda::with_driver(|driver| call(driver, patched))
        })
    })
}

/// For a call that keeps an address, and so cannot be given a copy for one use.
pub(super) fn check_not_absent(address: *mut c_void) -> Result<(), Error> {
    match with_current(|host| host.absent_at(address.addr())).flatten() {
        None => Ok(()),
        Some(_) => Err(Error::Invalid(
            "a tensor map cannot take a weight from storage; give the model more memory".into(),
        )),
    }
}
