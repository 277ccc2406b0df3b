//! Where each constant's bytes are read from: the artifact, or a checkpoint.

mod checkpoint;
mod owned;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aotload_abi::{Account, Tensor};
use checkpoint::Stored;
pub(crate) use checkpoint::files_in;
use owned::OwnedWeights;

use crate::constant::names_token_embedding;
use crate::error::some_of;
use crate::open::{MappedFile, Part};
use crate::{Constant, ErrorKind, LoadOptions};

/// The bytes of each constant in turn, laid out as the artifact expects. `None` leaves one alone.
pub(crate) type Sources = Vec<Option<Part>>;

/// For a load: the artifact's own weights, with those of the checkpoints in their place. Also
/// gives the indices of the constants whose values are deferred. Those are zeros for now, and on a
/// GPU they have no source, so that they take no memory.
pub(crate) fn for_load(
    constants: &[Constant],
    own: Option<&Part>,
    options: &LoadOptions,
) -> Result<(Sources, Vec<usize>), ErrorKind> {
    let mut sources = match options.weights[..] {
        [] => vec![None; constants.len()],
        _ => from_checkpoints(constants, &options.weights)?,
    };
    let mut rest = Vec::from_iter((0..constants.len()).filter(|&at| sources[at].is_none()));
    if let Some(own) = own {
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

/// The constants that the checkpoints have. Of two tensors with one name, the later counts.
pub(crate) fn from_checkpoints(
    constants: &[Constant],
    paths: &[PathBuf],
) -> Result<Sources, ErrorKind> {
    let stored = checkpoint::read_all(paths)?;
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
