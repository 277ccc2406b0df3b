//! A loaded model, on flat lists of tensors. Whatever takes time does so without the GIL.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use aotload::{Device, ErrorKind};
use pyo3::prelude::*;

use crate::dlpack::{Offer, Tensor};
use crate::errors::{Error, exception};
use crate::options::Options;
use crate::report::LoadReport;

/// Its Python wrapper has threads take turns, so the mutex is never locked. It only lets Python
/// pass the model between them.
#[pyclass(module = "aotload._native")]
pub struct Model(Mutex<Option<aotload::Model>>);

#[pymethods]
impl Model {
    /// `gpu_index` is the GPU to use, should the artifact turn out to need one.
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        options: Options,
        gpu_index: Option<usize>,
    ) -> PyResult<Self> {
        let options = options.into_load_options()?;
        // SAFETY: Python has no `unsafe`. As with torch's loader, the caller trusts the file.
        let load = |options: &aotload::LoadOptions| unsafe { options.load(&path) };
        let on_gpu = gpu_index.map(|index| options.clone().device(Device::Cuda(index)));
        let model = py.detach(|| match on_gpu.as_ref().map(load) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::WrongDevice(_)) => load(&options),
            Some(outcome) => outcome,
            None => load(&options),
        });
        Ok(Self(Some(model.map_err(exception)?).into()))
    }

    fn run(&mut self, py: Python, inputs: Vec<Offer>) -> PyResult<Vec<Option<Tensor>>> {
        let model = self.open()?;
        let inputs: Vec<_> = inputs.iter().map(|it| it.take(model)).collect::<PyResult<_>>()?;
        let outputs = py.detach(|| model.run(&inputs)).map_err(exception)?;
        Ok(outputs.into_iter().map(|it| (!it.is_none()).then(|| it.into())).collect())
    }

    fn write_constants(
        &mut self,
        py: Python,
        values: Vec<(String, Offer)>,
        share: bool,
    ) -> PyResult<()> {
        let model = self.open()?;
        let tensors: Vec<_> =
            values.iter().map(|(_, it)| it.take(model)).collect::<PyResult<_>>()?;
        let named = Vec::from_iter(values.iter().map(|(name, _)| &**name).zip(&tensors));
        let write = || match share {
            // SAFETY: as with any array, Python leaves races on its elements to the program.
            true => unsafe { model.share_constants(&named) },
            false => model.write_constants(&named),
        };
        py.detach(write).map_err(exception)
    }

    fn read_constant(&mut self, py: Python, name: &str) -> PyResult<Tensor> {
        let model = self.open()?;
        py.detach(move || model.read_constant(name)).map(Tensor::from).map_err(exception)
    }

    fn replace_weights(&mut self, py: Python, paths: Vec<PathBuf>) -> PyResult<()> {
        let model = self.open()?;
        py.detach(|| model.replace_weights(&paths)).map_err(exception)
    }

    fn read_ahead(&mut self) -> PyResult<()> {
        self.open().map(aotload::Model::read_ahead)
    }

    /// Each one's name, and whether it is a parameter.
    fn constants(&mut self) -> PyResult<Vec<(String, bool)>> {
        Ok(self
            .open()?
            .constants()
            .iter()
            .map(|it| (it.name().into(), it.is_parameter()))
            .collect())
    }

    fn call_spec(&mut self) -> PyResult<[String; 2]> {
        Ok(<[&str; 2]>::from(self.open()?.call_spec()).map(String::from))
    }

    fn metadata(&mut self) -> PyResult<BTreeMap<String, String>> {
        Ok(self.open()?.metadata().clone())
    }

    fn report(&mut self) -> PyResult<LoadReport> {
        Ok(self.open()?.report().clone().into())
    }

    /// What its calls hold, and the most that they have held.
    fn working_memory(&mut self) -> PyResult<(u64, u64)> {
        let memory = self.open()?.working_memory();
        Ok((memory.held_bytes, memory.peak_bytes))
    }

    /// By the index of their GPU: one, or none.
    fn cuda_streams(&mut self) -> PyResult<BTreeMap<usize, usize>> {
        let model = self.open()?;
        Ok(match (model.report().device, model.cuda_stream()) {
            (Device::Cuda(index), Some(stream)) => [(index, stream.addr())].into(),
            _ => BTreeMap::new(),
        })
    }

    fn close(&mut self, py: Python) {
        let model = self.slot().take();
        py.detach(|| drop(model));
    }
}

impl Model {
    fn slot(&mut self) -> &mut Option<aotload::Model> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&mut self) -> PyResult<&mut aotload::Model> {
        self.slot().as_mut().ok_or_else(|| Error::new_err("the model has been closed"))
    }
}
