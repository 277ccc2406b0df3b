//! The constants of an artifact that was exported without them.
//!
//! No call tells their shapes or strides, and without those a checkpoint could give wrong numbers
//! silently. So we read the model's own table, which has begun alike from torch 2.6 to 2.16.

use std::slice;

use aotload_tensor::{DEVICE_CUDA, extent};

use crate::backend::Handle;
use crate::system::Name;
use crate::{ConstantRecord, DType, Error, Library};

/// A `std::vector`.
#[repr(C)]
struct Vector<T> {
    start: *const T,
    end: *const T,
    _capacity: *const T,
}

impl<T> Vector<T> {
    fn bytes(&self) -> usize {
        self.end.addr().wrapping_sub(self.start.addr())
    }
}

/// The start of torch's `AOTInductorModelBase`.
#[repr(C)]
struct Model {
    inputs: Vector<Name>,
    outputs: Vector<Name>,
    constants: Vector<Entry>,
}

/// The start of its `ConstInfo`.
#[repr(C)]
struct Entry {
    key: Name,
    sizes: Vector<usize>,
    strides: Vector<usize>,
    dtype: i32,
    /// Zeroed padding, in versions that keep all constants on one device.
    device: i32,
}

pub(super) fn constants(
    library: &Library,
    container: Handle,
    model: Handle,
) -> Result<Vec<ConstantRecord>, Error> {
    let unknown =
        || Error::Invalid("this version of torch hides a weightless export's constants".into());
    let api = &library.api;
    let inputs = library.list(container, api.input_count, api.input_name)?;
    let outputs = library.list(container, api.output_count, api.output_name)?;
    let keys = library.list(container, api.constant_count, api.constant_key)?;
    // SAFETY: the model is live and larger than this, and any bits are valid pointers.
    let model = unsafe { &*model.cast::<Model>() };
    let pitch = model.constants.bytes() / keys.len().max(1);
    if [model.inputs.bytes(), model.outputs.bytes()] != [inputs, outputs].map(|it| 8 * it.len())
        || pitch * keys.len() != model.constants.bytes()
        || !(size_of::<Entry>()..1024).contains(&pitch)
        || !pitch.is_multiple_of(align_of::<Entry>())
    {
        return Err(unknown());
    }
    // SAFETY: three lengths have shown that this is the table, and the entry lies in it.
    let entry = |at: usize| unsafe { &*model.constants.start.byte_add(at * pitch) };
    let entries = Vec::from_iter((0..keys.len()).map(entry));
    if entries
        .iter()
        .zip(&keys)
        .any(|(it, key)| it.key != *key || it.sizes.bytes() != it.strides.bytes())
    {
        return Err(unknown());
    }
    let has_devices = entries.iter().any(|entry| entry.device == DEVICE_CUDA);
    let record = |entry: &Entry| {
        let [sizes, strides] = [&entry.sizes, &entry.strides].map(|list| match list.bytes() / 8 {
            0 => &[],
            // SAFETY: the entry has its own key, and two vectors of one length where they belong.
            len => unsafe { slice::from_raw_parts(list.start, len) },
        });
        let on_gpu =
            if has_devices { entry.device == DEVICE_CUDA } else { library.host().settings.is_cuda };
        let dtype = DType::from_code(entry.dtype)?;
        let bytes = 0..extent(dtype, sizes, strides, 0)?;
        Ok(ConstantRecord { bytes, ..ConstantRecord::new(dtype, sizes, strides, on_gpu) })
    };
    let entries = entries.into_iter().zip(library.folded(container)?);
    entries.filter(|(_, folded)| !folded).map(|(entry, _)| record(entry)).collect()
}
