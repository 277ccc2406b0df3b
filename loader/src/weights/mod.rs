//! Where each constant's bytes are read from: the artifact, or a checkpoint.

mod checkpoint;
mod owned;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aotload_abi::{Account, DType, Tensor, extent};
use checkpoint::Stored;
pub(crate) use checkpoint::files_in;
use owned::OwnedWeights;

use crate::constant::names_token_embedding;
use crate::error::some_of;
use crate::open::{Artifact, MappedFile, Part, Pickled};
use crate::{Constant, ErrorKind, LoadOptions};

/// The bytes of each constant in turn, laid out as the artifact expects. `None` leaves one alone.
pub(crate) type Sources = Vec<Option<Part>>;

/// For a load: the artifact's own weights, with those of the checkpoints in their place. Also
/// gives the indices of the constants whose values are deferred. Those are zeros for now, and on a
/// GPU they have no source, so that they take no memory.
pub(crate) fn for_load(
    constants: &[Constant],
    artifact: &Artifact,
    holds_weights: bool,
    options: &LoadOptions,
) -> Result<(Sources, Vec<usize>), ErrorKind> {
    let mut sources = match options.weights[..] {
        [] => vec![None; constants.len()],
        _ => from_checkpoints(constants, &options.weights)?,
    };
    if !holds_weights {
        add_pickled(constants, &artifact.package.pickled, &mut sources)?;
    }
    let (own, mut rest) = (
        &artifact.weights,
        Vec::from_iter((0..constants.len()).filter(|&at| sources[at].is_none())),
    );
    if holds_weights {
        rest.into_iter()
            .for_each(|at| sources[at] = Some(own.part(constants[at].record.bytes.clone())));
        return Ok((sources, Vec::new()));
    }
    // No checkpoint has a KV cache, which starts empty.
    let is_deferred = |&at: &usize| !constants[at].is_kv_cache() && constants[at].bytes() > 0;
    let mut zeros = OwnedWeights::default();
    for &at in rest.iter().filter(|&at| !is_deferred(at) || !constants[*at].record.on_gpu) {
        zeros.add(at, &constants[at], &[])?;
    }
    zeros.finish(&mut sources)?;
    rest.retain(is_deferred);
    if rest.is_empty() || options.defer_weights {
        Ok((sources, rest))
    } else if options.weights.is_empty() {
        Err(ErrorKind::WeightsAbsent)
    } else {
        let names = Vec::from_iter(rest.iter().map(|&at| constants[at].name()));
        Err(ErrorKind::WrongWeights(format!("they lack {}", some_of(&names))))
    }
}

/// For the constants that have no source yet.
fn add_pickled(
    constants: &[Constant],
    pickled: &BTreeMap<String, Pickled>,
    sources: &mut Sources,
) -> Result<(), ErrorKind> {
    let mut owned = OwnedWeights::default();
    for (at, constant) in constants.iter().enumerate() {
        let Some(Pickled { part, shape, strides, offset }) =
            pickled.get(constant.name()).filter(|_| sources[at].is_none())
        else {
            continue;
        };
        let (dtype, own_strides) = (constant.dtype(), &constant.record.strides);
        constant.check_replacement(Ok(dtype), shape)?;
        let end = extent(dtype, shape, strides, *offset)?;
        if end > part.range.len() {
            return Err(ErrorKind::Damaged(format!("{} lies outside its file", constant.name())));
        }
        let part = part.part(end.min(offset.saturating_mul(dtype.size()))..end);
        if shape
            .iter()
            .zip(strides.iter().zip(own_strides))
            .all(|(&len, (one, other))| len == 1 || one == other)
        {
            sources[at] = Some(part);
        } else {
            let bytes = Tensor::from_bytes(DType::U8, &[part.range.len()], part.bytes())?;
            let values = bytes.retype(dtype, shape[..].into(), strides[..].into(), 0)?;
            owned.add(at, constant, values.with_strides(own_strides, Account::NONE)?.bytes()?)?;
        }
    }
    owned.finish(sources)
}

