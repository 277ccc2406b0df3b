//! Tensors to and from DLPack capsules. No element is copied.

use aotload::{Device, RawParts};
use aotload_bindings::dlpack;
use dlpark::python::{ExportRequest, ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{InputError, exception};

/// A capsule, and the name of its elements' type if it holds them as unsigned integers.
#[derive(FromPyObject)]
pub struct Offer<'py>(Bound<'py, PyAny>, Option<String>);

impl Offer<'_> {
    pub fn take(&self) -> PyResult<Taken> {
        let Self(capsule, dtype_name) = self;
        let managed = from_dlpack(capsule.as_borrowed(), None, None)?;
        let parts = match &managed {
            ImportedDlpack::Legacy(it) => dlpack::parts_of(it, dtype_name.as_deref()),
            ImportedDlpack::Versioned(it) => dlpack::parts_of(it, dtype_name.as_deref()),
        };
        Ok(Taken { parts: parts.map_err(refusal)?, owner: Box::new(managed) })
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
        dlpack::device_of(self.tensor.device()).into()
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
        let (device, flags) = (dlpack::device_of(self.tensor.device()), DlpackFlags::empty());
        request.export_zero_copy(py, device, flags, || self.managed(), || self.managed())
    }

    fn __repr__(&self) -> String {
        format!("<aotload.Tensor {} {:?} on {}>", self.dtype(), self.tensor.shape(), self.device())
    }
}

impl Tensor {
    fn managed<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        // SAFETY: a clone keeps the tensor's elements.
        unsafe { dlpack::export(self.tensor.raw_parts(), self.as_bits, self.tensor.clone()) }
            .map_err(refusal)
    }
}

fn refusal(error: dlpack::Error) -> PyErr {
    match error {
        dlpack::Error::Unsupported(problem) => InputError::new_err(problem),
        dlpack::Error::Layout(problem) => PyBufferError::new_err(problem),
    }
}
