//! The safetensors files of `aotload run`, whose keys are positions: "0", "1" and so on.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use aotload::{DType, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::failure::with_help;

pub fn read(path: &Path) -> Result<Vec<Tensor>> {
    let name = path.display();
    let bytes = fs::read(path).with_context(|| format!("{name} cannot be read"))?;
    let file = SafeTensors::deserialize(&bytes)
        .with_context(|| format!("{name} is not a safetensors file"))?;
    let tensor = |position: usize| {
        let Ok(view) = file.tensor(&position.to_string()) else {
            let mut keys = file.names();
            keys.sort_unstable();
            keys.truncate(8);
            return Err(with_help(
                format!("{name} has no tensor called \"{position}\", and has {keys:?}"),
                "call the inputs \"0\", \"1\" and so on, in the order of the model's flattened arguments",
            ));
        };
        let dtype = DType::from_safetensors(&view.dtype().to_string()).with_context(|| {
            format!("input {position} in {name} is {}, which is not supported", view.dtype())
        })?;
        Ok(Tensor::from_bytes(dtype, view.shape(), view.data())?)
    };
    (0..file.len()).map(tensor).collect()
}

/// A failure leaves an old file as it was.
pub fn write(path: &Path, tensors: &[Tensor]) -> Result<()> {
    let contents: Vec<Vec<u8>> = tensors.iter().map(Tensor::to_bytes).collect::<Result<_, _>>()?;
    let mut views = Vec::new();
    for (position, (tensor, bytes)) in tensors.iter().zip(&contents).enumerate() {
        let dtype: Dtype = serde_json::from_value(tensor.dtype().safetensors_name().into())
            .with_context(|| format!("safetensors cannot hold {}", tensor.dtype()))?;
        views.push((position.to_string(), TensorView::new(dtype, tensor.shape().into(), bytes)?));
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
    draft.write_all(bytes)?;
    draft.persist(path)?;
    Ok(())
}
