//! The safetensors files of `aotload run`, whose keys are the model's, or else positions.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use aotload::{DType, Model, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::terminal::failure::with_help;

pub struct InputFile<'a> {
    path: &'a Path,
    tensors: BTreeMap<String, Tensor>,
}

impl<'a> InputFile<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).with_context(|| format!("{name} cannot be read"))?;
        let file = SafeTensors::deserialize(&bytes)
            .with_context(|| format!("{name} is not a safetensors file"))?;
        let tensor = |(key, view): (String, TensorView)| {
            let dtype = DType::from_safetensors(&view.dtype().to_string()).with_context(|| {
                format!("input {key} in {name} is {}, which is not supported", view.dtype())
            })?;
            Ok((key, Tensor::from_bytes(dtype, view.shape(), view.data())?))
        };
        Ok(Self { path, tensors: file.tensors().into_iter().map(tensor).collect::<Result<_>>()? })
    }

    /// As many tensors as it has, and whether any went by a name.
    pub fn in_order_of(&self, model: &Model) -> Result<(Vec<Tensor>, bool)> {
        let fits = |keys: &&Vec<String>| keys.iter().all(|key| self.tensors.contains_key(key));
        let keys =
            model.possible_input_keys().iter().find(fits).map_or(model.input_keys(), Vec::as_slice);
        let is_named = self.tensors.keys().any(|key| key.parse::<usize>().is_err());
        let tensor = |position: usize| {
            let key =
                keys.get(position).filter(|_| is_named).cloned().unwrap_or(position.to_string());
            self.tensors.get(&key).cloned().ok_or_else(|| {
                let found = Vec::from_iter(self.tensors.keys().take(8));
                with_help(
                    format!("{} has no tensor called {key:?}, and has {found:?}", self.path.display()),
                    format!("call the inputs {keys:?}, or all of them by their positions among the model's flattened arguments"),
                )
            })
        };
        Ok(((0..self.tensors.len()).map(tensor).collect::<Result<_>>()?, is_named))
    }
}

/// A failure leaves an old file as it was.
pub fn write<'a>(path: &Path, tensors: impl Iterator<Item = (String, &'a Tensor)>) -> Result<()> {
    let tensors = Vec::from_iter(tensors);
    let contents: Vec<Vec<u8>> =
        tensors.iter().map(|(_, it)| it.to_bytes()).collect::<Result<_, _>>()?;
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.into_iter().zip(&contents) {
        let dtype: Dtype = serde_json::from_value(tensor.dtype().safetensors_name().into())
            .with_context(|| format!("safetensors cannot hold {}", tensor.dtype()))?;
        views.push((name, TensorView::new(dtype, tensor.shape().into(), bytes)?));
    }
    let bytes = safetensors::serialize(views, None)?;
    replace(path, &bytes).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // Renaming over a device or a pipe, such as /dev/stdout, would destroy it.
    if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
        return Ok(fs::write(path, bytes)?);
    }
    let path = path.canonicalize().unwrap_or(path.into());
    let mut draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.with_file_name("."))?;
    if let Ok(old) = fs::metadata(&path) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.write_all(bytes)?;
    draft.persist(path)?;
    Ok(())
}
