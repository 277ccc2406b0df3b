//! The weights of an export with `pickle_weights`, which the models of one package can share.
//!
//! Each file is what `torch.save` makes of one tensor: a zip with its storage and a pickle. A list
//! beside the model says how each weight views such a storage, so the pickle is never read.

use std::collections::BTreeMap;

use super::members::Members;
use super::{Part, archive, limits};
use crate::ErrorKind;

const LIST: &str = "/weights_config.json";

pub(crate) struct Pickled {
    /// The whole storage.
    pub part: Part,
    pub shape: Vec<usize>,
    /// These two count elements.
    pub strides: Vec<usize>,
    pub offset: usize,
}

/// By their names. `own` are the model's members.
pub(super) fn weights_in(
    members: &mut impl Members,
    own: &[String],
) -> Result<BTreeMap<String, Pickled>, ErrorKind> {
    let Some(list) = own.iter().find(|name| name.ends_with(LIST)) else {
        return Ok(BTreeMap::new());
    };
    if members.len(list)? > limits::JSON_BYTES {
        return Err(limits::too_large(list, limits::JSON_BYTES));
    }
    let damaged = |problem: String| ErrorKind::Damaged(format!("its list of weights: {problem}"));
    let entries: BTreeMap<String, (String, Vec<usize>, Vec<usize>, usize)> =
        serde_json::from_slice(&members.read(list)?).map_err(|error| damaged(error.to_string()))?;
    let data = list.rsplitn(4, '/').last().unwrap_or_default();
    let (mut storages, mut weights) = (BTreeMap::<String, Part>::new(), BTreeMap::new());
    for (name, (file, shape, strides, offset)) in entries {
        if file.contains('/') || shape.len() != strides.len() {
            return Err(damaged(format!("{name} has an entry that torch does not write")));
        }
        let part = match storages.get(&file) {
            Some(part) => part.clone(),
            None => archive::storage_in(&members.map(&format!("{data}/weights/{file}"))?)
                .ok_or_else(|| damaged(format!("{file} is not one tensor as torch saves it")))?,
        };
        storages.insert(file, part.clone());
        weights.insert(name, Pickled { part, shape, strides, offset });
    }
    Ok(weights)
}
