//! The arguments of `aotload.load`, as the library's options.

use std::fmt::Display;
use std::path::PathBuf;

use aotload::{Backend, ByteSize, LoadMode, LoadOptions};
use pyo3::prelude::*;

use crate::errors::{InputError, exception};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    device: Option<String>,
    model_name: Option<String>,
    weights: Vec<PathBuf>,
    backend: Option<String>,
    libtorch: Option<PathBuf>,
    op_libraries: Vec<PathBuf>,
    threads: Option<usize>,
    exporter_cores: Option<usize>,
    num_runners: usize,
    seed: Option<u64>,
    check_inputs: bool,
    trust_inputs: bool,
    allow_small_sizes: bool,
    load_mode: Option<String>,
    chunk_size: Option<String>,
    readers: Option<usize>,
    device_memory: Option<String>,
    reserve: Option<String>,
    offload: bool,
    cuda_graphs: Option<bool>,
}

impl Options {
    pub fn into_load_options(self) -> PyResult<LoadOptions> {
        let mut options = LoadOptions::new()
            // As under torch: weights may follow the load.
            .defer_weights(self.weights.is_empty())
            .check_inputs(self.check_inputs)
            .trust_inputs(self.trust_inputs)
            .allow_small_sizes(self.allow_small_sizes)
            .threads(self.threads.unwrap_or(0))
            .readers(self.readers.unwrap_or(0))
            .runners(self.num_runners)
            .offload(self.offload);
        options = self.exporter_cores.into_iter().fold(options, LoadOptions::exporter_cores);
        options = self.seed.into_iter().fold(options, LoadOptions::seed);
        options = self.cuda_graphs.into_iter().fold(options, LoadOptions::cuda_graphs);
        options = self.weights.into_iter().fold(options, LoadOptions::weights);
        options = self.op_libraries.into_iter().fold(options, LoadOptions::operator_library);
        if let Some(device) = self.device {
            options = options.device(device.parse().map_err(exception)?);
        }
        if let Some(name) = self.model_name {
            options = options.model(name);
        }
        if let Some(name) = self.backend {
            options =
                options.backend(one_of(&[Backend::Native, Backend::Libtorch], "backend", &name)?);
        }
        if let Some(folder) = self.libtorch {
            options = options.libtorch(folder);
        }
        if let Some(name) = self.load_mode {
            let modes = [LoadMode::Mmap, LoadMode::Read, LoadMode::Direct];
            options = options.load_mode(one_of(&modes, "load_mode", &name)?);
        }
        if let Some(size) = self.chunk_size {
            options = options.chunk_bytes(bytes(&size)? as usize);
        }
        if let Some(size) = self.device_memory {
            options = options.device_memory(bytes(&size)?);
        }
        if let Some(size) = self.reserve {
            options = options.reserve(bytes(&size)?);
        }
        Ok(options)
    }
}

pub fn bytes(size: &str) -> PyResult<u64> {
    size.parse().map(|ByteSize(bytes)| bytes).map_err(exception)
}

fn one_of<T: Copy + Display>(choices: &[T], argument: &str, given: &str) -> PyResult<T> {
    choices.iter().copied().find(|choice| choice.to_string() == given).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(T::to_string)).join(", ");
        InputError::new_err(format!("{argument} is {names} or None, not {given:?}"))
    })
}
