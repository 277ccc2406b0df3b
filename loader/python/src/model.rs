//! A loaded model, on flat lists of tensors. Whatever takes time does so without the GIL.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aotload::{Device, ErrorKind};
use aotload_bindings::options::of_model;
use pyo3::prelude::*;

use crate::dlpack::{Offer, Taken, Tensor};
use crate::errors::exception;
use crate::options::Options;
use crate::profile::{self, Parts};
use crate::shared::Shared;

#[pyclass(frozen, module = "aotload._native")]
pub struct Model(Shared<aotload::Model>);

/// A key, and if the artifact tells them, a type and the least and the most of each size.
type InputKind = (String, Option<(String, Vec<(usize, usize)>)>);

#[pymethods]
impl Model {
    /// `gpu_index` is the GPU to use, should the artifact turn out to need one.
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        options: Options,
        gpu_index: Option<usize>,
        profile: bool,
    ) -> PyResult<Self> {
        let options = options.read(of_model)?.profile(profile);
        // SAFETY: Python has no `unsafe`. As with torch's loader, the caller trusts the file.
        let load = |options: &aotload::LoadOptions| unsafe { options.load(&path) };
        let on_gpu = gpu_index.map(|index| options.clone().device(Device::Cuda(index)));
        let model = py.detach(|| match on_gpu.as_ref().map(load) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::WrongDevice(_)) => load(&options),
            Some(outcome) => outcome,
            None => load(&options),
        });
        Ok(Self(Shared::new(model.map_err(exception)?)))
    }

    #[staticmethod]
    fn metadata_of(
        py: Python,
        path: PathBuf,
        model_name: Option<String>,
    ) -> PyResult<BTreeMap<String, String>> {
        let options =
            model_name.into_iter().fold(aotload::LoadOptions::new(), |it, name| it.model(name));
        Ok(py.detach(|| options.inspect(path)).map_err(exception)?.metadata)
    }

    fn run(
        &self,
        py: Python,
        inputs: Vec<Offer>,
        key: Option<u64>,
    ) -> PyResult<Vec<Option<Tensor>>> {
        let inputs: Vec<Taken> = inputs.iter().map(Offer::take).collect::<PyResult<_>>()?;
        // The inputs come back, since freeing an array takes the GIL.
        let (outputs, _inputs) = self.0.read(py, |model| {
            let inputs = Taken::tensors(inputs, model)?;
            Ok((model.run_seeded(&inputs, key)?, inputs))
        })?;
        Ok(outputs.into_iter().map(|it| (!it.is_none()).then(|| it.into())).collect())
    }

    fn draws_random_numbers(&self, py: Python) -> PyResult<bool> {
        self.0.read(py, |model| Ok(model.draws_random_numbers()))
    }

    /// If they are to be shared, gives the names of those that had to be copied into another layout.
    fn write_constants(
        &self,
        py: Python,
        values: Vec<(String, Offer)>,
        share: bool,
    ) -> PyResult<Vec<String>> {
        let taken = values.iter().map(|(_, it)| it.take()).collect::<PyResult<_>>()?;
        let names = Vec::from_iter(values.iter().map(|(name, _)| &**name));
        self.0.write(py, |model| {
            let tensors = Taken::tensors(taken, model)?;
            let named = Vec::from_iter(names.into_iter().zip(&tensors));
            match share {
                // SAFETY: as with any array, Python leaves races on its elements to the program.
                true => unsafe { model.share_or_copy_constants(&named) },
                false => model.write_constants(&named).map(|()| Vec::new()),
            }
        })
    }

    fn take_profile(&self, py: Python) -> PyResult<Option<Parts>> {
        self.0.write(py, |model| Ok(profile::take(model)))
    }

    fn read_constant(&self, py: Python, name: &str) -> PyResult<Tensor> {
        self.0.read(py, |model| model.read_constant(name)).map(Tensor::from)
    }

    fn replace_weights(&self, py: Python, paths: Vec<PathBuf>) -> PyResult<Vec<String>> {
        self.0.write(py, |model| model.replace_named_weights(&paths))
    }

    fn read_ahead(&self, py: Python) -> PyResult<()> {
        self.0.write(py, |model| {
            model.read_ahead();
            Ok(())
        })
    }

    /// Each one's name, and whether it is a parameter.
    fn constants(&self, py: Python) -> PyResult<Vec<(String, bool)>> {
        self.0.read(py, |model| {
            Ok(model.constants().iter().map(|it| (it.name().into(), it.is_parameter())).collect())
        })
    }

    fn inputs(&self, py: Python) -> PyResult<Vec<InputKind>> {
        let kind = |input: &aotload::Input| {
            (
                input.dtype().to_string(),
                input.shape().iter().map(|it| (*it.start(), *it.end())).collect(),
            )
        };
        self.0.read(py, |model| {
            let keys = model.input_keys().iter().cloned().enumerate();
            Ok(keys.map(|(at, key)| (key, model.inputs().get(at).map(kind))).collect())
        })
    }

    fn call_spec(&self, py: Python) -> PyResult<[String; 2]> {
        self.0.read(py, |model| Ok(<[&str; 2]>::from(model.call_spec()).map(String::from)))
    }

    fn metadata(&self, py: Python) -> PyResult<BTreeMap<String, String>> {
        self.0.read(py, |model| Ok(model.metadata().clone()))
    }

    /// As JSON.
    fn report(&self, py: Python) -> PyResult<String> {
        self.0.read(py, |model| Ok(model.report().to_json().to_string()))
    }

    /// What its calls hold, and the most that they have held.
    fn working_memory(&self, py: Python) -> PyResult<(u64, u64)> {
        let memory = self.0.write(py, |model| Ok(model.working_memory()))?;
        Ok((memory.held_bytes, memory.peak_bytes))
    }

    /// As JSON.
    fn cuda_graphs(&self, py: Python) -> PyResult<String> {
        self.0.write(py, |model| Ok(model.cuda_graphs_json().to_string()))
    }

    /// By the index of their GPU: one, or none.
    fn cuda_streams(&self, py: Python) -> PyResult<BTreeMap<usize, usize>> {
        self.0.read(py, |model| {
            Ok(match (model.report().device, model.cuda_stream()) {
                (Device::Cuda(index), Some(stream)) => [(index, stream.addr())].into(),
                _ => BTreeMap::new(),
            })
        })
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }
}