/// The constants that the checkpoints have. Of two tensors with one name, the later counts.
pub(crate) fn from_checkpoints(
    constants: &[Constant],
    paths: &[PathBuf],
) -> Result<Sources, ErrorKind> {
    let stored = checkpoint::read_all(paths)?;
    let prefix = missing_prefix(constants, &stored)?;
    let stored =
        BTreeMap::from_iter(stored.into_iter().map(|(name, it)| (format!("{prefix}{name}"), it)));
    let (mut sources, mut owned) = (vec![None; constants.len()], OwnedWeights::default());
    let mut unused = BTreeMap::from_iter(stored.iter().map(|(name, it)| (name.as_str(), it)));
    for (at, constant) in constants.iter().enumerate() {
        let Some((name, tensor)) = stored_for(constant, &stored)? else { continue };
        unused.remove(name.as_str());
        constant
            .check_replacement(tensor.dtype.ok_or(tensor.dtype_name.as_str()), &tensor.shape)?;
        if constant.is_row_major() {
            sources[at] = Some(tensor.part.clone());
        } else {
            let values =
                Tensor::from_bytes(constant.dtype(), constant.shape(), tensor.part.bytes())?;
            owned.add(
                at,
                constant,
                values.with_strides(&constant.record.strides, Account::NONE)?.bytes()?,
            )?;
        }
    }
    owned.finish(&mut sources)?;
    if sources.iter().all(Option::is_none) {
        let theirs = some_of(&Vec::from_iter(stored.keys().map(String::as_str)));
        let ours = some_of(&Vec::from_iter(constants.iter().map(Constant::name)));
        return Err(ErrorKind::WrongWeights(format!("they have {theirs}, and it has {ours}")));
    }
    check_unused(constants, &sources, &unused).map(|()| sources)
}

/// What a wrapper around the saved module has put before every name, such as `model.`.
fn missing_prefix<'a>(
    constants: &'a [Constant],
    stored: &BTreeMap<String, Stored>,
) -> Result<&'a str, ErrorKind> {
    let mut matches = BTreeMap::<&str, usize>::new();
    for name in constants.iter().map(Constant::name) {
        let cuts = [0].into_iter().chain(name.match_indices('.').map(|(at, _)| at + 1));
        cuts.filter(|&at| stored.contains_key(&name[at..]))
            .for_each(|at| *matches.entry(&name[..at]).or_default() += 1);
    }
    let Some((&first, &count)) = matches.first_key_value().filter(|it| !it.0.is_empty()) else {
        return Ok("");
    };
    // A module within that one may have a few of the same names.
    match matches.iter().skip(1).find(|&(other, &own)| !other.starts_with(first) || own >= count) {
        None => Ok(first),
        Some((other, _)) => Err(ErrorKind::WrongWeights(format!(
            "their names could lack the prefix {first} or {other}"
        ))),
    }
}

/// An export keeps tied weights under the head's name, and `save_pretrained` under the embedding's.
fn stored_for<'a>(
    constant: &Constant,
    stored: &'a BTreeMap<String, Stored>,
) -> Result<Option<(&'a String, &'a Stored)>, ErrorKind> {
    let own = stored.get_key_value(constant.name());
    if own.is_some() || !constant.name().ends_with("lm_head.weight") {
        return Ok(own);
    }
    match Vec::from_iter(stored.iter().filter(|it| names_token_embedding(it.0)))[..] {
        [embedding] if checkpoint::ties_embeddings(embedding.1)? => Ok(Some(embedding)),
        _ => Ok(None),
    }
}

/// A checkpoint may have tensors that the export has dropped, but none that was meant for it.
fn check_unused(
    constants: &[Constant],
    sources: &Sources,
    unused: &BTreeMap<&str, &Stored>,
) -> Result<(), ErrorKind> {
    let may_be_meant = |it: &Constant| {
        unused.values().any(|tensor| it.is_parameter() || tensor.shape == it.shape())
    };
    let kept = constants.iter().zip(sources).filter(|it| it.1.is_none() && may_be_meant(it.0));
    let kept = Vec::from_iter(kept.map(|(it, _)| it.name()));
    if !kept.is_empty() {
        let (kept, unused) = (some_of(&kept), some_of(&Vec::from_iter(unused.keys().copied())));
        return Err(ErrorKind::WrongWeights(format!(
            "they lack {kept}, and have {unused}, which it does not take"
        )));
    }
    // With no embedding of its own, it looks tokens up in its head.
    let is_tied = !constants.iter().any(Constant::is_token_embedding);
    for (name, tensor) in unused.iter().filter(|it| is_tied && names_token_embedding(it.0)) {
        let start = |part: &Part| part.bytes()[..part.range.len().min(1 << 20)].to_vec();
        let alike = constants.iter().zip(sources).filter(|it| it.0.shape() == tensor.shape);
        if let [(head, Some(part))] = Vec::from_iter(alike)[..]
            && start(part) != start(&tensor.part)
        {
            let head = head.name();
            return Err(ErrorKind::WrongWeights(format!(
                "it has one matrix for {head} and {name}, and they have two that differ"
            )));
        }
    }
    Ok(())
}

/// The indices of the constants that have a source.
pub(crate) fn given(sources: &Sources) -> Vec<usize> {
    (0..sources.len()).filter(|&at| sources[at].is_some()).collect()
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
