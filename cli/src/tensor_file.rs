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

const TYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bf16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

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
        let (dtype, _) =
            (TYPES.iter().find(|(_, theirs)| *theirs == view.dtype())).with_context(|| {
                format!("input {position} in {name} is {}, which is not supported", view.dtype())
            })?;
        Ok(Tensor::from_bytes(*dtype, view.shape(), view.data())?)
    };
    (0..file.len()).map(tensor).collect()
}

/// A failure leaves an old file as it was.
pub fn write(path: &Path, tensors: &[Tensor]) -> Result<()> {
    let contents: Vec<Vec<u8>> = tensors.iter().map(Tensor::to_bytes).collect::<Result<_, _>>()?;
    let mut views = Vec::new();
    for (position, (tensor, bytes)) in tensors.iter().zip(&contents).enumerate() {
        let (_, dtype) = (TYPES.iter().find(|(ours, _)| *ours == tensor.dtype()))
            .with_context(|| format!("safetensors cannot hold {}", tensor.dtype()))?;
        views.push((position.to_string(), TensorView::new(*dtype, tensor.shape().into(), bytes)?));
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
