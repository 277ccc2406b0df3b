//! Finds the tensors of safetensors files, as byte ranges.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use safetensors::SafeTensors;
use serde_json::Value;

use crate::open::{MappedFile, Part};
use crate::{DType, ErrorKind};

pub(super) struct Stored {
    /// `None` for a type that no artifact has.
    pub dtype: Option<DType>,
    pub dtype_name: String,
    pub shape: Vec<usize>,
    pub part: Part,
    path: PathBuf,
}

/// A folder stands for the `.safetensors` files in it.
pub(crate) fn files_in(paths: &[PathBuf]) -> Result<Vec<PathBuf>, ErrorKind> {
    let mut all = Vec::new();
    for path in paths {
        let list = || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect();
        let files: io::Result<Vec<_>> = if path.is_dir() { list() } else { Ok(vec![path.clone()]) };
        let mut files = files.map_err(|error| unreadable(path, &error))?;
        if files.iter().any(|file| file.ends_with("adapter_config.json")) {
            let problem = "has an adapter, which only `aotload export` merges; merge it, or name the files to use";
            return Err(ErrorKind::WrongWeights(format!("{} {problem}", path.display())));
        }
        files.retain(|file| file == path || file.extension().is_some_and(|it| it == "safetensors"));
        files.sort();
        all.extend(files);
    }
    Ok(all)
}

pub(super) fn read_all(paths: &[PathBuf]) -> Result<BTreeMap<String, Stored>, ErrorKind> {
    let mut tensors = BTreeMap::new();
    files_in(paths)?.iter().try_for_each(|file| read(file, &mut tensors))?;
    Ok(tensors)
}

/// Whether the `config.json` beside a tensor's file says that the embedding gives the logits too.
pub(super) fn ties_embeddings(tensor: &Stored) -> Result<bool, ErrorKind> {
    let path = tensor.path.with_file_name("config.json");
    let read = || {
        let text = fs::read_to_string(&path)?;
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        Ok(config["tie_word_embeddings"] == true)
    };
    read().or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Ok(false),
        _ => Err(unreadable(&path, &error)),
    })
}

fn unreadable(path: &Path, error: &io::Error) -> ErrorKind {
    ErrorKind::WrongWeights(format!("{} cannot be read: {error}", path.display()))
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
        tensors.insert(
            name,
            Stored { dtype, dtype_name, shape: info.shape.clone(), part, path: path.into() },
        );
    }
    Ok(())
}
