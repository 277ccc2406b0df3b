//! `aotload_tensor`

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use aotload::{DType, Device, RawParts};
use aotload_bindings::dlpack;
use dlpark::Managed;
use dlpark::ffi::{DLManagedTensorVersioned, DLPACK_MAJOR_VERSION};

use crate::arguments::{Array, List, MOST_ITEMS, Out, signed};
use crate::call::call;
use crate::error::{Error, Result};
use crate::object::{Mut, Opaque, Ref};

const CPU: c_int = -1;
/// As in PyTorch.
const MOST_DIMENSIONS: usize = 64;

pub struct Tensor {
    parts: RawParts,
    shape: Vec<i64>,
    strides: Vec<i64>,
    memory: Memory,
}

/// What keeps the elements alive.
#[derive(Clone)]
enum Memory {
    Ours(aotload::Tensor),
    /// Each run borrows it anew, since memory on a GPU is tied to the model that uses it.
    Callers(Arc<dyn Send + Sync>),
}

impl Opaque for Tensor {
    const NAME: &str = "aotload_tensor";
    const TAG: [u8; 8] = *b"aotTENSR";
}

impl From<aotload::Tensor> for Tensor {
    fn from(tensor: aotload::Tensor) -> Self {
        Self::new(tensor.raw_parts(), Memory::Ours(tensor))
    }
}

impl Tensor {
    fn new(parts: RawParts, memory: Memory) -> Self {
        let [shape, strides] = [&parts.shape, &parts.strides].map(|it| signed(it.iter().copied()));
        Self { parts, shape, strides, memory }
    }

    /// `owner` is only called if the parts are sound, so a refused tensor stays the caller's.
    fn of_caller<T: Send + Sync + 'static>(
        parts: RawParts,
        owner: impl FnOnce() -> T,
    ) -> Result<Self> {
        let RawParts { data, dtype, shape, strides, .. } = &parts;
        if !shape.contains(&0) {
            let add = |last: usize, (size, stride): (&usize, &usize)| {
                last.checked_add((size - 1).checked_mul(*stride)?)
            };
            let last = shape.iter().zip(strides).try_fold(0, add);
            if last.is_none_or(|last| last >= isize::MAX as usize / dtype.size()) {
                return Err(too_large(shape));
            } else if data.is_null() {
                return Err(Error::null("data"));
            }
        }
        Ok(Self::new(parts, Memory::Callers(Arc::new(owner()))))
    }
}

fn too_large(shape: &[usize]) -> Error {
    Error::argument(format!("a tensor of shape {shape:?} is larger than any memory"))
}

/// The tensors in `list` as the model takes them, once the work on `stream` has been done.
pub fn ready_for(
    model: &aotload::Model,
    name: &str,
    list: &Array<Mut<Tensor>>,
    stream: *mut c_void,
) -> Result<Vec<aotload::Tensor>> {
    let ready = |(index, tensor): (usize, &Mut<Tensor>)| {
        let tensor = tensor.get("").or_else(|_| tensor.get(&format!("{name}[{index}]")))?;
        Ok(match &tensor.memory {
            Memory::Ours(tensor) => tensor.clone(),
            // SAFETY: the caller keeps the memory until its owner is dropped, and we wait for its
            // stream below.
            Memory::Callers(owner) => unsafe { model.borrow_tensor(&tensor.parts, owner.clone()) }?,
        })
    };
    let tensors = list.read(name, MOST_ITEMS)?.iter().enumerate().map(ready);
    let tensors: Vec<aotload::Tensor> = tensors.collect::<Result<_>>()?;
    let are_on_gpu =
        model.cuda_stream().is_some() && tensors.iter().any(|it| it.device() != Device::Cpu);
    if are_on_gpu || !stream.is_null() {
        // SAFETY: the caller passes a live stream, or null.
        unsafe { model.wait_for_stream(stream) }?;
    }
    Ok(tensors)
}

type ReleaseCallback = Option<unsafe extern "C" fn(*mut c_void)>;

struct Release(ReleaseCallback, *mut c_void);

// SAFETY: the header says that any thread may make the call, and nothing else uses the context.
unsafe impl Send for Release {}
// SAFETY: a shared reference does nothing.
unsafe impl Sync for Release {}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: the caller has asked for this one call.
            unsafe { release(self.1) }
        }
    }
}

fn dtype_of(code: c_int) -> Result<DType> {
    DType::from_code(code).map_err(|_| Error::argument(format!("dtype {code} is no element type")))
}

fn counts(list: &Array<i64>, name: &str) -> Result<Vec<usize>> {
    let values = list.read(name, MOST_DIMENSIONS)?;
    let counts = values.iter().map(|&value| usize::try_from(value).ok()).collect::<Option<_>>();
    counts.ok_or_else(|| Error::argument(format!("{name} {values:?} has a negative entry")))
}

