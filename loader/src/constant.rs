//! What an artifact holds.

use aotload_abi::ConstantRecord;
use serde::Deserialize;

use crate::{DType, Device, ErrorKind, Tensor};

/// A parameter or buffer that an artifact holds.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// # let model = unsafe { aotload::LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
/// let caches = model.constants().iter().filter(|constant| constant.is_kv_cache());
/// assert_eq!(caches.map(|cache| cache.bytes()).sum::<u64>(), 192 << 10);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Constant {
    pub(crate) record: ConstantRecord,
    pub(crate) role: Role,
    /// Whether it is known that no call changes it.
    pub(crate) is_read_only: bool,
}

/// How a call uses a constant, which decides where it is placed.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Dense,
    /// A token reads only some of its matrices.
    Expert,
    /// A token reads one row of it.
    Table,
    /// A table that gives the logits too.
    Tied,
    #[serde(skip)]
    KvCache,
    /// It is small, or a call may change it.
    #[serde(other)]
    Other,
}

impl Constant {
    /// Its name in the exported module, such as `layers.0.attention.wq.weight`.
    pub fn name(&self) -> &str {
        &self.record.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.record.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.record.sizes
    }

    /// The bytes from its first element to the end of its last.
    pub fn bytes(&self) -> u64 {
        self.record.bytes.len() as u64
    }

    /// Whether it is a parameter of the module, as opposed to a buffer or a literal. An export of
    /// torch 2.5 does not tell, and has none.
    pub fn is_parameter(&self) -> bool {
        self.record.is_parameter
    }

    /// For the server: whether a call could write to it.
    #[doc(hidden)]
    pub fn is_buffer(&self) -> bool {
        !self.record.is_parameter && !self.record.is_opaque && self.bytes() > 0
    }

    /// Whether it is the table that tokens index, as far as its name tells.
    pub fn is_token_embedding(&self) -> bool {
        self.shape().len() == 2 && names_token_embedding(self.name())
    }

    /// Whether a token reads only one row of it: a token embedding that does not give the logits too.
    pub fn is_lookup_table(&self) -> bool {
        self.role == Role::Table
    }

    /// Whether it holds the keys or the values of past tokens, as far as its name tells: it is
    /// torchchat's `k_cache` or `v_cache`, or transformers' `key_cache_0` and so on.
    pub fn is_kv_cache(&self) -> bool {
        self.role == Role::KvCache
    }

    pub(crate) fn is_read_whole(&self) -> bool {
        !matches!(self.role, Role::Table | Role::KvCache)
    }

    /// Its layer, as far as its name tells, by which to guess when a call reads it. An artifact may
    /// list its layers backwards.
    pub(crate) fn likely_turn(&self) -> usize {
        self.name().split('.').find_map(|it| it.parse().ok()).unwrap_or(usize::MAX)
    }

    pub(crate) fn is_weight(&self) -> bool {
        !matches!(self.role, Role::KvCache | Role::Other) && self.bytes() > 0
    }

    /// Whether our operator reads it, and so tells which experts it needs. On a GPU, the artifact's
    /// own kernels read those that are not quantized.
    pub(crate) fn has_separate_experts(&self) -> bool {
        self.role == Role::Expert && (!self.record.on_gpu || self.dtype() == DType::U8)
    }

    /// Whether a GPU can do with a copy for each use. Copying a table for one row would not do.
    pub(crate) fn may_be_absent(&self) -> bool {
        self.is_read_only
            && matches!(self.role, Role::Dense | Role::Expert)
            && self.shape().len() > 1
    }

    pub(crate) fn is_row_major(&self) -> bool {
        let mut dimensions = self.shape().iter().zip(&self.record.strides).rev();
        let step = |dense: usize, (&size, &stride): (&usize, &usize)| {
            (size == 1 || stride == dense).then(|| dense.saturating_mul(size))
        };
        self.bytes() == 0 || dimensions.try_fold(1, step).is_some()
    }

    /// Its values can only be those of its own type and shape. `Err` names a type that we lack.
    pub(crate) fn check_replacement(
        &self,
        dtype: Result<DType, &str>,
        shape: &[usize],
    ) -> Result<(), ErrorKind> {
        let (name, own_dtype, own_shape) = (self.name(), self.dtype(), self.shape());
        let problem = if self.record.is_opaque {
            format!("freezing has packed {name}")
        } else if (dtype, shape) != (Ok(own_dtype), own_shape) {
            let dtype = dtype.map_or_else(String::from, |it| it.to_string());
            format!("{name} must be {own_dtype} {own_shape:?}, not {dtype} {shape:?}")
        } else {
            return Ok(());
        };
        Err(ErrorKind::WrongWeights(problem))
    }

    /// Whether it is a parameter that the compiler has laid out otherwise than `tensor`.
    pub(crate) fn lies_otherwise_than(&self, tensor: &Tensor) -> bool {
        self.is_parameter() && !self.is_row_major() && !tensor.0.has_strides(&self.record.strides)
    }

    /// To be used in its place, a tensor must also lie as the kernels were compiled for.
    pub(crate) fn check_shareable(&self, tensor: &Tensor, model: Device) -> Result<(), ErrorKind> {
        let (name, strides) = (self.name(), &self.record.strides);
        let device = if self.record.on_gpu { model } else { Device::Cpu };
        if tensor.device() == device && tensor.0.has_strides(strides) && tensor.0.is_aligned() {
            return Ok(());
        }
        Err(ErrorKind::WrongWeights(format!(
            "to be used in place, {name} must be aligned, on {device}, with the strides {strides:?}"
        )))
    }
}

pub(crate) fn names_token_embedding(name: &str) -> bool {
    let module = name.strip_suffix(".weight").and_then(|name| name.rsplit('.').next());
    matches!(module, Some("tok_embeddings" | "embed_tokens" | "wte"))
}

fn names_kv_cache(name: &str) -> bool {
    let name = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_');
    ["k_cache", "v_cache", "key_cache", "value_cache"].iter().any(|end| name.ends_with(end))
}

/// With the roles that their names suggest, which hold unless a manifest states others.
pub(crate) fn constants_of(records: Vec<ConstantRecord>) -> Vec<Constant> {
    // Unless another matrix of its shape gives the logits, an embedding does so itself.
    let has_twin =
        |own: &ConstantRecord| records.iter().filter(|it| it.sizes == own.sizes).count() > 1;
    let role = |it: &ConstantRecord| match &*it.name {
        name if names_kv_cache(name) => Role::KvCache,
        name if names_token_embedding(name) && has_twin(it) => Role::Table,
        name if names_token_embedding(name) => Role::Tied,
        // Quantized weights are buffers.
        name if it.is_parameter || name.ends_with("weight") => Role::Dense,
        _ => Role::Other,
    };
    let roles = Vec::from_iter(records.iter().map(role));
    let constant = |(record, role): (ConstantRecord, _)| Constant {
        is_read_only: record.is_parameter,
        record,
        role,
    };
    records.into_iter().zip(roles).map(constant).collect()
}
