//! Finds the tensors of safetensors files, as byte ranges.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;

use crate::open::{MappedFile, Part};
use crate::{DType, ErrorKind};

pub(super) struct Stored {
    /// `None` for a type that no artifact has.
    pub dtype: Option<DType>,
    pub dtype_name: String,
    pub shape: Vec<usize>,
    pub part: Part,
}

/// A folder stands for the `.safetensors` files in it.
pub(super) fn read_all(paths: &[PathBuf]) -> Result<BTreeMap<String, Stored>, ErrorKind> {
    let mut tensors = BTreeMap::new();
    for path in paths {
        let mut files = match fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![path.clone()],
        };
        files.retain(|file| file == path || file.extension().is_some_and(|it| it == "safetensors"));
        files.sort();
        files.iter().try_for_each(|file| read(file, &mut tensors))?;
    }
    Ok(tensors)
}

fn read(path: &Path, tensors: &mut BTreeMap<String, Stored>) -> Result<(), ErrorKind> {
    let refuse = |problem: String| ErrorKind::WrongWeights(format!("{} {problem}", path.display()));
    let whole = Part::whole(MappedFile::open(path).map_err(|kind| match kind {
        ErrorKind::NotAnArtifact(what) => refuse(format!("is {what}")),
        other => refuse(other.to_string()),
    })?);
    let (header_len, header) = SafeTensors::read_metadata(whole.bytes())
        .map_err(|error| refuse(format!("is not a whole safetensors file: {error}")))?;
    let start = size_of::<u64>() + header_len;
    for (name, info) in header.tensors() {
        let (dtype_name, (first, end)) = (info.dtype.to_string(), info.data_offsets);
        let (dtype, part) =
            (DType::from_safetensors(&dtype_name), whole.part(start + first..start + end));
        tensors.insert(name, Stored { dtype, dtype_name, shape: info.shape.clone(), part });
    }
    Ok(())
}