fn row_major(shape: &[usize]) -> Result<Vec<usize>> {
    let (mut strides, mut step) = (vec![0; shape.len()], 1usize);
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        (*stride, step) = (step, step.checked_mul(size.max(1)).ok_or_else(|| too_large(shape))?);
    }
    Ok(strides)
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_wrap(
    data: *mut c_void,
    dtype: c_int,
    ndim: usize,
    shape: List<i64>,
    strides: List<i64>,
    device: c_int,
    release: ReleaseCallback,
    context: *mut c_void,
    tensor: Out<Mut<Tensor>>,
) -> Mut<Error> {
    let is_row_major = strides.is_null();
    // SAFETY: the header gives both lists this count.
    let (shape, strides) = unsafe { (shape.with_len(ndim), strides.with_len(ndim)) };
    tensor.make("tensor", || {
        let (dtype, shape) = (dtype_of(dtype)?, counts(&shape, "shape")?);
        let strides = if is_row_major { row_major(&shape) } else { counts(&strides, "strides") }?;
        let device = match device {
            CPU => Device::Cpu,
            0.. => Device::Cuda(device as usize),
            _ => {
                return Err(Error::argument(format!(
                    "device {device} is neither the CPU nor a GPU"
                )));
            }
        };
        let parts = RawParts { data: data.cast(), device, dtype, shape, strides };
        Tensor::of_caller(parts, || Release(release, context))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_from_dlpack(
    managed: *mut DLManagedTensorVersioned,
    tensor: Out<Mut<Tensor>>,
) -> Mut<Error> {
    tensor.make("tensor", || {
        if managed.is_null() {
            return Err(Error::null("managed"));
        }
        // SAFETY: every version of the structure starts so. dlpark would delete one that it refuses.
        let major = unsafe { (*managed).version.major };
        if major != DLPACK_MAJOR_VERSION {
            return Err(Error::argument(format!(
                "managed is of DLPack {major}, and must be a DLManagedTensorVersioned of DLPack 1"
            )));
        }
        // SAFETY: the caller passes a valid tensor, and it is only dropped if it becomes ours.
        let managed = unsafe { Managed::from_raw(managed) }.map_err(Error::argument)?;
        let managed = ManuallyDrop::new(managed);
        Tensor::of_caller(dlpack::parts_of(&managed, None)?, || ManuallyDrop::into_inner(managed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_to_dlpack(
    tensor: Ref<Tensor>,
    managed: Out<*mut DLManagedTensorVersioned>,
) -> Mut<Error> {
    call(|| {
        managed.require("managed")?;
        managed.set(ptr::null_mut());
        let Tensor { parts, memory, .. } = tensor.get("tensor")?;
        // SAFETY: a clone of the memory keeps the elements alive.
        managed.set(unsafe { dlpack::export(parts.clone(), false, memory.clone()) }?.into_raw());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_layout(
    tensor: Ref<Tensor>,
    dtype: Out<c_int>,
    ndim: Out<usize>,
    shape: Out<List<i64>>,
    strides: Out<List<i64>>,
) -> Mut<Error> {
    call(|| {
        let tensor = tensor.get("tensor")?;
        dtype.set(tensor.parts.dtype.code());
        ndim.set(tensor.shape.len());
        shape.set(List::of(&tensor.shape));
        strides.set(List::of(&tensor.strides));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_data(
    tensor: Ref<Tensor>,
    data: Out<*mut c_void>,
    device: Out<c_int>,
) -> Mut<Error> {
    call(|| {
        let parts = &tensor.get("tensor")?.parts;
        data.set(parts.data.cast());
        device.set(if let Device::Cuda(index) = parts.device { index as c_int } else { CPU });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_copy_to(
    tensor: Ref<Tensor>,
    buffer: *mut c_void,
    dtype: c_int,
    count: usize,
) -> Mut<Error> {
    call(|| {
        let Memory::Ours(tensor) = &tensor.get("tensor")?.memory else {
            return Err(Error::argument(
                "tensor is over the caller's own memory, and not a result",
            ));
        };
        let (dtype, own_dtype, shape) = (dtype_of(dtype)?, tensor.dtype(), tensor.shape());
        let own_count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        if (dtype, count) != (own_dtype, own_count) {
            return Err(Error::argument(format!(
                "the buffer has {count} of {dtype}, and the tensor {own_count} of {own_dtype}, in the shape {shape:?}"
            )));
        } else if count > 0 {
            if buffer.is_null() {
                return Err(Error::null("buffer"));
            }
            let bytes = tensor.to_bytes()?;
            // SAFETY: the caller passes room for so many elements, and `bytes` is a new copy.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), bytes.len()) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_tensor_free(tensor: Mut<Tensor>) {
    tensor.free();
}
