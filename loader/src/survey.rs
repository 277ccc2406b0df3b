//! The survey step: the table of constants, from a container whose copies are only recorded.

use std::ops::Range;

use crate::link::Linked;
use crate::open::Artifact;
use crate::{DType, ErrorKind};

/// A parameter or buffer that an artifact holds.
#[derive(Clone, Debug)]
pub struct Constant {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    /// Where its storage starts in the user's file.
    pub(crate) storage_offset: usize,
    /// The bytes of its storage that it reaches.
    pub(crate) view: Range<usize>,
    pub(crate) on_gpu: bool,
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
}

pub(crate) fn survey(linked: &Linked, artifact: &Artifact) -> Result<Vec<Constant>, ErrorKind> {
    let records = linked.library.survey()?.ok_or(ErrorKind::WeightsAbsent)?;
    let constants = records.into_iter().map(|record| Constant {
        name: record.name,
        dtype: record.dtype,
        shape: record.sizes,
        storage_offset: artifact.weights.start + record.storage_start,
        view: record.view,
        on_gpu: record.on_gpu,
    });
    Ok(constants.collect())
}
