//! Tensors to and from DLPack capsules. No element is copied.

use aotload::{DType, Device, RawParts};
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::{ExportRequest, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{InputError, exception};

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

fn described(dtype: DType, code: Code) -> DLDataType {
    DLDataType { code, bits: (8 * dtype.size()) as u8, lanes: 1 }
}

/// A capsule, and the name of its elements' type if it holds them as unsigned integers.
#[derive(FromPyObject)]
pub struct Offer<'py>(Bound<'py, PyAny>, Option<String>);

impl Offer<'_> {
    pub fn take(&self) -> PyResult<Taken> {
        let Self(capsule, dtype_name) = self;
        let managed = from_dlpack(capsule.as_borrowed(), None, None)?;
        let view = managed.validate().map_err(buffer_error)?;
        let is_its_type = |&&(dtype, code): &&(DType, Code)| match dtype_name {
            Some(name) => {
                dtype.to_string() == *name && described(dtype, Code::UINT) == view.dtype()
            }
            None => described(dtype, code) == view.dtype(),
        };
        let Some(&(dtype, _)) = CODES.iter().find(is_its_type) else {
            let name = dtype_name.clone().unwrap_or_else(|| format!("{:?}", view.dtype()));
            return Err(InputError::new_err(format!("no artifact takes elements of {name}")));
        };
        let device = match view.device() {
            DLDevice { device_type: DLDeviceType::CPU | DLDeviceType::CUDAHOST, .. } => Device::Cpu,
            DLDevice { device_type: DLDeviceType::CUDA, device_id } => {
                Device::Cuda(device_id as usize)
            }
            other => return Err(InputError::new_err(format!("no artifact runs on {other:?}"))),
        };
        let counts = |values: &[i64]| {
            let counts = values.iter().map(|&value| usize::try_from(value));
            counts.collect::<Result<_, _>>().map_err(|_| buffer_error("a stride is negative"))
        };
        let parts = RawParts {
            data: view.data_ptr().cast::<u8>().cast_mut().wrapping_add(view.byte_offset() as usize),
            device,
            dtype,
            shape: counts(view.shape())?,
            strides: counts(&view.strides_or_compact().map_err(buffer_error)?)?,
        };
        if managed.flags().contains(DlpackFlags::READ_ONLY) {
            return Err(buffer_error("a model may write to its inputs, and this one is read-only"));
        }
        Ok(Taken { parts, owner: Box::new(managed) })
    }
}

/// The contents of a capsule, which need no GIL.
pub struct Taken {
    parts: RawParts,
    owner: Box<dyn Send + Sync>,
}

// SAFETY: the address is of memory that the owner keeps, and that belongs to no thread.
unsafe impl Send for Taken {}

impl Taken {
    /// Each capsule's producer must have been given the model's stream, if it is on a GPU.
    pub fn tensors(
        all: Vec<Self>,
        model: &aotload::Model,
    ) -> Result<Vec<aotload::Tensor>, aotload::Error> {
        // SAFETY: DLPack promises that the memory is valid until the deleter is called, and ready
        // on the stream that its producer was given.
        all.into_iter().map(|it| unsafe { model.borrow_tensor(&it.parts, it.owner) }).collect()
    }
}

/// A result, for the `from_dlpack` of any array library. A model takes it as an input too.
#[pyclass(frozen, module = "aotload")]
pub struct Tensor {
    tensor: aotload::Tensor,
    /// Whether it is offered as unsigned integers, for a library that lacks its type.
    as_bits: bool,
}

impl From<aotload::Tensor> for Tensor {
    fn from(tensor: aotload::Tensor) -> Self {
        Self { tensor, as_bits: false }
    }
}

#[pymethods]
impl Tensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// PyTorch's name for the type of the elements, such as "bfloat16".
    #[getter]
    fn dtype(&self) -> String {
        self.tensor.dtype().to_string()
    }

    /// "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    fn _on_host(&self, py: Python, as_bits: bool) -> PyResult<Self> {
        let tensor = match self.tensor.device() {
            Device::Cpu => self.tensor.clone(),
            _ => py.detach(|| self.tensor.to_host()).map_err(exception)?,
        };
        Ok(Self { tensor, as_bits })
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        self.dlpack_device().into()
    }

    /// The run has ended, so the elements are ready on whichever stream is given.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        let (device, flags) = (self.dlpack_device(), DlpackFlags::empty());
        request.export_zero_copy(py, device, flags, || self.managed(), || self.managed())
    }

    fn __repr__(&self) -> String {
        format!("<aotload.Tensor {} {:?} on {}>", self.dtype(), self.tensor.shape(), self.device())
    }
}

impl Tensor {
    fn dlpack_device(&self) -> DLDevice {
        match self.tensor.device() {
            Device::Cuda(index) => DLDevice::cuda(index as i32),
            _ => DLDevice::CPU,
        }
    }

    fn managed<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let RawParts { data, dtype, shape, strides, .. } = self.tensor.raw_parts();
        let code = CODES.iter().find(|(known, _)| *known == dtype).map(|(_, code)| *code);
        let code = if self.as_bits { Some(Code::UINT) } else { code };
        let code = code.ok_or_else(|| buffer_error(format!("DLPack has no {dtype}")))?;
        let keeper = Box::new(self.tensor.clone());
        let mut header =
            Dynamic::new(shape, strides).initialize_as(keeper).map_err(buffer_error)?;
        header
            .set_data(data.cast())
            .set_device(self.dlpack_device())
            .set_dtype(described(dtype, code));
        // SAFETY: the header describes the tensor, a clone of which it keeps until its deleter runs.
        Ok(unsafe { header.finish() })
    }
}

fn buffer_error(problem: impl ToString) -> PyErr {
    PyBufferError::new_err(problem.to_string())
}
