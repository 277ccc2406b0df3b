//! Finds the compiled library in a `.pt2`, which is a zip with uncompressed members.

use std::io::Cursor;
use std::ops::Range;

use zip::{CompressionMethod, ZipArchive};

use crate::ErrorKind;

/// What torch calls the model of a package that has only one.
const DEFAULT_MODEL: &str = "model";

/// The model that `member` is a library of: `[root/]data/aotinductor/MODEL/NAME.so`.
fn model_of(member: &str) -> Option<&str> {
    let parts: Vec<&str> = member.strip_suffix(".so")?.split('/').collect();
    match parts[..] {
        [.., "data", "aotinductor", model, _] => Some(model),
        _ => None,
    }
}

pub(super) fn find_library(file: &[u8]) -> Result<Range<usize>, ErrorKind> {
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(ErrorKind::damaged)?;
    let names: Vec<String> = archive.file_names().flatten().map(String::from).collect();
    let mut libraries: Vec<&String> =
        names.iter().filter(|name| model_of(name).is_some()).collect();
    prefer(&mut libraries, |name| model_of(name) == Some(DEFAULT_MODEL));
    prefer(&mut libraries, |name| name.ends_with(".wrapper.so"));
    let name = match libraries[..] {
        [name] => name,
        [] => {
            return Err(ErrorKind::NotAnArtifact("a zip file with no compiled model in it".into()));
        }
        _ => {
            let models: Vec<&str> = libraries.iter().filter_map(|name| model_of(name)).collect();
            let problem = format!("the package holds several models ({})", models.join(", "));
            return Err(ErrorKind::Unsupported(problem));
        }
    };
    let index = archive
        .index_for_name(name)
        .ok_or_else(|| ErrorKind::damaged("its directory is inconsistent"))?;
    let member = archive.by_index_raw(index).map_err(ErrorKind::damaged)?;
    if member.compression() != CompressionMethod::Stored || member.encrypted() {
        let problem = "the package has been compressed or encrypted; zip it again with `zip -0`";
        return Err(ErrorKind::Unsupported(problem.into()));
    }
    let range = member
        .data_start()
        .and_then(|start| Some(start as usize..start.checked_add(member.size())? as usize));
    range
        .filter(|range| range.end <= file.len())
        .ok_or_else(|| ErrorKind::damaged(format!("{name} runs past the end of the file")))
}

/// Keeps only the names that are `wanted`, if there are any.
fn prefer(names: &mut Vec<&String>, wanted: impl Fn(&str) -> bool) {
    if names.iter().any(|name| wanted(name)) {
        names.retain(|name| wanted(name));
    }
}
