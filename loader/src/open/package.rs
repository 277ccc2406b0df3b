//! Finds the compiled model in a `.pt2`, which is a zip with uncompressed members.

use std::io::Cursor;
use std::ops::Range;

use zip::{CompressionMethod, ZipArchive};

use super::foreign;
use crate::ErrorKind;

/// What torch calls the model of a package that has only one.
const DEFAULT_MODEL: &str = "model";

/// The model that `member` belongs to: `[root/]data/aotinductor/MODEL/NAME`.
fn model_of(member: &str) -> Option<&str> {
    match member.split('/').collect::<Vec<_>>()[..] {
        [.., "data", "aotinductor", model, _] => Some(model),
        _ => None,
    }
}

/// Where a model's files lie in the package.
pub(super) struct Members {
    pub library: Range<usize>,
    pub kernel_source: Option<Range<usize>>,
    pub cubins: Vec<(String, Range<usize>)>,
}

pub(super) fn find_model(file: &[u8]) -> Result<Members, ErrorKind> {
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(ErrorKind::damaged)?;
    let names: Vec<String> = archive.file_names().flatten().map(String::from).collect();
    let library = choose_library(&names)?;
    let own = || names.iter().filter(|name| model_of(name) == model_of(library));
    let kernel_source = own().find(|name| name.ends_with(".kernel.cpp"));
    let cubins = own().filter(|name| name.ends_with(".cubin") || name.ends_with(".fatbin"));
    let file_name = |name: &str| name.rsplit('/').next().unwrap_or(name).to_owned();
    let mut locate = |name| locate(&mut archive, name, file.len());
    Ok(Members {
        library: locate(library)?,
        kernel_source: kernel_source.and_then(|name| locate(name).ok()),
        cubins: cubins
            .map(|name| locate(name).map(|range| (file_name(name), range)))
            .collect::<Result<_, _>>()?,
    })
}

fn choose_library(names: &[String]) -> Result<&str, ErrorKind> {
    let mut libraries: Vec<&str> = names.iter().map(String::as_str).collect();
    libraries.retain(|name| name.ends_with(".so") && model_of(name).is_some());
    prefer(&mut libraries, |name| model_of(name) == Some(DEFAULT_MODEL));
    prefer(&mut libraries, |name| name.ends_with(".wrapper.so"));
    match libraries[..] {
        [name] => Ok(name),
        [] => Err(ErrorKind::NotAnArtifact(foreign::describe_zip(names).into())),
        _ => {
            let models: Vec<&str> = libraries.into_iter().filter_map(model_of).collect();
            let problem = format!("the package holds several models ({})", models.join(", "));
            Err(ErrorKind::Unsupported(problem))
        }
    }
}

/// Keeps only the names that are `wanted`, if there are any.
fn prefer(names: &mut Vec<&str>, wanted: impl Fn(&str) -> bool) {
    if names.iter().any(|name| wanted(name)) {
        names.retain(|name| wanted(name));
    }
}

fn locate(
    archive: &mut ZipArchive<Cursor<&[u8]>>,
    name: &str,
    file_len: usize,
) -> Result<Range<usize>, ErrorKind> {
    let absent = || ErrorKind::damaged(format!("{name} is not where its directory says"));
    let index = archive.index_for_name(name).ok_or_else(absent)?;
    let member = archive.by_index_raw(index).map_err(ErrorKind::damaged)?;
    if member.compression() != CompressionMethod::Stored || member.encrypted() {
        let problem = "the package has been compressed or encrypted; zip it again with `zip -0`";
        return Err(ErrorKind::Unsupported(problem.into()));
    }
    let start = member.data_start().ok_or_else(absent)? as usize;
    let end = start.saturating_add(member.size() as usize);
    if end <= file_len { Ok(start..end) } else { Err(absent()) }
}
