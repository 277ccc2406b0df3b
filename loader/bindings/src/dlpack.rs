//! Tensors to and from DLPack's structures. No element is copied.

use aotload::{DType, Device, RawParts};
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};

const CODES: [(DType, Code); 17] = [
    (DType::Bool, Code::BOOL),
    (DType::U8, Code::UINT),
    (DType::U16, Code::UINT),
    (DType::U32, Code::UINT),
    (DType::U64, Code::UINT),
    (DType::I8, Code::INT),
    (DType::I16, Code::INT),
    (DType::I32, Code::INT),
    (DType::I64, Code::INT),
    (DType::F8E4M3, Code::FLOAT8_E4M3FN),
    (DType::F8E5M2, Code::FLOAT8_E5M2),
    (DType::Bf16, Code::BFLOAT),
    (DType::F16, Code::FLOAT),
    (DType::F32, Code::FLOAT),
    (DType::F64, Code::FLOAT),
    (DType::Complex64, Code::COMPLEX),
    (DType::Complex128, Code::COMPLEX),
];

/// Why a tensor cannot be exchanged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No artifact could take it.
    #[error("{0}")]
    Unsupported(String),
    /// Its memory is not laid out, or not offered, as it must be.
    #[error("{0}")]
    Layout(String),
}

fn layout_error(problem: impl ToString) -> Error {
    Error::Layout(problem.to_string())
}

fn described(dtype: DType, code: Code) -> DLDataType {
    DLDataType { code, bits: (8 * dtype.size()) as u8, lanes: 1 }
}

/// As NumPy and PyTorch would call it.
fn type_name(DLDataType { code, bits, lanes }: DLDataType) -> String {
    let element = match code {
        Code::INT => format!("int{bits}"),
        Code::UINT => format!("uint{bits}"),
        Code::FLOAT => format!("float{bits}"),
        Code::BFLOAT => format!("bfloat{bits}"),
        Code::COMPLEX => format!("complex{bits}"),
        Code::FLOAT8_E4M3FNUZ => "float8_e4m3fnuz".into(),
        Code::FLOAT8_E5M2FNUZ => "float8_e5m2fnuz".into(),
        Code::FLOAT8_E8M0FNU => "float8_e8m0fnu".into(),
        Code::FLOAT4_E2M1FN => "float4_e2m1fn".into(),
        Code(other) => format!("the {bits}-bit type with DLPack's code {other}"),
    };
    if lanes == 1 { element } else { format!("{element} in vectors of {lanes}") }
}

/// Where the elements of another library's tensor lie. `dtype_name` is their true type, if that
/// library offers them as unsigned integers.
pub fn parts_of<M: ManagedTensorBase>(
    managed: &Managed<M>,
    dtype_name: Option<&str>,
) -> Result<RawParts, Error> {
    let view = managed.validate().map_err(layout_error)?;
    let is_its_type = |&&(dtype, code): &&(DType, Code)| match dtype_name {
        Some(name) => dtype.to_string() == name && described(dtype, Code::UINT) == view.dtype(),
        None => described(dtype, code) == view.dtype(),
    };
    let Some(&(dtype, _)) = CODES.iter().find(is_its_type) else {
        let name = dtype_name.map_or_else(|| type_name(view.dtype()), String::from);
        return Err(Error::Unsupported(format!("no artifact takes elements of {name}")));
    };
    let DLDevice { device_type, device_id } = view.device();
    let device = match (device_type, usize::try_from(device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Device::Cpu,
        (DLDeviceType::CUDA, Ok(index)) => Device::Cuda(index),
        (DLDeviceType(other), _) => {
            return Err(Error::Unsupported(format!(
                "a tensor must be on the CPU or a CUDA GPU, not on device {device_id} of DLPack's type {other}"
            )));
        }
    };
    if managed.flags().contains(DlpackFlags::READ_ONLY) {
        return Err(layout_error("a model may write to its inputs, and this one is read-only"));
    }
    let counts = |values: &[i64]| {
        let counts = values.iter().map(|&value| usize::try_from(value));
        counts.collect::<Result<_, _>>().map_err(|_| layout_error("a stride is negative"))
    };
    Ok(RawParts {
        data: view.data_ptr().cast::<u8>().cast_mut().wrapping_add(view.byte_offset() as usize),
        device,
        dtype,
        shape: counts(view.shape())?,
        strides: counts(&view.strides_or_compact().map_err(layout_error)?)?,
    })
}

/// DLPack's name for a device.
pub fn device_of(device: Device) -> DLDevice {
    match device {
        Device::Cuda(index) => DLDevice::cuda(index as i32),
        _ => DLDevice::CPU,
    }
}

/// A tensor for another library. With `as_bits` it has unsigned integers, for a library that lacks
/// its type.
///
/// # Safety
/// The elements must stay valid until `keeper` is dropped.
pub unsafe fn export<M: ManagedTensorBase>(
    parts: RawParts,
    as_bits: bool,
    keeper: impl Send + 'static,
) -> Result<Managed<M>, Error> {
    let RawParts { data, device, dtype, shape, strides } = parts;
    let code = CODES.iter().find(|(known, _)| *known == dtype).map(|(_, code)| *code);
    let code = if as_bits { Some(Code::UINT) } else { code };
    let code = code.ok_or_else(|| layout_error(format!("DLPack has no {dtype}")))?;
    let mut header =
        Dynamic::new(shape, strides).initialize_as(Box::new(keeper)).map_err(layout_error)?;
    header.set_data(data.cast()).set_device(device_of(device)).set_dtype(described(dtype, code));
    // SAFETY: the header describes the elements, and holds their keeper until its deleter runs.
    Ok(unsafe { header.finish() })
}
