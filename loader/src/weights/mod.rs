//! Where each constant's bytes are read from: the artifact, or a checkpoint.

mod checkpoint;

use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use aotload_abi::Tensor;

use crate::open::{MappedFile, Part, scratch_file};
use crate::{Constant, ErrorKind};

/// The bytes of each constant in turn, laid out as the artifact expects. `None` leaves one alone.
pub(crate) type Sources = Vec<Option<Part>>;

/// For a load: the artifact's own weights, with those of the checkpoints in their place.
pub(crate) fn for_load(
    constants: &[Constant],
    own: Option<&Part>,
    checkpoints: &[PathBuf],
) -> Result<Sources, ErrorKind> {
    let mut sources = match checkpoints {
        [] => vec![None; constants.len()],
        _ => from_checkpoints(constants, checkpoints)?,
    };
    let (mut made, mut missing) = (Made::default(), Vec::new());
    for (at, constant) in constants.iter().enumerate().filter(|(at, _)| sources[*at].is_none()) {
        match own {
            Some(_) => {}
            // No checkpoint has one, and it starts empty.
            None if constant.is_kv_cache() || constant.bytes() == 0 => {
                made.add(at, constant, &[])?
            }
            None => missing.push(constant.name()),
        }
    }
    match missing[..] {
        [] => made.finish(&mut sources)?,
        _ if checkpoints.is_empty() => return Err(ErrorKind::WeightsAbsent),
        _ => return Err(ErrorKind::WrongWeights(format!("they lack {}", some_of(&missing)))),
    }
    for (source, constant) in sources.iter_mut().zip(constants).filter(|(it, _)| it.is_none()) {
        *source = own.map(|own| own.part(constant.record.bytes.clone()));
    }
    Ok(sources)
}

/// The constants that the checkpoints have. Of two tensors with one name, the later counts.
pub(crate) fn from_checkpoints(
    constants: &[Constant],
    paths: &[PathBuf],
) -> Result<Sources, ErrorKind> {
    let stored = checkpoint::read_all(paths)?;
    let (mut sources, mut made) = (vec![None; constants.len()], Made::default());
    for (at, constant) in constants.iter().enumerate() {
        let Some(tensor) = stored.get(constant.name()) else { continue };
        constant
            .check_replacement(tensor.dtype.ok_or(tensor.dtype_name.as_str()), &tensor.shape)?;
        if constant.is_row_major() {
            sources[at] = Some(tensor.part.clone());
        } else {
            let values =
                Tensor::from_bytes(constant.dtype(), constant.shape(), tensor.part.bytes())?;
            made.add(at, constant, values.with_strides(&constant.record.strides)?.bytes()?)?;
        }
    }
    made.finish(&mut sources)?;
    if sources.iter().all(Option::is_none) {
        let theirs = some_of(&Vec::from_iter(stored.keys().map(String::as_str)));
        let ours = some_of(&Vec::from_iter(constants.iter().map(Constant::name)));
        return Err(ErrorKind::WrongWeights(format!("they have {theirs}, and it has {ours}")));
    }
    Ok(sources)
}

/// The constants on the CPU whose elements do not lie at multiples of their size.
pub(crate) fn misaligned_bytes(constants: &[Constant], sources: &Sources) -> u64 {
    let is_misaligned = |(constant, source): &(&Constant, &Option<Part>)| {
        // A mapping starts on a page, so offsets in the file are as aligned as addresses.
        let is_odd = |part: &Part| !part.range.start.is_multiple_of(constant.dtype().size());
        !constant.record.on_gpu && source.as_ref().is_some_and(is_odd)
    };
    constants.iter().zip(sources).filter(is_misaligned).map(|(it, _)| it.bytes()).sum()
}

/// Each file that `sources` read, once.
pub(crate) fn files_of(sources: &[Option<Part>]) -> Vec<Arc<MappedFile>> {
    let mut files: Vec<Arc<MappedFile>> = Vec::new();
    for Part { file, .. } in sources.iter().flatten() {
        if !files.iter().any(|known| Arc::ptr_eq(known, file)) {
            files.push(Arc::clone(file));
        }
    }
    files
}

fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ if names.is_empty() => "no tensors".into(),
        _ => names.join(", "),
    }
}

/// Constants that no file holds as they must lie. They go into an unnamed one, to be read like the rest.
#[derive(Default)]
struct Made {
    file: Option<std::fs::File>,
    places: Vec<(usize, std::ops::Range<usize>)>,
}

impl Made {
    /// What `bytes` leaves out is zero.
    fn add(&mut self, at: usize, constant: &Constant, bytes: &[u8]) -> Result<(), ErrorKind> {
        let start = self.places.last().map_or(0, |(_, last)| last.end.next_multiple_of(64));
        let end = start.saturating_add(constant.bytes() as usize);
        self.places.push((at, start..end));
        let mut write = || -> io::Result<()> {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(scratch_file()?),
            };
            file.set_len(end.max(1) as u64)?;
            file.write_all_at(bytes, start as u64)
        };
        write().map_err(|error| {
            ErrorKind::WrongWeights(format!(
                "a temporary file for {} failed: {error}",
                constant.name()
            ))
        })
    }

    fn finish(self, sources: &mut Sources) -> Result<(), ErrorKind> {
        let Some(file) = self.file else { return Ok(()) };
        let whole = Part::whole(MappedFile::of_scratch(file)?);
        self.places.into_iter().for_each(|(at, range)| sources[at] = Some(whole.part(range)));
        Ok(())
    }
}
