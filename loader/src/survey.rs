//! The survey step: the table of constants, from a container whose copies are only recorded.

use std::ops::Range;

use aotload_abi::ConstantRecord;

use crate::link::Linked;
use crate::open::Artifact;
use crate::{DType, ErrorKind};

/// A parameter or buffer that an artifact holds.
#[derive(Clone, Debug)]
pub struct Constant {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    is_lookup_table: bool,
    /// Where its storage starts in the user's file.
    pub(crate) storage_offset: usize,
    /// The bytes of its storage that it reaches.
    pub(crate) view: Range<usize>,
    pub(crate) on_gpu: bool,
    pub(crate) is_parameter: bool,
}

impl Constant {
    /// Its name in the exported module, such as `layers.0.attention.wq.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes from its first element to the end of its last.
    pub fn bytes(&self) -> u64 {
        self.view.len() as u64
    }

    /// Whether it is the table that tokens index, as far as its name tells.
    pub fn is_token_embedding(&self) -> bool {
        let module = self.name.strip_suffix(".weight").and_then(|name| name.rsplit('.').next());
        self.shape.len() == 2 && matches!(module, Some("tok_embeddings" | "embed_tokens" | "wte"))
    }

    /// Whether a token reads only one row of it: a token embedding that does not give the logits too.
    pub fn is_lookup_table(&self) -> bool {
        self.is_lookup_table
    }
}

pub(crate) fn survey(linked: &Linked, artifact: &Artifact) -> Result<Vec<Constant>, ErrorKind> {
    let records = linked.library.survey()?.ok_or(ErrorKind::WeightsAbsent)?;
    Ok(constants_of(records, artifact.weights.start))
}

pub(crate) fn constants_of(records: Vec<ConstantRecord>, weights_start: usize) -> Vec<Constant> {
    let constant = |record: ConstantRecord| Constant {
        name: record.name,
        dtype: record.dtype,
        shape: record.sizes,
        is_lookup_table: false,
        storage_offset: weights_start + record.storage_start,
        view: record.view,
        on_gpu: record.on_gpu,
        is_parameter: record.is_parameter,
    };
    let mut constants = Vec::from_iter(records.into_iter().map(constant));
    // Unless another matrix of its shape gives the logits, the table does so itself.
    for at in 0..constants.len() {
        let alike = || constants.iter().filter(|other| other.shape == constants[at].shape).count();
        constants[at].is_lookup_table = constants[at].is_token_embedding() && alike() > 1;
    }
    constants
}
